"""Starts gannet on a loopback port, and measures rows on it with the load generator."""

import http.client
import itertools
import json
import math
import re
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from bench.rows import Row
from bench.shapes import BUILD

START_TIMEOUT_S = 180
LEAST_WINDOW_STEPS = 128
PROMPT_REQUESTS = 8
WARM_UP_TOKENS = 48


class BenchError(Exception):
    pass


def decode_lengths(batch: int, context: int, step_tokens: int) -> tuple[int, int]:
    """Prompt and answer lengths that keep all streams decoding around the wanted mean context.

    While later prompts are read, earlier streams run ahead: the first by all the steps that the
    reading takes, and the average one by half of them.
    """
    window = min(max(context // 2, LEAST_WINDOW_STEPS + 16), 2 * LEAST_WINDOW_STEPS)
    lead_per_token = (batch - 1) / (step_tokens - batch / 2)
    prompt = round((context - window / 2) / (1 + lead_per_token / 2))
    if prompt < 1:
        raise BenchError(f"a window of {window} steps has a mean context above {context}")
    return prompt, window + 1 + math.ceil(prompt * lead_per_token)


class Server:
    def __init__(self, process: "subprocess.Popen[bytes]", port: int) -> None:
        self.process = process
        self.port = port
        self.first_token_s = math.nan
        self.seeds = itertools.count(1)  # so that no two runs share a prompt

    def generate_one_token(self) -> None:
        body = json.dumps({"inputs": "a", "parameters": {"max_new_tokens": 1}})
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            connection.request("POST", "/generate", body)
            response = connection.getresponse()
            if response.status != 200:
                raise BenchError(f"the first request got {response.status}: {response.read()!r}")

    def host_bytes(self) -> int:
        """Resident memory, pinned buffers included, without the pages of mapped files."""
        total_kib = 0
        counted = "Rss:"
        for line in Path(f"/proc/{self.process.pid}/smaps").read_text().splitlines():
            words = line.split(maxsplit=5)
            if words[0] == counted:
                total_kib += int(words[1])
            elif not words[0].endswith(":"):
                is_file = len(words) == 6 and words[5].startswith("/") and Path(words[5]).is_file()
                counted = "Anonymous:" if is_file else "Rss:"
        return total_kib * 1024

    def load(self, row: Row, prompt: int, answer: int, requests: int) -> dict[str, Any]:
        options = {
            "port": self.port,
            "clients": row.batch,
            "requests": requests,
            "prompt-tokens": prompt,
            "new-tokens": answer,
            "vocabulary": row.shape.vocabulary,
            "seed": next(self.seeds),
        }
        command = [str(BUILD / "bench/load"), *(f"--{k}={v}" for k, v in options.items())]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode != 0:
            raise BenchError(f"the load generator failed: {done.stderr.strip()}")
        report: dict[str, Any] = json.loads(done.stdout)
        return report

    def measure(self, row: Row, step_tokens: int) -> dict[str, Any]:
        if row.is_prompt:
            self.load(row, row.context, 1, requests=1)
            report = self.load(row, row.context, 1, PROMPT_REQUESTS)
            rate = 1000 * row.context / report["first_token_ms"]["p50"]
        else:
            prompt, answer = decode_lengths(row.batch, row.context, step_tokens)
            self.load(row, 4, WARM_UP_TOKENS, row.batch)  # has the batch's graph recorded
            report = self.load(row, prompt, answer, row.batch)
            if report["window"] is None:
                raise BenchError(f"the {row.batch} streams were never all decoding at once")
            rate = report["window"]["tokens_per_s"]
        return {
            "tokens_per_s": rate,
            "host_bytes": self.host_bytes(),
            "exec_to_first_token_s": self.first_token_s,
            "load": report,
        }


def wait_for_port(process: "subprocess.Popen[bytes]", log: Path) -> int:
    deadline = time.monotonic() + START_TIMEOUT_S
    while not (
        match := re.search(r"(?s)listening on \S+:(\d+)\s.*\bis ready in ", log.read_text())
    ):
        if process.poll() is not None or time.monotonic() > deadline:
            raise BenchError("the server did not start")
        time.sleep(0.002)
    return int(match[1])


@contextmanager
def serve(folder: Path, flags: list[str]) -> Iterator[Server]:
    """Yields once the server has given a token. Prints its log at the end."""
    command = [str(BUILD / "gannet"), "--model", str(folder), "--host", "127.0.0.1", "--port", "0"]
    with tempfile.NamedTemporaryFile() as file:
        log = Path(file.name)
        start = time.perf_counter()
        with subprocess.Popen(command + flags, stdout=file, stderr=file) as process:
            try:
                server = Server(process, wait_for_port(process, log))
                server.generate_one_token()
                server.first_token_s = time.perf_counter() - start
                yield server
            finally:
                process.kill()
                for line in list(filter(None, log.read_text().splitlines()))[-12:]:
                    print(f"  | {line}", flush=True)
