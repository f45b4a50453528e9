"""Tiny seeded checkpoints, written by transformers.

Weights, biases and norms are large and random, so that leaving out any one feature moves the
log-probabilities far more than rounding does.
"""

import json
import shutil
import zlib
from collections.abc import Callable
from dataclasses import dataclass

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

VOCABULARY = 301
MAX_POSITIONS = 512


def decoder(model_type, heads=4, kv_heads=2, size=16, **settings):
    return {
        "model_type": model_type,
        "vocab_size": VOCABULARY,
        "hidden_size": heads * size,
        "intermediate_size": 88,
        "num_hidden_layers": 2,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": MAX_POSITIONS,
        "eos_token_id": 2,
    } | settings


def gpt2(**settings):
    return {
        "model_type": "gpt2",
        "vocab_size": VOCABULARY,
        "n_embd": 128,
        "n_layer": 2,
        "n_head": 2,
        "n_positions": MAX_POSITIONS,
        "bos_token_id": 2,
        "eos_token_id": 2,
    } | settings


@dataclass(frozen=True)
class Case:
    config: dict
    disk_type: torch.dtype = torch.bfloat16
    # Keeps `config` as it is spelled here, which is transformers 4's way, for config.json.
    verbatim: bool = True
    edit_tensors: Callable | None = None
    sharded: bool = False
    prompt_lengths: tuple = (1, 63, 130, 300)
    cpu_flags: tuple = ()
    cpu_tolerance: float = 5e-4


def store_tied_head(tensors):
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()


def store_different_head(tensors):
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].flip(0)


def spell_as_first_gpt2(tensors):
    for name in list(tensors):
        tensors[name.removeprefix("transformer.")] = tensors.pop(name)
    for block in range(2):
        tensors[f"h.{block}.attn.bias"] = torch.ones(1, 1, 8, 8, dtype=torch.bool).tril()
        tensors[f"h.{block}.attn.masked_bias"] = torch.tensor(-1e4)


def enlarge_queries_and_keys(tensors):
    """Their products then pass 65,504, the largest FP16 number."""
    for name, tensor in tensors.items():
        if name.endswith(("q_proj.bias", "k_proj.bias")):
            tensor += 100


LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN_ROPE = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
YARN_OPTIONS = {"beta_fast": 8, "beta_slow": 2, "mscale": 2.0, "mscale_all_dim": 0.5}
QWEN_WINDOW = {"sliding_window": 20, "max_window_layers": 1}

CASES = {
    "qwen2-14-2-tied": Case(decoder("qwen2", 14, 2, 64, tie_word_embeddings=True, rope_theta=1e6)),
    "qwen2-7-1-yarn": Case(decoder("qwen2", 7, 1, 128, rope_scaling=YARN_ROPE)),
    "qwen2-10-2-window-unused": Case(
        decoder("qwen2", 10, 2, 8, use_sliding_window=False, **QWEN_WINDOW), torch.float16
    ),
    "qwen2-window-in-later-layers": Case(decoder("qwen2", use_sliding_window=True, **QWEN_WINDOW)),
    "qwen2-fp16-range": Case(
        decoder("qwen2", 2, 1, 64),
        torch.float16,
        edit_tensors=enlarge_queries_and_keys,
        cpu_flags=("--dtype", "float16"),
        cpu_tolerance=2e-2,
    ),
    "qwen3-default-head-size-stored-tied-head": Case(
        decoder("qwen3", tie_word_embeddings=True), edit_tensors=store_tied_head
    ),
    "qwen3-v5-layer-types-biases-yarn": Case(
        decoder(
            "qwen3",
            head_dim=64,
            attention_bias=True,
            rms_norm_eps=0.05,
            use_sliding_window=True,
            sliding_window=70,
            layer_types=["sliding_attention", "full_attention"],
            rope_scaling=YARN_ROPE | YARN_OPTIONS | {"truncate": False},
        ),
        torch.float32,
        verbatim=False,
    ),
    "llama2-12-12-nulls": Case(
        decoder("llama", 12, None, 8, head_dim=None, rope_scaling=None), torch.float16
    ),
    "llama2-9-3-linear-biases": Case(
        decoder(
            "llama",
            9,
            3,
            24,
            attention_bias=True,
            mlp_bias=True,
            rope_scaling={"type": "linear", "factor": 2.5},
        ),
        torch.float32,
    ),
    "llama3-16-1-shards": Case(
        decoder("llama", 16, 1, 8, head_dim=64, rope_theta=5e5, rope_scaling=LLAMA3_ROPE),
        sharded=True,
    ),
    "llama3-v5-tied-but-different-head": Case(
        decoder(
            "llama", 4, 1, 32, tie_word_embeddings=True, rope_theta=5e5, rope_scaling=LLAMA3_ROPE
        ),
        verbatim=False,
        edit_tensors=store_different_head,
    ),
    "mistral-window-8": Case(
        decoder("mistral", head_dim=128, sliding_window=8), prompt_lengths=(3, 7, 8, 9, 40, 300)
    ),
    "mistral-v5-no-window": Case(decoder("mistral", sliding_window=None), verbatim=False),
    "gpt2-v5": Case(gpt2(n_inner=72, layer_norm_epsilon=0.05), verbatim=False),
    "gpt2-bare-names-mask-buffers": Case(
        gpt2(n_inner=None), torch.float32, edit_tensors=spell_as_first_gpt2
    ),
}


def write_tokenizer(folder):
    """One token for each byte."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    model = tokenizers.models.BPE({letter: i for i, letter in enumerate(alphabet)}, [])
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))


def randomize(model, seed):
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if name.endswith("bias"):
            parameter.data = 0.4 * noise
        elif parameter.dim() == 1:
            parameter.data = 1 + 0.3 * noise
        else:
            n_inputs = parameter.shape[0 if ".c_" in name else 1]
            parameter.data = 1.3 * noise / n_inputs**0.5


def build(case, folder):
    folder.mkdir(parents=True, exist_ok=True)
    spelled = json.dumps(case.config)
    (folder / "config.json").write_text(spelled)
    config = transformers.AutoConfig.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_config(config)
    randomize(model, zlib.crc32(spelled.encode()))
    model.to(case.disk_type).save_pretrained(
        folder, max_shard_size="200KB" if case.sharded else "1GB"
    )
    if case.verbatim:
        (folder / "config.json").write_text(spelled)
    if case.sharded:
        # Mistral and Meta publish the same weights again under their own names.
        save_file({"output.weight": torch.zeros(2, 2)}, folder / "consolidated.safetensors")
    if case.edit_tensors:
        path = folder / "model.safetensors"
        tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
        case.edit_tensors(tensors)
        save_file(tensors, path, {"format": "pt"})
    write_tokenizer(folder)
    return folder


FP8 = torch.float8_e4m3fn
FP8_BLOCK = 128


@dataclass(frozen=True)
class Fp8Format:
    config: dict
    strategy: str
    scale_name: str = "weight_scale"
    scale_type: torch.dtype = torch.float32
    scale_shape: tuple | None = None  # in place of the grid's two axes
    spared: tuple = ()  # modules that stay as they are
    has_static_scales: bool = False  # of inputs and of the KV cache


def compressed_tensors(strategy, disk_format, ignore=(), **weights):
    elements = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": False}
    static = elements | {"strategy": "tensor"}
    is_static = strategy == "tensor"
    inputs = static if is_static else elements | {"strategy": "token", "dynamic": True}
    weights = elements | {"strategy": strategy, "group_size": None} | weights
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {
        "quant_method": "compressed-tensors",
        "format": disk_format,
        "config_groups": {"group_0": group},
        "ignore": ["lm_head", *ignore],
        "kv_cache_scheme": static if is_static else None,
        "quantization_status": "compressed",
        "sparsity_config": {},
        "transform_config": {},
    }


SPARED = ("model.layers.0.mlp.down_proj", *(f"model.layers.1.self_attn.{x}_proj" for x in "qkv"))
FP8_FORMATS = {
    "compressed-tensor": Fp8Format(
        compressed_tensors("tensor", "naive-quantized"),
        "tensor",
        scale_type=torch.float16,
        scale_shape=(1,),
        has_static_scales=True,
    ),
    "compressed-channel": Fp8Format(
        compressed_tensors("channel", "float-quantized", SPARED),
        "channel",
        scale_type=torch.bfloat16,
        spared=SPARED,
    ),
    "compressed-block": Fp8Format(
        compressed_tensors("block", "float-quantized", block_structure=[FP8_BLOCK] * 2),
        "block",
        scale_type=torch.bfloat16,
    ),
    "fp8-tensor": Fp8Format(
        {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": SPARED},
        "tensor",
        scale_shape=(),
        spared=SPARED,
        has_static_scales=True,
    ),
    "fp8-block": Fp8Format(
        {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [FP8_BLOCK] * 2},
        "block",
        scale_name="weight_scale_inv",
    ),
    # The arithmetic of --quantize fp8.
    "as-quantize": Fp8Format(compressed_tensors("channel", "float-quantized"), "channel"),
}


def vary_magnitudes(tensors):
    """So that a scale of the wrong row or block is far off."""
    generator = torch.Generator().manual_seed(0)
    for name, tensor in tensors.items():
        if name.endswith("_proj.weight"):
            rows, columns = (torch.arange(n) for n in tensor.shape)
            by_block = torch.rand(len(rows), len(columns), generator=generator)
            by_row = torch.rand(len(rows), 1, generator=generator)
            tensor *= 2 ** (
                1 - 2 * by_row - 3 * by_block[rows // FP8_BLOCK][:, columns // FP8_BLOCK]
            )
            tensor[1] = 0


# A source for write_fp8. K and V each fill half a block of rows.
FP8_CASE = Case(
    decoder("qwen2", 4, 1, 64, intermediate_size=384),
    edit_tensors=vary_magnitudes,
    prompt_lengths=(1, 70),
)


def quantize(matrix, strategy, scale_type):
    """Returns the FP8 elements, their grid of scales, and what the two stand for."""
    n_rows, n_columns = matrix.shape
    tile = {"tensor": matrix.shape, "channel": (1, n_columns), "block": (FP8_BLOCK,) * 2}[strategy]
    largest = torch.finfo(FP8).max
    peaks = torch.nn.functional.max_pool2d(matrix.float().abs()[None], tile, ceil_mode=True)[0]
    scales = (peaks / largest).to(scale_type)
    spread = scales.float()[torch.arange(n_rows) // tile[0]][:, torch.arange(n_columns) // tile[1]]
    elements = (matrix.float() / spread).nan_to_num().clamp(-largest, largest).to(FP8)
    return elements, scales, elements.float() * spread


def write_fp8(source, folder, name):
    """Writes an unsharded checkpoint again in one of FP8_FORMATS.

    Returns its folder, and that of a plain twin which holds the same values in FP32.
    """
    form = FP8_FORMATS[name]
    stored = load_file(source / "model.safetensors")
    widened = {key: tensor.float() for key, tensor in stored.items()}
    for key in widened:
        module = key.removesuffix(".weight")
        if not module.endswith("_proj") or module in form.spared:
            continue
        stored[key], scales, widened[key] = quantize(stored[key], form.strategy, form.scale_type)
        shape = scales.shape if form.scale_shape is None else form.scale_shape
        stored[f"{module}.{form.scale_name}"] = scales.reshape(shape)
        if form.has_static_scales:
            stored[f"{module}.input_scale"] = torch.tensor(0.37)
            if module.endswith(("k_proj", "v_proj")):
                stored[module.replace("_proj", "_scale")] = torch.tensor(0.21)

    config = json.loads((source / "config.json").read_text())
    fp8, twin = folder / "fp8", folder / "twin"
    for path, tensors in (fp8, stored), (twin, widened):
        shutil.copytree(source, path, ignore=shutil.ignore_patterns("*.safetensors"))
        save_file(tensors, path / "model.safetensors", {"format": "pt"})
    (fp8 / "config.json").write_text(json.dumps(config | {"quantization_config": form.config}))
    return fp8, twin
