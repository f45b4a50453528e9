"""Sampling beside top-p by sorting in PyTorch."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from bench.kernels.library import Sampler
from bench.kernels.timing import Case, sets_for

VOCABULARY = 151936
SPREADS = {"flat": 0.1, "peaked": 5.0}  # the logits' standard deviation
OPTIONS: dict[str, dict[str, float]] = {
    "top-p 0.9": {"top_p": 0.9},
    "top-k 50, top-p 0.9": {"top_k": 50, "top_p": 0.9},
    "greedy": {"temperature": 0},
}


def draw_by_sorting(logits: Tensor, top_p: float) -> Tensor:
    probabilities, tokens = logits.softmax(-1).sort(descending=True)
    kept = probabilities * (probabilities.cumsum(-1) - probabilities < top_p)
    return tokens.gather(1, (kept / torch.empty_like(kept).exponential_()).argmax(-1, True))


def check_kept(logits: Tensor, tokens: Tensor, options: dict[str, float]) -> None:
    """Every sampled token is one that the options keep; the op tests check how often each comes."""
    top_k = 1 if options.get("temperature") == 0 else int(options.get("top_k", VOCABULARY))
    best = logits.topk(top_k).values.double()
    sampled = logits.gather(1, tokens.long()[:, None])
    mass_above = (best.softmax(-1) * (best > sampled)).sum(-1)
    if not bool(((sampled[:, 0] >= best[:, -1]) & (mass_above < options.get("top_p", 1))).all()):
        raise AssertionError("a token outside the kept set was sampled")


def sampling_case(n_rows: int, spread: float, options: dict[str, float]) -> Case:
    n_sets = sets_for(n_rows * VOCABULARY * 4)
    logits = torch.randn(n_sets, n_rows, VOCABULARY, device="cuda") * spread
    sampler = Sampler(n_rows, VOCABULARY, (), **options)
    check_kept(logits[0], sampler.sample(logits[0]), options)
    case = Case(n_sets, lambda i: sampler.sample(logits[i]), {}, logits[0].nbytes)
    if list(options) == ["top_p"]:
        case.peers["sort"] = lambda i: draw_by_sorting(logits[i], options["top_p"])
    return case


CASES: dict[str, Callable[[], Case]] = {
    f"sampling/{name}, {kind}, {n_rows} rows": partial(sampling_case, n_rows, spread, options)
    for name, options in OPTIONS.items()
    for kind, spread in SPREADS.items()
    for n_rows in [1, 256]
    if name == "top-p 0.9" or kind == "peaked"
}
