"""The scenes that are played both on a wrapped CPU device and on a real GPU."""

import json
import math
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import cycle, islice

from harness import TIMEOUT_S, strict_json, wait_until
from scripted import HIDDEN, api_script

CONTEXT = 1 << 17
ENDLESS = {"max_tokens": CONTEXT - 1000, "ignore_eos": True}
# Two beams are within a fair share of these slots, so no waiting request displaces one.
SLOTS = 16
LOAD_FLAGS = ["--max-batch", SLOTS, "--kv-tokens", (SLOTS + 1) * CONTEXT, "--no-speculation"]

PLAIN = [
    ("/generate", {"inputs": "L"}),
    ("/generate_stream", {"inputs": "L"}),
    ("/v1/completions", {"prompt": "L"}),
    ("/v1/completions", {"prompt": "L", "stream": True}),
]
BEAMS = ("/generate", {"inputs": "L", "num_beams": 2})
# Too many rows for a CUDA graph, or for the small-M GEMM.
LONG_PROMPT = ("/generate", {"inputs": "k" * 600 + "L"})


def save_endless_model(folder):
    """The last layer's MLP skips most of a prompt, so a fault in its GEMM needs a layer before."""
    return api_script().save(folder, context=CONTEXT, n_layers=2)


def errors_in(log):
    return [line for line in log.splitlines() if " error: " in line]


def read_outcome(connection):
    """The status, and the whole reply or a stream's last event. A reply that is cut raises."""
    with closing(connection):
        response = connection.getresponse()
        last = response.read().strip().rpartition(b"\n\n")[2]
        return response.status, strict_json(last.removeprefix(b"data:"))


def check_fault_under_load(server, arm):
    """Fills the batch and the queue, calls `arm`, and makes room for the long prompt."""

    def count_sequences():
        health = server.health()
        return health["running"] + health["waiting"]

    def send(route, options, n_sequences=1):
        nonlocal n_taken
        n_taken += n_sequences
        connection = server.send("POST", route, options | ENDLESS)
        wait_until(lambda: count_sequences() == n_taken, f"{n_taken} sequences")
        return connection

    def begin(request, n_sequences=1):
        outcomes.append((request, pool.submit(read_outcome, send(*request, n_sequences))))

    server.expected_exit = 1
    n_taken = 0
    outcomes = []
    pool = ThreadPoolExecutor(SLOTS + len(PLAIN) + 2)
    with closing(send("/generate", {"inputs": "L"})):
        for request in islice(cycle(PLAIN), SLOTS - 3):
            begin(request)
        begin(BEAMS, 2)  # a search has two beams only once it is under way
        for request in LONG_PROMPT, *PLAIN, BEAMS:
            begin(request)
        arm()
    for (route, options), outcome in outcomes:
        status, reply = outcome.result(TIMEOUT_S)
        is_openai = route.startswith("/v1/")
        has_begun = status == 200 and ("stream" in route or "stream" in options)
        assert has_begun or status == (500 if is_openai else 424), (route, options, reply)
        message = reply["error"]["message"] if is_openai else reply["error"]
        assert message == "the device has failed", (route, options)
    pool.shutdown()
    assert server.process.wait(TIMEOUT_S) == 1, server.log()


def save_huge_model(folder):
    """Writes a Llama whose weights are one hole in a sparse file, and returns their GiB."""
    hidden, inner, kv_width, n_blocks = 8192, 32768, 1024, 192
    path = api_script().save(folder) / "config.json"
    sizes = {
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": n_blocks,
        "num_attention_heads": hidden // 128,
        "num_key_value_heads": kv_width // 128,
        "head_dim": 128,
    }
    path.write_text(json.dumps(json.loads(path.read_text()) | sizes))
    block = {
        "input_layernorm": [hidden],
        "post_attention_layernorm": [hidden],
        **{f"self_attn.{name}_proj": [hidden, hidden] for name in "qo"},
        **{f"self_attn.{name}_proj": [kv_width, hidden] for name in "kv"},
        **{f"mlp.{name}_proj": [inner, hidden] for name in ("gate", "up")},
        "mlp.down_proj": [hidden, inner],
    }
    shapes = {
        "model.embed_tokens": [HIDDEN, hidden],
        "lm_head": [HIDDEN, hidden],
        "model.norm": [hidden],
        **{f"model.layers.{i}.{name}": block[name] for i in range(n_blocks) for name in block},
    }
    tensors, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        tensors[f"{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    header = json.dumps(tensors).encode()
    header += b" " * (-len(header) % 8)
    with open(folder / "model.safetensors", "wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + end)
    return end / 2**30


def read_size_refusal(server):
    """The GiB of the weights, of what is free and of the GPU, from a start that is refused."""
    server.expected_exit = 1
    assert server.process.wait(TIMEOUT_S) == 1, server.log()
    (line,) = errors_in(server.log())
    pattern = r"too large for the GPU: its weights take (\S+) GiB, and (\S+) of the GPU's (\S+) "
    match = re.search(pattern, line)
    assert match, line
    return [float(number) for number in match.groups()]
