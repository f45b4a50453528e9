"""Tokens a second through HTTP, beside the graph baseline and the bandwidth limit."""

import argparse
import functools
import itertools
import json
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from bench.baseline import seconds_per_call
from bench.rows import H100_BASELINES, Row, select_rows
from bench.server import LEAST_WINDOW_STEPS, BenchError, serve
from bench.shapes import BUILD, DEVICE, checkpoint

Result = dict[str, Any]
COLUMNS = [
    "row",
    "tok/s",
    "baseline",
    "ratio",
    "limit",
    "of limit",
    "steps",
    "context",
    "host MB",
    "start s",
]
CONTEXT_TOLERANCE = 0.02
BASELINE_TOLERANCE = 0.05


def measure_bandwidth() -> float:
    """Bytes a second: the best of several reductions over far more than any cache holds."""
    data = torch.ones(1 << (30 if DEVICE == "cuda" else 26), device=DEVICE)
    reads = [data.sum, *(functools.partial(data.view(-1, 1 << n).sum, 1) for n in (12, 14, 16))]
    return float(data.nbytes / min(seconds_per_call(read, 10) for read in reads))


def run_baselines(rows: list[Row]) -> Iterator[tuple[str, Result]]:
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


def run_server(rows: list[Row], options: argparse.Namespace) -> Iterator[tuple[str, Result]]:
    """Measures rows of one shape on one server."""
    flags = ["--device", DEVICE, "--max-step-tokens", str(options.step_tokens)]
    flags += ["--max-batch", str(max(256, *(row.batch for row in rows)))]
    left = list(rows)
    try:
        start = time.perf_counter()
        folder = checkpoint(rows[0].shape_name)
        print(f"checkpoint {folder} ({time.perf_counter() - start:.1f} s)", flush=True)
        with serve(folder, flags + shlex.split(options.server_args)) as server:
            while left:
                try:
                    result = server.measure(left[0], options.step_tokens)
                except BenchError as error:
                    result = {"error": str(error)}
                yield left.pop(0).name, result
    except (BenchError, OSError) as error:
        yield from ((row.name, {"error": str(error)}) for row in left)


def window_of(result: Result) -> Result:
    return result.get("gannet", {}).get("load", {}).get("window") or {}


def table_line(cells: list[str]) -> str:
    return f"{cells[0]:<24}" + "".join(f"{cell:>10}" for cell in cells[1:])


def format_row(name: str, result: Result) -> str:
    gannet, window = result.get("gannet", {}), window_of(result)
    rate, limit = gannet.get("tokens_per_s"), result["limit_tokens_per_s"]
    baseline = result.get("baseline", {}).get("tokens_per_s")
    host_bytes = gannet.get("host_bytes")
    cells = [
        (rate, ",.1f"),
        (baseline, ",.1f"),
        (rate and baseline and rate / baseline, ".3f"),
        (limit, ",.0f"),
        (rate and limit and rate / limit, ".0%"),
        (window.get("steps"), "d"),
        (window.get("mean_context"), ".0f"),
        (host_bytes and host_bytes / 1e6, ".0f"),
        (gannet.get("exec_to_first_token_s"), ".2f"),
    ]
    return table_line([name, *("-" if x is None else format(x, spec) for x, spec in cells)])


def list_doubts(row: Row, result: Result, card: str) -> Iterator[str]:
    """Whatever keeps a row's figures from being quoted."""
    baseline = result.get("baseline", {})
    for side in "baseline", "gannet":
        if "error" in result.get(side, {}):
            yield f"{side} failed: {result[side]['error']}"
    if window := window_of(result):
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


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.run", description=__doc__)
    parser.add_argument(
        "--rows",
        nargs="+",
        default=list(H100_BASELINES),
        metavar="ROW",
        help="SHAPE:BATCHxCONTEXT, SHAPE:promptLENGTH, or SHAPE for its standard rows "
        f"(default: {' '.join(H100_BASELINES)})",
    )
    parser.add_argument("--only", choices=["gannet", "baseline"], help="leave the other side out")
    parser.add_argument("--json", type=Path, metavar="FILE", help="rewritten after every result")
    parser.add_argument(
        "--step-tokens", type=int, default=4096, metavar="N", help="the server's --max-step-tokens"
    )
    parser.add_argument(
        "--server-args", default="", metavar="FLAGS", help="as in --server-args='--dtype float16'"
    )
    options = parser.parse_args()
    try:
        options.rows = select_rows(options.rows)
    except ValueError as error:
        parser.error(str(error))
    for program in BUILD / "gannet", BUILD / "bench/load":
        if options.only != "baseline" and not program.exists():
            parser.error(f"{program} is missing: `make bench` builds it")
    return options


def run_all(options: argparse.Namespace) -> Iterator[tuple[str, str, Result]]:
    if options.only != "gannet":
        yield from (("baseline", *result) for result in run_baselines(options.rows))
    if options.only != "baseline":
        for _, rows in itertools.groupby(options.rows, lambda row: row.shape_name):
            yield from (("gannet", *result) for result in run_server(list(rows), options))


def main() -> int:
    options = parse_options()
    card = torch.cuda.get_device_name() if DEVICE == "cuda" else "no GPU: the CPU"
    bandwidth = measure_bandwidth()
    torch.cuda.empty_cache()
    heading = f"{card}, reading {bandwidth / 1e9:,.0f} GB/s; torch {torch.__version__}"
    print(heading, table_line(COLUMNS), sep="\n", flush=True)

    results: dict[str, Result] = {}
    for row in options.rows:
        limit = row.batch * bandwidth / row.shape.step_bytes(row.batch, row.context)
        results[row.name] = {"limit_tokens_per_s": None if row.is_prompt else limit}
    report = {"card": card, "torch": torch.__version__, "read_bytes_per_s": bandwidth}
    has_failed = False
    for side, name, result in run_all(options):
        results[name][side] = result
        has_failed |= "error" in result
        print(format_row(name, results[name]), result.get("error", ""), flush=True)
        if options.json:
            options.json.write_text(json.dumps(report | {"rows": results}, indent=1) + "\n")

    print("", heading, table_line(COLUMNS), sep="\n")
    for row in options.rows:
        print(format_row(row.name, results[row.name]))
    for row in options.rows:
        for doubt in list_doubts(row, results[row.name], card):
            print(f"! {row.name}: {doubt}")
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
