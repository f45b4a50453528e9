"""libgannet_kernels.so as a C program sees it. Arguments are checked before any CUDA call, so none
of this needs a GPU."""

import ctypes
import re
import subprocess

import pytest

from bench.kernels import binding
from harness import BUILD, ROOT

LIBRARY = BUILD / "libgannet_kernels.so"
HEADER = ROOT / "include/gannet_kernels.h"
pytestmark = pytest.mark.skipif(not LIBRARY.exists(), reason="this build was made without nvcc")

ADDRESS = 4096  # aligned, and never followed
STRUCTS = {
    "softmax_args": binding.Softmax,
    "softmax_middle_args": binding.SoftmaxMiddle,
    "rotations_args": binding.Rotations,
    "qkv_bias_args": binding.QkvBias,
    "batch": binding.Batch,
    "attention_args": binding.Attention,
    "sample_row": binding.SampleRow,
    "sample_args": binding.Sample,
}


def sound(kind, **changes):
    """Arguments that pass every check, but for these changes."""
    fields = {name: ADDRESS if type_ is ctypes.c_void_p else 8 for name, type_ in kind._fields_}
    fields |= {"type": 1, "heads": binding.Heads(8, 2, 64)}
    return kind(**{name: (fields | changes)[name] for name, _ in kind._fields_})


REFUSALS = [
    ("softmax", binding.Softmax, {"length": 0}, "sizes"),
    ("softmax", binding.Softmax, {"n_heads": -1, "n_queries": -1}, "sizes"),
    ("softmax", binding.Softmax, {"n_heads": 1 << 20, "n_queries": 1 << 20}, "at most 2^30 rows"),
    ("softmax", binding.Softmax, {"type": 3}, "type"),
    ("softmax", binding.Softmax, {"out": None}, "required"),
    ("softmax", binding.Softmax, {"x": ADDRESS + 1}, "aligned"),
    ("softmax", binding.Softmax, {"scale": float("nan")}, "finite"),
    ("softmax_middle", binding.SoftmaxMiddle, {"inner": 0}, "sizes"),
    ("rotations", binding.Rotations, {"head_size": 12}, "head size"),
    ("qkv_bias", binding.QkvBias, {"heads": binding.Heads(7, 2, 64)}, "multiple of the KV heads"),
    ("qkv_bias", binding.QkvBias, {"heads": binding.Heads(8, 0, 64)}, "multiple of the KV heads"),
    ("qkv_bias", binding.QkvBias, {"type": 0}, "GANNET_FLOAT16"),
    ("qkv_bias", binding.QkvBias, {"key_scale": None}, "together"),
    ("attention_plan", binding.Batch, {"heads": binding.Heads(8, 2, 520)}, "head size"),
    ("attention_plan", binding.Batch, {"workspace": ADDRESS + 16}, "256 bytes"),
    ("sample", binding.Sample, {"n_rows": 65536}, "65,535"),
    ("sample", binding.Sample, {"history": None}, "required"),
]


@pytest.mark.parametrize(("name", "kind", "changes", "words"), REFUSALS)
def test_bad_arguments_are_named(name, kind, changes, words):
    with pytest.raises(binding.KernelError, match=re.escape(words)):
        binding.call(f"gannet_{name}", ctypes.byref(sound(kind, **changes)), None)


@pytest.mark.parametrize(
    ("heads", "changes", "words"),
    [
        ((9, 2, 64), {}, "multiple of the KV heads"),
        ((8, 2, 64), {"n_mask_heads": 2}, "1 head or as many"),
        ((8, 2, 64), {"window": -1}, "window"),
    ],
)
def test_bad_attention_is_named(heads, changes, words):
    structs = sound(binding.Batch, heads=binding.Heads(*heads)), sound(binding.Attention, **changes)
    with pytest.raises(binding.KernelError, match=words):
        binding.call("gannet_attention", *map(ctypes.byref, structs), None)


@pytest.mark.parametrize(
    ("size", "frequencies", "words"), [(72, ADDRESS, "multiple of 16"), (64, None, "go together")]
)
def test_a_bad_fp8_append_is_named(size, frequencies, words):
    struct = sound(binding.QkvBias, heads=binding.Heads(8, 2, size))
    with pytest.raises(binding.KernelError, match=words):
        binding.call(
            "gannet_qkv_bias_fp8", ctypes.byref(struct), ctypes.c_void_p(frequencies), None
        )


def test_fp8_attention_names_a_bad_head_size():
    structs = sound(binding.Batch, heads=binding.Heads(8, 2, 72)), sound(binding.Attention)
    with pytest.raises(binding.KernelError, match="multiple of 16"):
        binding.call("gannet_attention_fp8", *map(ctypes.byref, structs), None)


def test_it_exports_the_headers_functions_and_no_others():
    symbols = subprocess.check_output(["nm", "-Dj", "--defined-only", LIBRARY], text=True).split()
    assert sorted(symbols) == sorted(re.findall(r"^const char \*(\w+)\(", HEADER.read_text(), re.M))


def test_the_header_is_c_and_the_python_binding_matches_it():
    lines = [f'#include "{HEADER}"']
    for name, kind in STRUCTS.items():
        struct = f"struct gannet_{name}"
        facts = [f"sizeof({struct}) == {ctypes.sizeof(kind)}"]
        facts += [f"offsetof({struct}, {f}) == {getattr(kind, f).offset}" for f, _ in kind._fields_]
        lines += [f'_Static_assert({fact}, "{fact}");' for fact in facts]
    command = ["cc", "-std=c11", "-Wall", "-Wpedantic", "-Werror", "-fsyntax-only", "-xc", "-"]
    done = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
