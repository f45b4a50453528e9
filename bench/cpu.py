"""gannet on the CPU through HTTP, beside llama.cpp on the same weights and threads.

llama.cpp is timed by its own llama-batched-bench, so it pays for no HTTP or sampling, and gets the
best of BF16 and F16 weights, with flash attention on and off. Build it for the machine with

    cmake -B build -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON
    cmake --build build --target llama-batched-bench
"""

import itertools
import json
import os
import sys
from pathlib import Path

from bench.rows import Row
from bench.server import BenchError, run_program, serve
from bench.settings import Cases, Settings
from bench.shapes import ALL_SHAPES, BUILD, DEVICE, checkpoint, read_shape
from bench.tables import Result

THREADS = str(len(os.sched_getaffinity(0)))
PEER_STEPS = 64
PEER_PROMPTS = 3


def find_model(model: str) -> Path:
    if model in ALL_SHAPES:
        return checkpoint(model)
    from huggingface_hub import snapshot_download  # the other parts run without this package

    return Path(snapshot_download(model, allow_patterns=["*.json", "*.txt", "model*.safetensors"]))


def convert(llama_cpp: Path, folder: Path, weight_type: str) -> Path:
    path = BUILD / "checkpoints" / f"{folder.name}.{weight_type}.gguf"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        flags = ["--outtype", weight_type, "--outfile", partial]
        run_program(
            sys.executable, Path(__file__).with_name("convert.py"), llama_cpp, folder, *flags
        )
        partial.rename(path)
    return path


def time_peer(llama_cpp: Path, weights: Path, flash: str, row: Row) -> float:
    """The sequences get copies of one prompt's cache, which saves reading it for each."""
    if row.is_prompt:
        flags = ["-npp", ",".join([str(row.context)] * PEER_PROMPTS), "-ntg", "1"]
    else:
        flags = ["-npp", str(row.context - PEER_STEPS // 2), "-ntg", str(PEER_STEPS), "-pps"]
    flags += ["-npl", str(row.batch), "-c", str(row.batch * (row.context + PEER_STEPS))]
    flags += ["-t", THREADS, "-tb", THREADS, "-fa", flash, "--output-format", "jsonl"]
    output = run_program(llama_cpp / "build/bin/llama-batched-bench", "-m", weights, *flags)
    runs = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    if not runs:
        raise BenchError(f"llama-batched-bench timed nothing: {output}")
    return float(max(run["speed_pp" if row.is_prompt else "speed_tg"] for run in runs))


def measure_peer(llama_cpp: Path, folder: Path, row: Row) -> Result:
    rates = {
        f"{weight_type}, flash attention {flash}": time_peer(
            llama_cpp, convert(llama_cpp, folder, weight_type), flash, row
        )
        for weight_type, flash in itertools.product(["bf16", "f16"], ["on", "off"])
    }
    best = max(rates, key=rates.__getitem__)
    return {"tokens_per_s": rates[best], "best": best, "by_setting": rates}


def measure_cpu(settings: Settings) -> Cases:
    if DEVICE != "cpu":
        raise BenchError("this part needs the CPU's bandwidth: set CUDA_VISIBLE_DEVICES to nothing")
    if not settings.llama_cpp:
        yield "llama.cpp", {"skipped": "--llama-cpp names no folder"}
    for model in settings.cpu_models:
        folder = find_model(model)
        shape, name = read_shape(folder), Path(model).name
        rows = [
            Row(f"{name}:1x512", shape, 1, 512, is_prompt=False),
            Row(f"{name}:prompt512", shape, 1, 512, is_prompt=True),
            Row(f"{name}:16x256", shape, 16, 256, is_prompt=False),
        ]
        flags = ["--device", "cpu", "--threads", THREADS, *settings.server_flags]
        with serve(folder, flags) as server:
            for row in rows:
                limit = row.limit(settings.read_bytes_per_s)
                yield row.name, {"gannet": server.measure(row), "limit_tokens_per_s": limit}
                if settings.llama_cpp:
                    yield row.name, {"peer": measure_peer(settings.llama_cpp, folder, row)}
