"""FP8 weights and the FP8 cache, in whole models.

The truth is transformers in FP32 on the dequantised weights. The error allowed follows that of
transformers in 16 bits when it rounds to FP8 what the server may: GEMMs' inputs, and the cache.
"""

from contextlib import contextmanager
from functools import partial

import pytest
import torch
from target import SMALL_SHAPE, serve
from test_accuracy import check_errors, collect_both
from test_same_bits import check_alone_in_batches_and_as_a_prompt

import checkpoints
import promise
import reference

QUANTIZE = ["--quantize", "fp8"]
FP8_CACHE = ["--kv-dtype", "fp8"]
PROMPTS = [reference.random_prompt(n, checkpoints.VOCABULARY) for n in (1, 7, 63, 130, 300)]


def round_to_fp8(values, width):
    """Each run of `width` along the last axis has a scale of its own."""
    largest = torch.finfo(torch.float8_e4m3fn).max
    rounded = []
    for run in values.float().split(width, -1):
        scales = run.abs().amax(-1, keepdim=True) / largest
        elements = (run / scales).nan_to_num().clamp(-largest, largest)
        rounded.append(elements.to(torch.float8_e4m3fn).float() * scales)
    return torch.cat(rounded, -1).to(values.dtype)


def load_rounding(form, rounds_cache, *arguments):
    model = reference.load(*arguments)
    for name, module in model.named_modules():
        if name.endswith("_proj") and name not in form.spared:
            width = checkpoints.FP8_BLOCK if form.strategy == "block" else module.in_features
            module.register_forward_pre_hook(lambda _, inputs, n=width: round_to_fp8(inputs[0], n))
        if name.endswith(("k_proj", "v_proj")) and rounds_cache:
            size = model.model.layers[0].self_attn.head_dim
            module.register_forward_hook(lambda _, __, output, n=size: round_to_fp8(output, n))
    return model


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return checkpoints.build(checkpoints.FP8_CASE, tmp_path_factory.mktemp("source"))


@pytest.mark.parametrize("name", checkpoints.FP8_FORMATS)
def test_checkpoint(name, source, tmp_path, report):
    folder, twin = checkpoints.write_fp8(source, tmp_path, name)
    load_peer = partial(load_rounding, checkpoints.FP8_FORMATS[name], False)
    check_errors(twin, collect_both(folder, PROMPTS), report, load_peer)


@pytest.mark.parametrize("cache_flags", [[], FP8_CACHE], ids=["weights", "weights-and-cache"])
def test_quantizing_while_loading(cache_flags, source, tmp_path, report):
    _, twin = checkpoints.write_fp8(source, tmp_path, "as-quantize")
    load_peer = partial(load_rounding, checkpoints.FP8_FORMATS["as-quantize"], bool(cache_flags))
    check_errors(twin, collect_both(source, PROMPTS, *QUANTIZE, *cache_flags), report, load_peer)


@contextmanager
def serve_fp8(folder, *flags):
    with serve(folder, *QUANTIZE, *FP8_CACHE, *flags) as server:
        info = server.get("/info")[1]
        assert (info["quantization"], info["kv_dtype"]) == ("fp8", "float8_e4m3fn")
        yield server


def test_alone_in_batches_and_as_a_prompt(shape_folder, report):
    check_alone_in_batches_and_as_a_prompt(serve_fp8, shape_folder(SMALL_SHAPE), report)


def test_a_thousand_copies_give_one_answer(shape_folder, tmp_path, report):
    report(promise.run(serve_fp8, shape_folder(SMALL_SHAPE), tmp_path))
