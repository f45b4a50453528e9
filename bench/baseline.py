"""The graph baseline: one step of the model in PyTorch, replayed as a CUDA graph.

Products are packed and go through cuBLAS, the glue between them is compiled once for all blocks,
and attention is the faster of cuDNN and FlashAttention-2 over a contiguous cache of fixed length.
It pays for no scheduler, paging or HTTP. Without a GPU the same step runs with no graph.

`python -m bench.baseline ROW...` prints one line of JSON for each row.
"""

import itertools
import json
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench.rows import Row, parse_row
from bench.shapes import DEVICE, WEIGHT_STD, Shape

Tensor = Any
ATTENTION_BACKENDS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}
DECODE_STEPS = 128
PROMPT_STEPS = 8
WARM_UP_STEPS = 3


def add_and_norm(x: Tensor, delta: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    x = x + delta
    wide = x.float()
    normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)
    return x, (normed * scale).to(x.dtype)


def rotate_and_append(
    qkv: Tensor, cos: Tensor, sin: Tensor, keys: Tensor, values: Tensor
) -> Tensor:
    """Returns Q. `keys` and `values` view the new positions alone, so no cache is ever copied."""

    def rotate(heads: Tensor) -> Tensor:
        swapped = heads.unflatten(-1, (2, -1)).flip(-2).flatten(-2)
        return (heads * cos + swapped * sin).to(heads.dtype)

    n_kv = keys.shape[2]
    keys.copy_(rotate(qkv[:, :, -2 * n_kv : -n_kv]))
    values.copy_(qkv[:, :, -n_kv:])
    return rotate(qkv[:, :, : -2 * n_kv])


def gate(gate_up: Tensor) -> Tensor:
    gates, ups = gate_up.chunk(2, dim=-1)
    return functional.silu(gates) * ups


def random_tensor(*size: int, mean: float = 0.0, std: float = WEIGHT_STD) -> Tensor:
    return torch.empty(size, dtype=torch.bfloat16, device=DEVICE).normal_(mean, std)


class Block:
    def __init__(self, shape: Shape) -> None:
        n_packed = (shape.heads + 2 * shape.kv_heads) * shape.head_size
        self.attention_norm = random_tensor(shape.hidden, mean=1)
        self.qkv = random_tensor(n_packed, shape.hidden)
        self.qkv_bias = random_tensor(n_packed) if shape.qkv_bias else None
        self.out = random_tensor(shape.hidden, shape.heads * shape.head_size)
        self.mlp_norm = random_tensor(shape.hidden, mean=1)
        self.gate_up = random_tensor(2 * shape.intermediate, shape.hidden)
        self.down = random_tensor(shape.hidden, shape.intermediate)


class Model:
    def __init__(self, shape: Shape) -> None:
        self.blocks = [Block(shape) for _ in range(shape.layers)]
        self.embedding = random_tensor(shape.vocabulary, shape.hidden)
        self.norm = random_tensor(shape.hidden, mean=1)
        self.head = self.embedding if shape.tied else random_tensor(shape.vocabulary, shape.hidden)


class Step:
    """Computes the last positions of a full cache, and feeds the best token back."""

    def __init__(self, model: Model, row: Row) -> None:
        shape = row.shape
        self.model = model
        self.row = row
        self.n_new = row.context if row.is_prompt else 1
        self.tokens = torch.randint(shape.vocabulary, (row.batch, self.n_new), device=DEVICE)
        self.no_delta = random_tensor(row.batch * self.n_new, shape.hidden, std=0)
        cache_size = (row.batch, shape.kv_heads, row.context, shape.head_size)
        self.caches = [
            (random_tensor(*cache_size, std=1), random_tensor(*cache_size, std=1))
            for _ in model.blocks
        ]
        positions = torch.arange(row.context - self.n_new, row.context, device=DEVICE)
        exponents = torch.arange(0, shape.head_size, 2, device=DEVICE) / shape.head_size
        angles = positions[:, None, None] * shape.family["rope_theta"] ** -exponents
        self.cos = torch.cat([angles.cos(), angles.cos()], dim=-1)
        self.sin = torch.cat([-angles.sin(), angles.sin()], dim=-1)
        # Static sizes give the fastest kernels, and these small functions compile quickly.
        self.add_and_norm, self.rotate_and_append, self.gate = (
            torch.compile(glue, dynamic=False, fullgraph=True)
            for glue in (add_and_norm, rotate_and_append, gate)
        )

    def attend(self, qkv: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        qkv = qkv.view(self.row.batch, self.n_new, -1, self.row.shape.head_size)
        tails = (cache[:, :, -self.n_new :].transpose(1, 2) for cache in (keys, values))
        query = self.rotate_and_append(qkv, self.cos, self.sin, *tails)
        attended = functional.scaled_dot_product_attention(
            query.transpose(1, 2), keys, values, is_causal=self.n_new > 1, enable_gqa=True
        )
        return attended.transpose(1, 2).reshape(self.row.batch * self.n_new, -1)

    def __call__(self) -> Tensor:
        x = functional.embedding(self.tokens.view(-1), self.model.embedding)
        delta = self.no_delta
        for block, cache in zip(self.model.blocks, self.caches, strict=True):
            x, normed = self.add_and_norm(x, delta, block.attention_norm)
            attended = self.attend(functional.linear(normed, block.qkv, block.qkv_bias), *cache)
            x, normed = self.add_and_norm(x, functional.linear(attended, block.out), block.mlp_norm)
            activated = self.gate(functional.linear(normed, block.gate_up))
            delta = functional.linear(activated, block.down)
        _, normed = self.add_and_norm(x, delta, self.model.norm)
        logits = functional.linear(normed[-self.row.batch :], self.model.head)
        self.tokens[:, -1] = logits.argmax(-1)
        return logits


def seconds_per_call(call: Callable[[], object], count: int) -> float:
    synchronize = torch.cuda.synchronize if DEVICE == "cuda" else torch.cpu.synchronize
    for _ in range(WARM_UP_STEPS):
        call()
    synchronize()
    start = time.perf_counter()
    for _ in range(count):
        call()
    synchronize()
    return (time.perf_counter() - start) / count


def recorded(step: Step) -> Callable[[], object]:
    if DEVICE != "cuda":
        return step
    # cuBLAS and cuDNN set themselves up for each stream, which a capture does not allow.
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        step()
    replay: Callable[[], object] = graph.replay
    return replay


def tokens_per_second(step: Step) -> float:
    if not step().isfinite().all():
        raise RuntimeError("the logits are not finite")
    count = PROMPT_STEPS if step.row.is_prompt else DECODE_STEPS
    return step.row.batch * step.n_new / seconds_per_call(recorded(step), count)


def measure(model: Model, row: Row) -> dict[str, Any]:
    step = Step(model, row)
    rates: dict[str, float] = {}
    refusals = {}
    for name, backend in ATTENTION_BACKENDS.items():
        try:
            with sdpa_kernel(backend):
                rates[name] = tokens_per_second(step)
        except RuntimeError as error:
            refusals[name] = str(error).strip().partition("\n")[0]
            if len(refusals) == len(ATTENTION_BACKENDS):
                raise
    return {"tokens_per_s": max(rates.values()), "by_attention": rates, "refusals": refusals}


def main(names: list[str]) -> None:
    torch.set_grad_enabled(False)
    torch._dynamo.config.recompile_limit = 8 * len(names)
    for shape, rows in itertools.groupby(map(parse_row, names), lambda row: row.shape):
        model = Model(shape)
        for row in rows:
            print(json.dumps({"row": row.name} | measure(model, row)), flush=True)
            torch.cuda.empty_cache()
        del model


if __name__ == "__main__":
    main(sys.argv[1:])
