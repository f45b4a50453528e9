"""The parts that need no GPU: the scheduler, and the HTTP layer in front of a tiny model."""

import json
import os
import re
import resource
import shutil
import socket
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

from bench.driver.client import REPLY_TIMEOUT_S, run_program
from bench.driver.process import BUILD, BenchError
from bench.driver.server import Server
from bench.driver.settings import Cases, Settings
from bench.driver.tables import Result
from bench.parts.serving import WRK_MISSING, run_wrk

HTTP_CORES = 2
SMALL_WORDS = 10
LONG_ANSWER = 8000
STREAM_TRIES = 5
LARGE_TEXT = ("gannets fold their wings and dive into the cold sea. " * 20000)[:1000000]


def describe_processor() -> str:
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{len(os.sched_getaffinity(0))} cores of {name[1] if name else 'a CPU'}"


def measure_schedule(_: Settings) -> Cases:
    for result in map(json.loads, run_program(BUILD / "bench/schedule").splitlines()):
        name = f"{result['running']} running, {result['waiting']} waiting"
        yield name if result["cached_pages"] else f"{name}, no cache", result


@contextmanager
def few_cores() -> Iterator[None]:
    """Children inherit the mask, so the server shares these cores with its clients."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(cores)[:HTTP_CORES])
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def open_streams(server: Server, count: int) -> Result:
    """Opens streams, reads a token from each, and asks the server how many it is running."""
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    parameters = {"max_new_tokens": LONG_ANSWER, "ignore_eos": True}
    body = json.dumps({"inputs": "a", "parameters": parameters})
    request = f"POST /generate_stream HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    with ExitStack() as stack:
        address = "127.0.0.1", server.port
        streams = [
            stack.enter_context(socket.create_connection(address, REPLY_TIMEOUT_S))
            for _ in range(count)
        ]
        for stream in streams:
            stream.sendall(request.encode())
        for stream in streams:
            with stream.makefile("rb") as lines:
                if not any(b'"token":' in line for line in lines):
                    raise BenchError("a stream ended without a token")
        return {"streams": server.get("/health")["running"], "host_bytes": server.host_bytes()}


def hold_streams(server: Server, count: int) -> Result:
    """If this process stalls, a tiny model ends the first stream before the last has begun."""
    for _ in range(STREAM_TRIES):
        if (result := open_streams(server, count))["streams"] == count:
            return result
    raise BenchError(f"only {result['streams']} of {count} streams were open at once")


def stream_beside_large_texts(server: Server, n_tokens: int) -> Result:
    seconds: list[float] = []
    body = json.dumps({"inputs": LARGE_TEXT})
    with ThreadPoolExecutor(1) as pool:
        stream = pool.submit(server.load, 1, 1, n_tokens)
        while not (seconds and stream.done()):
            start = time.perf_counter()
            server.request("/tokenize", body)
            seconds.append(time.perf_counter() - start)
    reply_ms = {"p50": 1000 * statistics.median(seconds)}
    return stream.result() | {"replies": len(seconds), "reply_ms": reply_ms}


def measure_http(settings: Settings) -> Cases:
    n_streams, n_tokens = settings.size(2000), settings.size(LONG_ANSWER)
    flags = ["--device", "cpu", "--threads", "1", "--max-batch", str(n_streams)]
    with few_cores(), settings.serve(*flags, shape_name="tiny") as server:
        url = f"http://127.0.0.1:{server.port}/tokenize"
        if shutil.which("wrk"):
            yield "small /tokenize", run_wrk(url, ["-t1", "-c64"], settings.size(5), SMALL_WORDS)
        else:
            yield "small /tokenize", WRK_MISSING
        yield "a stream alone", server.load(1, 1, n_tokens)
        yield "a stream beside 1 MB /tokenize", stream_beside_large_texts(server, n_tokens)
        yield "open streams", hold_streams(server, n_streams)
