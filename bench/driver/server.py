"""Starts gannet on a loopback port, and measures rows on it with the load generator."""

import json
import math
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bench.driver.capacity import pool_tokens
from bench.driver.client import Client
from bench.driver.memory import PeakMemory, read_host_bytes
from bench.driver.process import PORT, BenchError, find_number, find_text, launch
from bench.driver.rows import Row
from bench.driver.tables import Result

LEAST_WINDOW_STEPS = 128
PROMPT_REQUESTS = 8
WARM_UP_TOKENS = 48
GPU_BUDGETS = 4096, 1024  # the tokens in a step, and the least for prompts beside decoding
COUNTERS = ["steps", "guesses", "guesses_kept", "preemptions"]


def decode_lengths(
    batch: int, context: int, step_tokens: int, mixed_tokens: int
) -> tuple[int, int]:
    """Prompt and answer lengths that keep all streams decoding around the wanted mean context.

    While later prompts are read, earlier streams run ahead: the first by all the steps that the
    reading takes, and the average one by half of them. The mean context is the prompt and half the
    answer, so it is the same on a server that reads prompts in fewer steps.
    """
    window = min(max(context // 2, LEAST_WINDOW_STEPS + 16), 2 * LEAST_WINDOW_STEPS)
    lead_per_token = (batch - 1) / min(step_tokens - batch / 2, mixed_tokens)
    prompt = round((context - window / 2) / (1 + lead_per_token / 2))
    if prompt < 1:
        raise BenchError(f"a window of {window} steps has a mean context above {context}")
    return prompt, window + 1 + math.ceil(prompt * lead_per_token)


def pool_flags(row: Row) -> list[str]:
    """A pool that just holds the row, so that two servers fit on a GPU."""
    return ["--kv-tokens", str(pool_tokens(row))]


class Server(Client):
    def __init__(self, process: "subprocess.Popen[bytes]", folder: Path, log: str) -> None:
        config = json.loads((folder / "config.json").read_text())
        vocabulary = config.get("text_config", config)["vocab_size"]
        super().__init__(f"http://127.0.0.1:{find_number(PORT, log)}", vocabulary)
        self.process = process
        self.log = log  # up to the moment that it was ready
        self.start_peak_bytes = 0
        self.kv_tokens = find_number(r"KV cache: (\d+) tokens", log)
        self.max_context = find_number(r"; context (\d+)", log)
        self.max_batch = find_number(r", batch (\d+)", log)
        self.step_tokens = find_number(r"(\d+) tokens a step", log)
        self.mixed_tokens = find_number(r"(\d+) or more for prompts", log)
        self.budgets = self.step_tokens, self.mixed_tokens
        self.kv_type = find_text(r"KV cache: .*?(b?float\d+)", log)
        self.has_fp8_cache = self.kv_type == "float8"

    @contextmanager
    def counting(self) -> Iterator[Result]:
        """Once the block ends, the result holds its seconds and what COUNTERS gained."""
        before = self.get("/health")
        result: Result = {}
        start = time.perf_counter()
        yield result
        result["seconds"] = time.perf_counter() - start
        after = self.get("/health")
        result |= {key: after[key] - before[key] for key in COUNTERS}

    def host_bytes(self) -> int:
        return read_host_bytes(self.process.pid)

    def measure(self, row: Row, **sampling: float) -> Result:
        if row.batch > self.max_batch:
            raise BenchError(f"{row.name} needs a --max-batch above {self.max_batch}")
        if row.is_prompt:
            self.load(1, row.context, 1)
            report = self.load(1, row.context, 1, requests=PROMPT_REQUESTS)
            rate = 1000 * row.context / report["first_token_ms"]["p50"]
        else:
            prompt, answer = decode_lengths(row.batch, row.context, *self.budgets)
            self.load(row.batch, 4, WARM_UP_TOKENS, **sampling)  # has the batch's graph captured
            report = self.load_together(row.batch, prompt, answer, **sampling)
            rate = report["window"]["tokens_per_s"]
        return {
            "tokens_per_s": rate,
            "host_bytes": self.host_bytes(),
            "exec_to_first_token_s": self.first_token_s,
            "load": report,
        }

    def time_step(self, row: Row, **sampling: float) -> float:
        """Milliseconds for the row's prompt, or for a token of each of its streams."""
        n_tokens = row.context if row.is_prompt else row.batch
        return float(1000 * n_tokens / self.measure(row, **sampling)["tokens_per_s"])


@contextmanager
def serve(folder: Path, flags: list[str]) -> Iterator[Server]:
    """Yields once the server has given a token. Prints its log at the end, less the requests."""
    start = time.perf_counter()
    peak = PeakMemory()
    with launch(folder, flags, peak.sample) as (process, log):
        try:
            server = Server(process, folder, log.read_text())
            server.complete([0], 1)
            server.first_token_s = time.perf_counter() - start
            server.start_peak_bytes = peak.n_bytes
            yield server
        finally:
            lines = filter(None, log.read_text().splitlines())
            for line in [line for line in lines if " info: request " not in line][-12:]:
                print(f"  | {line}", flush=True)
