"""The client of any server with /v1/completions: single requests, and the load generator."""

import itertools
import json
import math
import subprocess
import time
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

from bench.driver.device import DEVICE
from bench.driver.process import BUILD, BenchError
from bench.driver.tables import Result

LOAD_TIMEOUT_S = 600 if DEVICE == "cuda" else 3600
REPLY_TIMEOUT_S = 60
WINDOW_RETRY_S = 30


def run_program(*command: object) -> str:
    words = list(map(str, command))
    done = subprocess.run(words, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise BenchError(f"{words[0]} failed: {(done.stderr or done.stdout).strip()[-1000:]}")
    return done.stdout


def split_url(url: str) -> tuple[str, int, str]:
    """The host, the port and the path before /v1, which the URL may leave out."""
    parts = urlsplit(url)
    if parts.scheme != "http" or not parts.hostname:
        raise ValueError(f"{url!r} is not a URL that starts with http://")
    root = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/v1")
    return parts.hostname, parts.port or 80, root


class Client:
    def __init__(self, url: str, vocabulary: int) -> None:
        self.host, self.port, self.root = split_url(url)
        self.vocabulary = vocabulary
        self.model = "default"  # gannet answers to any name
        self.name = url
        self.first_token_s = math.nan  # from exec, where that is known
        self.seeds = itertools.count(1)  # so that no two runs share a prompt

    def request(self, path: str, body: str | None = None) -> bytes:
        with closing(HTTPConnection(self.host, self.port, REPLY_TIMEOUT_S)) as connection:
            headers = {"Content-Type": "application/json"}
            connection.request("POST" if body else "GET", self.root + path, body, headers)
            response = connection.getresponse()
            if response.status != 200:
                raise BenchError(f"{path} got {response.status}: {response.read()!r}")
            return response.read()

    def get(self, path: str) -> Result:
        reply: Result = json.loads(self.request(path))
        return reply

    def post(self, path: str, body: Result) -> Result:
        reply: Result = json.loads(self.request(path, json.dumps(body)))
        return reply

    def complete(self, prompt: list[int], n_tokens: int) -> str:
        """The greedy continuation."""
        body = {"model": self.model, "prompt": prompt, "max_tokens": n_tokens}
        reply = self.post("/v1/completions", body | {"temperature": 0, "ignore_eos": True})
        return str(reply["choices"][0]["text"])

    def load(self, clients: int, prompt: int, answer: int, **more: float) -> Result:
        """`more` holds further flags of the load generator."""
        options = {
            "host": self.host,
            "port": self.port,
            "path": f"{self.root}/v1/completions",
            "model": self.model,
            "clients": clients,
            "prompt_tokens": prompt,
            "new_tokens": answer,
            "vocabulary": self.vocabulary,
            "seed": next(self.seeds),
            "timeout_s": LOAD_TIMEOUT_S,
        } | more
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
        report: Result = json.loads(run_program(BUILD / "bench/load", *flags))
        return report | {"options": options}

    def load_together(self, clients: int, prompt: int, answer: int, **more: float) -> Result:
        """A load that has a window. A tiny model can finish within one time slice of the system,
        which leaves nothing to time. A repeat has new prompts, unless `more` names a seed."""
        deadline = time.monotonic() + WINDOW_RETRY_S
        repeats = 0
        while (report := self.load(clients, prompt, answer, **more))["window"] is None:
            if time.monotonic() > deadline:
                raise BenchError(f"the {clients} streams were never seen all decoding at once")
            repeats += 1
        return report | {"repeats": repeats}
