"""The parts that time steady decoding or a lone prompt, and the start."""

import itertools
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from bench.process import BenchError
from bench.rows import H100_BASELINES, Row
from bench.server import LEAST_WINDOW_STEPS
from bench.settings import Cases, Settings
from bench.shapes import DEVICE
from bench.tables import Result, pick

CONTEXT_TOLERANCE = 0.02
BASELINE_TOLERANCE = 0.05
STARTS = 3


def run_baselines(rows: list[Row]) -> Cases:
    """A failure can spoil a CUDA context, so the rows after one get a new process."""
    names = [row.name for row in rows]
    # Starting a pool of compilers takes longer than compiling these few kernels.
    environment = {"TORCHINDUCTOR_COMPILE_THREADS": "1"} | dict(os.environ)
    root = Path(__file__).resolve().parent.parent
    while names:
        command = [sys.executable, "-m", "bench.baseline", *names]
        with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment, cwd=root) as child:
            for line in child.stdout or ():
                if line.startswith(b'{"row"'):
                    yield names.pop(0), json.loads(line)
        if names:
            yield names.pop(0), {"error": f"exit status {child.returncode}; the cause is above"}


def run_server(rows: list[Row], settings: Settings) -> Cases:
    """Measures rows of one shape on one server."""
    max_batch = str(max(256, *(row.batch for row in rows)))
    left = list(rows)
    try:
        with settings.serve("--max-batch", max_batch, shape_name=rows[0].shape_name) as server:
            while left:
                try:
                    result = server.measure(left[0])
                except BenchError as error:
                    result = {"error": str(error)}
                yield left.pop(0).name, result
    except (BenchError, OSError) as error:
        yield from ((row.name, {"error": str(error)}) for row in left)


def list_doubts(row: Row, result: Result, card: str) -> Iterator[str]:
    """Whatever keeps a row's figures from being quoted."""
    baseline = result.get("baseline", {})
    if window := pick(result, "gannet.load.window"):
        if window["steps"] < LEAST_WINDOW_STEPS:
            yield f"all streams were decoding for fewer than {LEAST_WINDOW_STEPS} steps"
        if abs(window["mean_context"] / row.context - 1) > CONTEXT_TOLERANCE:
            yield f"the mean context was not {row.context}"
    if DEVICE == "cuda":
        for backend, reason in baseline.get("refusals", {}).items():
            yield f"the baseline could not use {backend} attention: {reason}"
    usual = H100_BASELINES.get(row.name, 0) if "H100 80GB HBM3" in card else 0
    if baseline.get("tokens_per_s", usual) < usual * (1 - BASELINE_TOLERANCE):
        yield f"the baseline is well below its usual {usual:,} on this card"


def measure_rows(settings: Settings) -> Cases:
    """Yields a row once for each side."""
    if settings.only != "gannet":
        yield from ((name, {"baseline": result}) for name, result in run_baselines(settings.rows))
    if settings.only != "baseline":
        for _, group in itertools.groupby(settings.rows, lambda row: row.shape_name):
            rows = list(group)
            for (name, result), row in zip(run_server(rows, settings), rows, strict=True):
                limit = row.limit(settings.read_bytes_per_s)
                yield name, {"gannet": result, "limit_tokens_per_s": limit}


def measure_sampling(settings: Settings) -> Cases:
    with settings.serve() as server:
        for row in settings.decode_row(1, 512), settings.decode_row(128, 1024):
            greedy = server.measure(row)
            sampled = server.measure(row, temperature=0.7, top_p=0.9)
            cost = greedy["tokens_per_s"] / sampled["tokens_per_s"] - 1
            yield row.name, {"greedy": greedy, "sampled": sampled, "cost": cost}


def measure_start(settings: Settings) -> Cases:
    for number in range(1, STARTS + 1):
        with settings.serve() as server:
            result = {"first_token_s": server.first_token_s, "host_bytes": server.host_bytes()}
            yield f"{settings.shape_name}, start {number}", result
