"""The structs and functions of include/gannet_kernels.h, through ctypes."""

import ctypes
import functools
import os
from ctypes import c_float, c_int32, c_uint64, c_void_p
from pathlib import Path
from typing import Any


class KernelError(Exception):
    pass


def structure(*groups: tuple[Any, str]) -> Any:
    fields = [(name, kind) for kind, names in groups for name in names.split()]
    return type("Arguments", (ctypes.Structure,), {"_fields_": fields})


Heads = structure((c_int32, "n_query n_kv size"))
Softmax = structure(
    (c_void_p, "x out additive_mask bit_mask valid_lengths"),
    (c_int32, "type n_batches n_heads n_queries length"),
    (c_float, "scale"),
    (c_int32, "is_causal is_log"),
)
SoftmaxMiddle = structure(
    (c_void_p, "x out"),
    (c_int32, "type outer length inner"),
    (c_float, "scale"),
    (c_int32, "is_log"),
)
Rotations = structure(
    (c_void_p, "rows frequencies rotations"), (c_int32, "n_rows head_size"), (c_float, "gain")
)
QkvBias = structure(
    (c_void_p, "rows packed bias query_scale key_scale rotations query cache"),
    (c_int32, "type"),
    (Heads, "heads"),
    (c_int32, "n_rows"),
    (c_float, "epsilon"),
)
Batch = structure(
    (c_void_p, "spans pages workspace"),
    (Heads, "heads"),
    (c_int32, "n_spans n_rows max_context has_long_spans"),
)
Attention = structure(
    (c_void_p, "query cache out additive_mask"), (c_int32, "type window n_mask_heads mask_stride")
)
SampleRow = structure(
    (c_uint64, "seed"),
    (c_float, "repetition_penalty frequency_penalty presence_penalty temperature"),
    (c_int32, "top_k"),
    (c_float, "top_p min_p"),
    (c_int32, "n_top_logprobs slot position n_prompt scored_token first_bias n_biases"),
)
Sample = structure(
    (c_void_p, "logits rows biases history workspace results"),
    (c_int32, "n_rows vocabulary history_stride"),
)


@functools.cache
def library() -> ctypes.CDLL:
    folder = Path(os.environ.get("BUILD_DIR", "build"))
    return ctypes.CDLL(str(folder.resolve() / "libgannet_kernels.so"))


def call(name: str, *arguments: Any) -> None:
    function = getattr(library(), name)
    function.restype = ctypes.c_char_p
    if (message := function(*arguments)) is not None:
        raise KernelError(message.decode())
