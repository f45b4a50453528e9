"""Attention over shuffled pages, beside cuDNN and FlashAttention-2 on a contiguous cache, and
FlashInfer on the same pages where it is installed."""

import importlib
import importlib.util
import random
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_cudnn_attention, can_use_flash_attention
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from bench.kernels import fp8_cache
from bench.kernels.library import PAGE_TOKENS, PagedBatch, integers
from bench.kernels.timing import Case, Timed, check_rows, sets_for

Heads = tuple[int, int, int]

DTYPE = torch.bfloat16
TOLERANCE = 1e-2
CHECKED_ROWS = 96
QWEN_7B = (28, 4, 128)
BACK_ENDS = {
    "cuDNN": (SDPBackend.CUDNN_ATTENTION, can_use_cudnn_attention),
    "FlashAttention-2": (SDPBackend.FLASH_ATTENTION, can_use_flash_attention),
}
DECODE = [
    (QWEN_7B, 1, 1024),
    (QWEN_7B, 1, 32768),
    (QWEN_7B, 32, 1024),
    (QWEN_7B, 128, 1024),
    (QWEN_7B, 32, 8192),
    ((32, 32, 128), 32, 1024),
    ((32, 8, 128), 128, 1024),
    ((64, 8, 128), 128, 1024),
    ((12, 12, 64), 128, 1024),
    ((32, 8, 64), 128, 1024),
    ((14, 2, 64), 128, 1024),
    ((32, 4, 64), 128, 1024),
    ((24, 4, 256), 1, 8192),
    ((24, 4, 256), 32, 1024),
    ((32, 4, 512), 32, 1024),
]
PROMPTS = [
    (QWEN_7B, 4, 2048),
    (QWEN_7B, 1, 8192),
    ((28, 4, 64), 1, 8192),
    ((24, 4, 256), 1, 8192),
    ((32, 4, 512), 1, 4096),
]
FP8_DECODE = [(QWEN_7B, 32, 8192), ((32, 8, 128), 500, 1500)]


def reference(query: Tensor, keys_and_values: Tensor, positions: Tensor) -> Tensor:
    """Causal attention in FP64 for query rows [rows, heads, size] at these positions."""
    keys, values = keys_and_values.double()
    grouped = query.double().unflatten(1, (len(keys), -1))
    scores = torch.einsum("rkgd,ktd->kgrt", grouped, keys) * query.shape[-1] ** -0.5
    hidden = torch.arange(keys.shape[1], device="cuda") > positions[:, None]
    weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
    return torch.einsum("kgrt,ktd->rkgd", weights, values).flatten(1, 2)


def check(batch: PagedBatch, query: Tensor, cache: Tensor, out: Tensor) -> None:
    rows = torch.linspace(0, batch.n_rows - 1, min(batch.n_rows, CHECKED_ROWS)).long().cuda()
    for i, length in enumerate(batch.lengths):
        wanted = reference(query[i, rows], batch.gather(cache, i), length - batch.n_rows + rows)
        check_rows(out[i, rows], wanted, TOLERANCE)


def contiguous_peers(batch: PagedBatch, query: Tensor, caches: list[Tensor]) -> dict[str, Timed]:
    sequences = range(len(batch.lengths))
    dense = [torch.stack([batch.gather(cache, i) for i in sequences], 1) for cache in caches]
    by_head = query.transpose(1, 2).contiguous()

    def run(back_end: SDPBackend, i: int) -> Tensor:
        with sdpa_kernel(back_end):
            return scaled_dot_product_attention(
                by_head, dense[i][0], dense[i][1], is_causal=batch.n_rows > 1, enable_gqa=True
            )

    problem = SDPAParams(by_head, dense[0][0], dense[0][1], None, 0.0, batch.n_rows > 1, True)
    return {name: partial(run, kind) for name, (kind, takes) in BACK_ENDS.items() if takes(problem)}


def flashinfer_peer(batch: PagedBatch, query: Tensor, caches: list[Tensor]) -> Timed:
    scratch = torch.zeros(256 << 20, dtype=torch.uint8, device="cuda")
    wrapper = importlib.import_module("flashinfer").BatchDecodeWithPagedKVCacheWrapper(
        scratch, "HND", use_tensor_cores=True
    )
    last_page_tokens = integers([(length - 1) % PAGE_TOKENS + 1 for length in batch.lengths])
    tables = (integers(batch.starts), batch.pages, last_page_tokens)
    wrapper.plan(*tables, *batch.heads, PAGE_TOKENS, q_data_type=DTYPE, kv_data_type=DTYPE)
    check(batch, query, caches[0], wrapper.run(query[:, 0], caches[0])[:, None])
    return lambda i: wrapper.run(query[:, 0], caches[i])


def attention_case(heads: Heads, lengths: list[int], n_rows: int, is_fp8: bool = False) -> Case:
    n_query, n_kv, size = heads
    batch = PagedBatch(heads, lengths, n_rows)
    n_bytes = sum(lengths) * 2 * n_kv * (size + 2 if is_fp8 else size * DTYPE.itemsize)
    caches = plain = [batch.random_cache(DTYPE) for _ in range(sets_for(n_bytes))]
    if is_fp8:
        caches = [fp8_cache.narrow(cache) for cache in plain]
        plain = [fp8_cache.widen(cache, DTYPE) for cache in caches]
    query = torch.randn(len(lengths), n_rows, n_query, size, dtype=DTYPE, device="cuda")
    out = torch.full_like(query, torch.nan)
    batch.attention(query, caches[0], out)
    check(batch, query, plain[0], out)
    case = Case(len(caches), lambda i: batch.attention(query, caches[i], out), {})
    if n_rows == 1:
        case.n_bytes = n_bytes
    else:
        case.n_flops = 2 * len(lengths) * n_rows * n_rows * n_query * size
    if is_fp8:
        case.peers["16-bit cache"] = lambda i: batch.attention(query, plain[i], out)
        return case
    if len(set(lengths)) == 1:
        case.peers = contiguous_peers(batch, query, caches)
    if n_rows == 1 and importlib.util.find_spec("flashinfer") is not None:
        case.peers["FlashInfer"] = flashinfer_peer(batch, query, caches)
    return case


def ragged_case() -> Case:
    generator = random.Random(1)
    lengths = [64, 8192, *(generator.randint(64, 8192) for _ in range(126))]
    return attention_case(QWEN_7B, lengths, 1)


def title(heads: Heads, n_sequences: int, length: int) -> str:
    return f"{heads[0]}:{heads[1]}x{heads[2]}, {n_sequences} x {length}"


CASES: dict[str, Callable[[], Case]] = {
    **{
        f"decode/{title(heads, n, length)}": partial(attention_case, heads, [length] * n, 1)
        for heads, n, length in DECODE
    },
    "decode/28:4x128, 128 ragged": ragged_case,
    **{
        f"prompt/{title(heads, n, length)}": partial(attention_case, heads, [length] * n, length)
        for heads, n, length in PROMPTS
    },
    **{
        f"FP8 decode/{title(heads, n, length)}": partial(
            attention_case, heads, [length] * n, 1, is_fp8=True
        )
        for heads, n, length in FP8_DECODE
    },
    f"FP8 prompt/{title(QWEN_7B, 4, 2048)}": partial(
        attention_case, QWEN_7B, [2048] * 4, 2048, is_fp8=True
    ),
}
