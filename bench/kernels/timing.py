"""How a kernel is checked and timed."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

COLD_BYTES = 200_000_000  # four times an H100's L2
LEAST_CALLS = 8
MOST_SETS = 400
REPLAYS = 9

Timed = Callable[[int], object]


@dataclass
class Case:
    """A checked problem. Each function runs it on one of `n_sets` separate sets of inputs."""

    n_sets: int
    ours: Timed
    peers: dict[str, Timed]
    n_bytes: int = 0
    n_flops: int = 0


def sets_for(n_bytes: int) -> int:
    """How many sets of inputs it takes for each to have left L2 before its next turn."""
    return min(MOST_SETS, -(-COLD_BYTES // n_bytes))


def microseconds(run: Timed, n_sets: int) -> float:
    """The median time of one call, in replays of a CUDA graph that goes round the sets."""
    n_calls = -(-LEAST_CALLS // n_sets) * n_sets
    run(0)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in range(n_calls):
            run(call % n_sets)
    marks = [torch.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
    graph.replay()
    for mark in marks:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    times = [marks[i].elapsed_time(marks[i + 1]) for i in range(REPLAYS)]
    return float(statistics.median(times)) * 1000 / n_calls


def check_rows(got: Tensor, wanted: Tensor, tolerance: float) -> None:
    """Fails unless every row is within a relative distance, which NaN never is."""
    errors = (got.double() - wanted.double()).norm(dim=-1) / wanted.double().norm(dim=-1)
    if not bool((errors <= tolerance).all()):
        raise AssertionError(f"a row is off by {float(errors.max()):.3g}, more than {tolerance}")
