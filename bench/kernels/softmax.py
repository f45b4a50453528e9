"""Softmax beside PyTorch eager, torch.compile and a copy of the same size."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from bench.kernels import library
from bench.kernels.timing import Case, check_rows, sets_for

SWEEP_BYTES = 256 << 20
LENGTHS = [128, 132, 1024, 2040, 4096, 32768, 151936, 262144]
MASKED_SHAPES = [
    (8, 16, 1024, 1024),
    (2, 16, 2040, 2040),
    (1, 1, 2048, 32768),
    (1, 1, 1024, 151936),
    (1, 1, 1, 151936),
]
MIDDLE_SHAPES = [(32, 21, 65536), (512, 128, 1024), (64, 1024, 1024), (8, 8192, 1024)]
TOLERANCES = {torch.float16: 2e-3, torch.bfloat16: 6e-3, torch.float32: 1e-5}


def compiled(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Compiled afresh for the one shape that it will see."""
    torch.compiler.reset()
    fused: Callable[..., Tensor] = torch.compile(function, dynamic=False)
    return fused


def inputs(shape: tuple[int, ...], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    n_sets = sets_for(torch.Size(shape).numel() * dtype.itemsize)
    x = torch.randn(n_sets, *shape, dtype=dtype, device="cuda") * 3
    return x, torch.full_like(x, torch.nan)


def rows_case(length: int, dtype: torch.dtype) -> Case:
    x, out = inputs((1, 1, SWEEP_BYTES // dtype.itemsize // length, length), dtype)
    library.softmax(x[0], out[0])
    check_rows(out[0], x[0].float().softmax(-1), TOLERANCES[dtype])
    case = Case(len(x), lambda i: library.softmax(x[i], out[i]), {}, 2 * x[0].nbytes)
    # A copy kernel outruns the copy engine that `copy_` uses, so it is the harder yardstick.
    case.peers["copy"] = lambda i: torch.neg(x[i], out=out[i])
    fused = compiled(lambda values: values.softmax(-1))
    case.peers |= {"eager": lambda i: x[i].softmax(-1), "compile": lambda i: fused(x[i])}
    return case


def masked_case(shape: tuple[int, int, int, int]) -> Case:
    x, out = inputs(shape, torch.float16)
    mask = torch.randn_like(x[:, :, :1])
    mask[mask < -1] = -torch.inf

    def ours(i: int) -> None:
        library.softmax(x[i], out[i], additive_mask=mask[i])

    ours(0)
    check_rows(out[0], (x[0].float() + mask[0]).softmax(-1), TOLERANCES[x.dtype])
    fused = compiled(lambda values, addend: (values + addend).softmax(-1))
    case = Case(len(x), ours, {}, 2 * x[0].nbytes + mask[0].nbytes)
    case.peers["eager"] = lambda i: (x[i] + mask[i]).softmax(-1)
    case.peers["compile"] = lambda i: fused(x[i], mask[i])
    return case


def middle_case(shape: tuple[int, int, int]) -> Case:
    x, out = inputs(shape, torch.float16)
    library.softmax_middle(x[0], out[0])
    check_rows(out[0].mT, x[0].float().softmax(1).mT, TOLERANCES[x.dtype])
    fused = compiled(lambda values: values.softmax(1))
    case = Case(len(x), lambda i: library.softmax_middle(x[i], out[i]), {}, 2 * x[0].nbytes)
    case.peers = {"eager": lambda i: x[i].softmax(1), "compile": lambda i: fused(x[i])}
    return case


CASES: dict[str, Callable[[], Case]] = {
    **{
        f"softmax/{name} {length}": partial(rows_case, length, getattr(torch, name))
        for name in ["float16", "bfloat16", "float32"]
        for length in LENGTHS
    },
    **{f"masked softmax/{list(shape)}": partial(masked_case, shape) for shape in MASKED_SHAPES},
    **{f"middle softmax/{list(shape)}": partial(middle_case, shape) for shape in MIDDLE_SHAPES},
}
