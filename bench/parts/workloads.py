"""The loads that gannet and its peer both get, each reduced to one figure.

A timed load follows a warm-up on other prompts, in which vLLM compiles kernels and gannet captures
CUDA graphs.
"""

import math
import random
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from bench.driver.capacity import CHAT_TOKENS
from bench.driver.client import Client
from bench.driver.rows import Row
from bench.driver.server import LEAST_WINDOW_STEPS, PROMPT_REQUESTS
from bench.driver.settings import Settings
from bench.driver.tables import Result
from bench.models.tokenizer import WORDS

CONTEXT_TOLERANCE = 0.02
STALL_MS = 2000
LONG_PROMPT = 16_384
LONG_PROMPT_REQUESTS = 3
SERVING = 128, 1024, 256  # clients, tokens in, tokens out
SERVING_ROUNDS = 3
AGENTS = 16, 1500, 100
AGENT_SHARED_TOKENS = 8000
AGENT_TURNS = 6
COPIES = 96
COPIES_AT_ONCE = 32
COPY_LENGTHS = 200, 128
COPY_GAP_S = 0.02
BACKGROUND = 32, 256, 32
CHATS = 3
CHAT_TURN_TOKENS = 32
SPARED_STEPS = 0.8  # the share of a row's window that its warm-up leaves out


def summarize(value: float, load: Result) -> Result:
    """`doubts` lists whatever keeps the figure from being quoted."""
    gaps = load["between_tokens_ms"]
    has_stall = gaps and gaps["max"] > STALL_MS
    doubts = [f"a stream stalled for {gaps['max']:,.0f} ms"] if has_stall else []
    return {"value": value, "doubts": doubts, "load": load}


def run_decode(client: Client, row: Row, lengths: tuple[int, int]) -> Result:
    """Greedy streams fall into loops, which would narrow the choice of experts. The requests name
    no seed: each server then draws one, and vLLM samples seeded requests one by one."""
    prompt, answer = lengths
    sampling = {"temperature": 1} if row.shape.experts else {}
    spared = int(SPARED_STEPS * min(row.context // 2, 2 * LEAST_WINDOW_STEPS))
    client.load(row.batch, prompt, answer - spared, **sampling)
    # A repeat keeps the prompts that the other side gets. The window does not time their reading.
    load = client.load_together(row.batch, prompt, answer, seed=next(client.seeds), **sampling)
    window = load["window"]
    result = summarize(window["tokens_per_s"], load)
    if load["repeats"]:
        result["doubts"].append("the load was repeated, on prompts that may have been cached")
    if window["steps"] < LEAST_WINDOW_STEPS:
        result["doubts"].append(f"all streams were decoding for only {window['steps']} steps")
    if abs(window["mean_context"] / row.context - 1) > CONTEXT_TOLERANCE:
        result["doubts"].append(f"the mean context was {window['mean_context']:,.0f}")
    return result


def run_prompt(client: Client, row: Row) -> Result:
    client.load(1, row.context, 1)
    requests = PROMPT_REQUESTS if row.context < LONG_PROMPT else LONG_PROMPT_REQUESTS
    load = client.load(1, row.context, 1, requests=requests)
    return summarize(load["first_token_ms"]["p50"], load)


def run_serving(client: Client, settings: Settings) -> Result:
    clients, prompt, answer = map(settings.size, SERVING)
    client.load(clients, prompt, answer, spread=0.5)
    load = client.load(clients, prompt, answer, spread=0.5, requests=SERVING_ROUNDS * clients)
    return summarize(load["output_tokens_per_s"], load)


def run_agents(client: Client, settings: Settings) -> Result:
    clients, added, answer = (settings.size(size, least=2) for size in AGENTS)
    shared = settings.size(AGENT_SHARED_TOKENS)
    client.load(clients, added, answer, shared_tokens=shared, turns=2)
    load = client.load(clients, added, answer, shared_tokens=shared, turns=AGENT_TURNS)
    also = {"a token": ("ms", load["per_token_ms"]["mean"])}
    return summarize(load["output_tokens_per_s"], load) | {"also": also}


def ask(client: Client, turns: list[str], n_tokens: int) -> tuple[float, Result]:
    """The milliseconds to the whole reply, and its usage."""
    roles = "user", "assistant"
    messages = [{"role": roles[index % 2], "content": text} for index, text in enumerate(turns)]
    body = {"messages": messages, "max_tokens": n_tokens, "temperature": 0, "ignore_eos": True}
    start = time.perf_counter()
    reply = client.post("/v1/chat/completions", body | {"model": client.model})
    return 1000 * (time.perf_counter() - start), reply["usage"]


def run_chat(client: Client, settings: Settings) -> Result:
    """How many times sooner a second turn gets its first token than a chat of the same length
    that the server has not seen. The history's reply is made up: the template changes the turn
    before its first word, so the server could reuse none of the real one either."""
    draw = random.Random(next(client.seeds)).choices

    def write_chat() -> list[str]:
        lengths = settings.size(CHAT_TOKENS), CHAT_TURN_TOKENS, CHAT_TURN_TOKENS
        return ["".join(f" {word}" for word in draw(WORDS, k=length)) for length in lengths]

    warm = []
    for _ in range(1 + CHATS):
        turns = write_chat()
        ask(client, turns[:1], 2)
        warm.append(ask(client, turns, 1))
    cold = [ask(client, write_chat(), 1) for _ in range(CHATS)]
    cold_ms, warm_ms = (median(ms for ms, _ in runs[-CHATS:]) for runs in (cold, warm))
    also = {"cold": ("ms", cold_ms), "second turn": ("ms", warm_ms)}
    return {"value": cold_ms / warm_ms, "also": also, "cold": cold, "warm": warm}


def count_texts(client: Client, settings: Settings) -> Result:
    """Copies of one greedy request arrive one by one, while ragged requests keep the batch
    changing."""
    n_prompt, n_answer = map(settings.size, COPY_LENGTHS)
    prompt = random.Random(0).choices(range(client.vocabulary), k=n_prompt)

    def send_copy(index: int) -> str:
        time.sleep(COPY_GAP_S * index if index < COPIES_AT_ONCE else 0)
        return client.complete(prompt, n_answer)

    with ThreadPoolExecutor(COPIES_AT_ONCE) as pool:
        copies = [pool.submit(send_copy, index) for index in range(settings.size(COPIES))]
        while not all(copy.done() for copy in copies):
            client.load(*map(settings.size, BACKGROUND), spread=0.9)
    return {"value": len({copy.result() for copy in copies}), "copies": len(copies)}


def read_ready(client: Client) -> Result:
    return {"value": None if math.isnan(client.first_token_s) else client.first_token_s}
