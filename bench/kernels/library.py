"""Calls include/gannet_kernels.h on PyTorch tensors, in the current stream."""

import ctypes
from collections.abc import Sequence
from ctypes import c_size_t, c_void_p
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from bench.kernels.binding import (
    Attention,
    Batch,
    Heads,
    QkvBias,
    Rotations,
    Sample,
    SampleRow,
    Softmax,
    SoftmaxMiddle,
    call,
)

PAGE_TOKENS = 64
MAX_TOP_LOGPROBS = 20
TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}


def fill(kind: Any, **fields: Any) -> Any:
    """A struct in which tensors stand as their addresses."""
    return kind(**{k: v.data_ptr() if isinstance(v, Tensor) else v for k, v in fields.items()})


def enqueue(name: str, *arguments: Any) -> None:
    pointers = [ctypes.byref(a) if isinstance(a, ctypes.Structure) else a for a in arguments]
    call(name, *pointers, c_void_p(torch.cuda.current_stream().cuda_stream))


def workspace(name: str, struct: Any) -> Tensor:
    n_bytes = c_size_t()
    call(name, ctypes.byref(struct), ctypes.byref(n_bytes))
    return torch.empty(n_bytes.value, dtype=torch.uint8, device="cuda")


def integers(values: Sequence[Any]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device="cuda")


def softmax(x: Tensor, out: Tensor, scale: float = 1.0, **options: Any) -> None:
    sizes = dict(zip(["n_batches", "n_heads", "n_queries", "length"], x.shape, strict=True))
    enqueue(
        "gannet_softmax",
        fill(Softmax, x=x, out=out, type=TYPES[x.dtype], scale=scale, **sizes, **options),
    )


def softmax_middle(x: Tensor, out: Tensor, scale: float = 1.0, is_log: bool = False) -> None:
    sizes = dict(zip(["outer", "length", "inner"], x.shape, strict=True))
    enqueue(
        "gannet_softmax_middle",
        fill(SoftmaxMiddle, x=x, out=out, type=TYPES[x.dtype], scale=scale, is_log=is_log, **sizes),
    )


class PagedBatch:
    """The last `n_rows` tokens of sequences of these lengths, over shuffled pages, planned."""

    def __init__(self, heads: tuple[int, int, int], lengths: Sequence[int], n_rows: int) -> None:
        self.heads = heads
        self.lengths = lengths
        self.n_rows = n_rows
        self.starts = [0, *accumulate(-(-length // PAGE_TOKENS) for length in lengths)]
        order = torch.randperm(self.starts[-1], generator=torch.Generator().manual_seed(1)).tolist()
        self.pages = integers(order)
        self.spans = integers(
            [(i * n_rows, n_rows, n - n_rows, self.starts[i]) for i, n in enumerate(lengths)]
        )
        self.rows = integers(
            [
                (0, i, position, order[self.starts[i] + position // PAGE_TOKENS])
                for i, length in enumerate(lengths)
                for position in range(length - n_rows, length)
            ]
        )
        self.struct = fill(
            Batch,
            spans=self.spans,
            pages=self.pages,
            heads=Heads(*heads),
            n_spans=len(lengths),
            n_rows=len(self.rows),
            max_context=max(lengths),
            has_long_spans=n_rows > 1,
        )
        self.workspace = workspace("gannet_attention_workspace", self.struct)
        self.struct.workspace = self.workspace.data_ptr()
        enqueue("gannet_attention_plan", self.struct)

    def random_cache(self, dtype: torch.dtype) -> Tensor:
        shape = (len(self.pages), 2, self.heads[1], PAGE_TOKENS, self.heads[2])
        return torch.randn(shape, dtype=dtype, device="cuda")

    def gather(self, cache: Tensor, sequence: int) -> Tensor:
        """One sequence's K and V as [2, n_kv, length, size]."""
        pages = cache[self.pages[self.starts[sequence] : self.starts[sequence + 1]].long()]
        return pages.permute(1, 2, 0, 3, 4).flatten(2, 3)[:, :, : self.lengths[sequence]]

    def rotations(self, frequencies: Tensor) -> Tensor:
        table = torch.empty(len(self.rows), len(frequencies), 2, device="cuda")
        sizes = {"n_rows": len(self.rows), "head_size": self.heads[2], "gain": 1.0}
        enqueue(
            "gannet_rotations",
            fill(Rotations, rows=self.rows, frequencies=frequencies, rotations=table, **sizes),
        )
        return table

    def qkv_bias(
        self,
        packed: Tensor,
        query: Tensor,
        cache: Tensor,
        frequencies: Tensor | None = None,
        **options: Any,
    ) -> None:
        """Here and in attention, a cache of bytes is an FP8 one."""
        arrays = {"rows": self.rows, "packed": packed, "query": query, "cache": cache}
        sizes = {"type": TYPES[packed.dtype], "heads": Heads(*self.heads), "n_rows": len(self.rows)}
        struct = fill(QkvBias, **arrays, **sizes, **options)
        if cache.dtype == torch.uint8:
            address = None if frequencies is None else frequencies.data_ptr()
            enqueue("gannet_qkv_bias_fp8", struct, c_void_p(address))
        else:
            enqueue("gannet_qkv_bias", struct)

    def attention(self, query: Tensor, cache: Tensor, out: Tensor, **options: Any) -> None:
        arrays = {"query": query, "cache": cache, "out": out}
        enqueue(
            "gannet_attention_fp8" if cache.dtype == torch.uint8 else "gannet_attention",
            self.struct,
            fill(Attention, type=TYPES[query.dtype], **arrays, **options),
        )


class Sampler:
    """Samples `n_rows` rows with the same options and a seed each, banning `banned` tokens."""

    def __init__(
        self, n_rows: int, vocabulary: int, banned: Sequence[int] = (), **options: Any
    ) -> None:
        neutral = {"repetition_penalty": 1, "temperature": 1, "top_p": 1, "scored_token": -1}
        rows = b"".join(
            bytes(SampleRow(seed=i, slot=i, n_biases=len(banned), **(neutral | options)))
            for i in range(n_rows)
        )
        self.rows = torch.frombuffer(bytearray(rows), dtype=torch.uint8).cuda()
        minus_infinity = int(torch.tensor(-torch.inf).view(torch.int32))
        self.biases = integers([(token, minus_infinity) for token in banned])
        self.history = integers([(0, 0)] * n_rows)
        self.results = integers([[(0, 0)] * (1 + MAX_TOP_LOGPROBS)] * n_rows)
        self.struct = fill(
            Sample,
            rows=self.rows,
            biases=self.biases,
            history=self.history,
            results=self.results,
            n_rows=n_rows,
            vocabulary=vocabulary,
            history_stride=2,
        )
        self.workspace = workspace("gannet_sample_workspace", self.struct)
        self.struct.workspace = self.workspace.data_ptr()

    def sample(self, logits: Tensor) -> Tensor:
        self.struct.logits = logits.data_ptr()
        enqueue("gannet_sample", self.struct)
        return self.results[:, 0, 0]
