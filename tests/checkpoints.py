"""Tiny seeded checkpoints.

Weights, biases and norms are large and random, so that leaving out any one feature moves the
log-probabilities far more than rounding does.

NumPy is enough for the families in LAYOUTS. For any other, and for a case that is not `verbatim`,
transformers supplies the names and shapes; such a case needs PyTorch and belongs in tests/parity.
"""

import json
import shutil
import zlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import tokenizers

import tensor_files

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
    disk_type: str = "bfloat16"
    # Keeps `config` as it is spelled here, which is transformers 4's way, for config.json.
    verbatim: bool = True
    edit_tensors: Callable | None = None  # changes a dict of NumPy arrays in place
    sharded: bool = False
    prompt_lengths: tuple = (1, 63, 130, 300)
    cpu_flags: tuple = ()
    cpu_tolerance: float = 5e-4


def store_tied_head(tensors):
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].copy()


def store_different_head(tensors):
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"][::-1]


def spell_as_first_gpt2(tensors):
    for name in list(tensors):
        tensors[name.removeprefix("transformer.")] = tensors.pop(name)
    for layer in range(2):
        tensors[f"h.{layer}.attn.bias"] = np.tril(np.ones((1, 1, 8, 8), bool))
        tensors[f"h.{layer}.attn.masked_bias"] = np.array(-1e4, np.float32)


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
MINISTRAL_ROPE = YARN_ROPE | {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 32,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.3,
}
QWEN_WINDOW = {"sliding_window": 20, "max_window_layers": 1}
LONGROPE_SHORT_CONTEXT = 64
# transformers takes the long factors only for a sequence beyond the short context.
LONGROPE_LENGTHS = (65, 130, 300)


def phi3(heads, kv_heads, size, rope_type=None, **settings):
    if rope_type:
        pairs = range(int(size * settings.get("partial_rotary_factor", 1)) // 2)
        settings["rope_scaling"] = {
            "type": rope_type,
            "short_factor": [1 + i / 32 for i in pairs],
            "long_factor": [1.5 + i / 4 for i in pairs],
        }
        settings["original_max_position_embeddings"] = LONGROPE_SHORT_CONTEXT
    return decoder("phi3", heads, kv_heads, size, pad_token_id=0, **settings)


def mistral3(text_config, **settings):
    vision = {
        "model_type": "pixtral",
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "head_dim": 8,
        "image_size": 8,
        "patch_size": 2,
    }
    return {
        "model_type": "mistral3",
        "architectures": ["Mistral3ForConditionalGeneration"],
        "text_config": text_config,
        "vision_config": vision,
    } | settings


def spell_as_in_memory(tensors):
    for name in list(tensors):
        if name.startswith("language_model."):
            bare = name.removeprefix("language_model.")
            tensors[bare.replace("model.", "model.language_model.")] = tensors.pop(name)
        else:
            tensors[f"model.{name}"] = tensors.pop(name)


def qwen3_moe(**settings):
    experts = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
    return decoder("qwen3_moe", **experts | settings)


def mixtral(**settings):
    return decoder("mixtral", num_local_experts=4, **settings)


# An expert's gate, up and down, under the module that holds the router.
EXPERT_NAMES = {
    "mlp": ("gate_proj", "up_proj", "down_proj"),
    "block_sparse_moe": ("w1", "w3", "w2"),
}


def stack_experts(tensors):
    """As transformers 5 holds them in memory."""
    for router in [name for name in tensors if name.endswith(".gate.weight")]:
        layer, module = router.removesuffix(".gate.weight").rsplit(".", 1)
        experts = [f"{layer}.{module}.experts.{i}" for i in range(len(tensors[router]))]
        gate, up, down = (
            np.stack([tensors.pop(f"{expert}.{name}.weight") for expert in experts])
            for name in EXPERT_NAMES[module]
        )
        tensors[f"{layer}.mlp.gate.weight"] = tensors.pop(router)
        tensors[f"{layer}.mlp.experts.gate_up_proj"] = np.concatenate([gate, up], 1)
        tensors[f"{layer}.mlp.experts.down_proj"] = down


MINISTRAL3 = decoder("ministral3", 4, 2, 32, head_dim=128, rope_parameters=MINISTRAL_ROPE)

CASES = {
    "qwen2-14-2-tied": Case(decoder("qwen2", 14, 2, 64, tie_word_embeddings=True, rope_theta=1e6)),
    "qwen2-7-1-yarn": Case(decoder("qwen2", 7, 1, 128, rope_scaling=YARN_ROPE)),
    "qwen2-10-2-window-unused": Case(
        decoder("qwen2", 10, 2, 8, use_sliding_window=False, **QWEN_WINDOW), "float16"
    ),
    "qwen2-window-in-later-layers": Case(decoder("qwen2", use_sliding_window=True, **QWEN_WINDOW)),
    "qwen2-fp16-range": Case(
        decoder("qwen2", 2, 1, 64),
        "float16",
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
        "float32",
        verbatim=False,
    ),
    "llama2-12-12-nulls": Case(
        decoder("llama", 12, None, 8, head_dim=None, rope_scaling=None), "float16"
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
        "float32",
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
        gpt2(n_inner=None), "float32", edit_tensors=spell_as_first_gpt2
    ),
    "phi3-window": Case(phi3(2, 2, 96, sliding_window=70)),
    "phi3-longrope": Case(phi3(2, 2, 96, "longrope"), prompt_lengths=LONGROPE_LENGTHS),
    "phi3-partial-longrope-tied": Case(
        phi3(3, 1, 128, "longrope", partial_rotary_factor=0.75, tie_word_embeddings=True),
        prompt_lengths=LONGROPE_LENGTHS,
    ),
    "phi3-v5-partial": Case(phi3(4, 2, 64, partial_rotary_factor=0.5), verbatim=False),
    "granite-tied": Case(
        decoder(
            "granite",
            4,
            2,
            64,
            embedding_multiplier=12.0,
            attention_multiplier=0.05,
            residual_multiplier=0.22,
            logits_scaling=4.0,
            tie_word_embeddings=True,
        )
    ),
    "granite-biases": Case(
        decoder(
            "granite",
            2,
            1,
            128,
            attention_multiplier=0.03,
            residual_multiplier=0.5,
            attention_bias=True,
            mlp_bias=True,
        )
    ),
    "olmo2-biases": Case(decoder("olmo2", 2, 2, 128, attention_bias=True, rope_theta=5e5)),
    "olmo3-windows-and-yarn": Case(
        decoder(
            "olmo3",
            4,
            2,
            64,
            num_hidden_layers=4,
            sliding_window=70,
            rope_theta=5e5,
            rope_scaling=YARN_ROPE | {"rope_type": "yarn", "attention_factor": 1.2},
        )
    ),
    "olmo3-v5-rope-by-layer-type": Case(
        decoder(
            "olmo3",
            2,
            1,
            128,
            sliding_window=20,
            layer_types=["full_attention", "sliding_attention"],
            rope_parameters={
                "full_attention": YARN_ROPE | {"rope_type": "yarn", "rope_theta": 1e5},
                "sliding_attention": {"rope_type": "default", "rope_theta": 1e3},
            },
        ),
        verbatim=False,
    ),
    "smollm3-every-fourth": Case(
        decoder("smollm3", 2, 1, 128, num_hidden_layers=4, pad_token_id=0, bos_token_id=1)
    ),
    "smollm3-listed-window": Case(
        decoder(
            "smollm3",
            4,
            2,
            64,
            no_rope_layers=[0, 1],
            use_sliding_window=True,
            sliding_window=20,
            tie_word_embeddings=False,
            pad_token_id=0,
            bos_token_id=1,
        )
    ),
    "ministral3": Case(MINISTRAL3),
    "mistral3-ministral3": Case(mistral3(MINISTRAL3, tie_word_embeddings=False)),
    "mistral3-mistral-tied-as-in-memory": Case(
        mistral3(decoder("mistral", head_dim=64, sliding_window=None)),
        edit_tensors=spell_as_in_memory,
    ),
    "qwen3-moe-dense-layers": Case(
        qwen3_moe(num_hidden_layers=6, decoder_sparse_step=2, mlp_only_layers=[3], head_dim=32),
        sharded=True,
    ),
    "qwen3-moe-v5-stacked-renormalised-window": Case(
        qwen3_moe(
            norm_topk_prob=True,
            moe_intermediate_size=152,
            attention_bias=True,
            use_sliding_window=True,
            **QWEN_WINDOW,
        ),
        "float16",
        verbatim=False,
        edit_tensors=stack_experts,
    ),
    "mixtral": Case(mixtral()),
    "mixtral-stacked-window": Case(
        mixtral(sliding_window=70, num_experts_per_tok=1), "float32", edit_tensors=stack_experts
    ),
}


def has_experts(config):
    return "num_experts" in config or "num_local_experts" in config


# One case for each way in which a layer's arithmetic can differ from Llama's.
SAME_BITS_CASES = [
    "phi3-window",
    "phi3-partial-longrope-tied",
    "granite-tied",
    "olmo3-windows-and-yarn",
    "smollm3-listed-window",
    "ministral3",
    "qwen3-moe-dense-layers",
    "mixtral",
]


def write_tokenizer(folder):
    """One token for each byte."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    model = tokenizers.models.BPE({letter: i for i, letter in enumerate(alphabet)}, [])
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))


def linear(name, n_outputs, n_inputs, has_bias):
    bias = {f"{name}.bias": (n_outputs,)} if has_bias else {}
    return {f"{name}.weight": (n_outputs, n_inputs)} | bias


def fuse(layer, module, whole, parts):
    shapes = [layer.pop(f"{module}.{part}_proj.weight") for part in parts]
    layer[f"{module}.{whole}_proj.weight"] = (sum(rows for rows, _ in shapes), shapes[0][1])


def with_experts(layer, index, config):
    """Replaces the MLP of a layer that has experts."""
    is_dense = index in config.get("mlp_only_layers", ())
    if not has_experts(config) or is_dense or (index + 1) % config.get("decoder_sparse_step", 1):
        return layer
    module = "block_sparse_moe" if config["model_type"] == "mixtral" else "mlp"
    n_experts = config.get("num_experts") or config["num_local_experts"]
    hidden = config["hidden_size"]
    inner = config.get("moe_intermediate_size", config["intermediate_size"])
    layer = {name: shape for name, shape in layer.items() if not name.startswith("mlp.")}
    layer[f"{module}.gate.weight"] = (n_experts, hidden)
    shapes = (inner, hidden), (inner, hidden), (hidden, inner)
    for expert in range(n_experts):
        for name, shape in zip(EXPERT_NAMES[module], shapes, strict=True):
            layer[f"{module}.experts.{expert}.{name}.weight"] = shape
    return layer


def llama_layout(config):
    family, hidden, inner = (config[k] for k in ("model_type", "hidden_size", "intermediate_size"))
    heads = config["num_attention_heads"]
    kv_heads = config.get("num_key_value_heads") or heads
    size = config.get("head_dim") or (128 if family == "qwen3" else hidden // heads)
    attention_bias, mlp_bias = config.get("attention_bias"), config.get("mlp_bias")
    qkv_bias = attention_bias or family == "qwen2"
    layer = {
        "input_layernorm.weight": (hidden,),
        **linear("self_attn.q_proj", heads * size, hidden, qkv_bias),
        **linear("self_attn.k_proj", kv_heads * size, hidden, qkv_bias),
        **linear("self_attn.v_proj", kv_heads * size, hidden, qkv_bias),
        **linear("self_attn.o_proj", hidden, heads * size, attention_bias),
        "post_attention_layernorm.weight": (hidden,),
        **linear("mlp.gate_proj", inner, hidden, mlp_bias),
        **linear("mlp.up_proj", inner, hidden, mlp_bias),
        **linear("mlp.down_proj", hidden, inner, mlp_bias),
    }
    if family.startswith("qwen3"):
        layer |= {f"self_attn.{x}_norm.weight": (size,) for x in "qk"}
    if family.startswith("olmo"):
        layer["post_feedforward_layernorm.weight"] = layer.pop("input_layernorm.weight")
        layer["self_attn.q_norm.weight"] = (heads * size,)
        layer["self_attn.k_norm.weight"] = (kv_heads * size,)
    if family == "phi3":
        fuse(layer, "self_attn", "qkv", ["q", "k", "v"])
        fuse(layer, "mlp", "gate_up", ["gate", "up"])
    embedding = (config["vocab_size"], hidden)
    shapes = {"model.embed_tokens.weight": embedding, "model.norm.weight": (hidden,)}
    for i in range(config["num_hidden_layers"]):
        own = with_experts(layer, i, config)
        shapes |= {f"model.layers.{i}.{name}": shape for name, shape in own.items()}
    is_tied = config.get("tie_word_embeddings", family == "smollm3")
    return shapes | ({} if is_tied else {"lm_head.weight": embedding})


def gpt2_layout(config):
    hidden = config["n_embd"]
    inner = config.get("n_inner") or 4 * hidden
    layer = {
        "ln_1": (hidden,),
        "attn.c_attn": (hidden, 3 * hidden),
        "attn.c_proj": (hidden, hidden),
        "ln_2": (hidden,),
        "mlp.c_fc": (hidden, inner),
        "mlp.c_proj": (inner, hidden),
    }
    modules = {f"h.{i}.{name}": layer[name] for i in range(config["n_layer"]) for name in layer}
    shapes = {
        "transformer.wte.weight": (config["vocab_size"], hidden),
        "transformer.wpe.weight": (config["n_positions"], hidden),
    }
    for name, shape in (modules | {"ln_f": (hidden,)}).items():
        shapes |= {f"transformer.{name}.weight": shape, f"transformer.{name}.bias": shape[-1:]}
    return shapes


# For each model_type, a function from its config to the shape of each tensor.
LAYOUTS = dict.fromkeys(
    [
        "granite",
        "llama",
        "ministral3",
        "mistral",
        "mixtral",
        "olmo2",
        "olmo3",
        "phi3",
        "qwen2",
        "qwen3",
        "qwen3_moe",
        "smollm3",
    ],
    llama_layout,
) | {"gpt2": gpt2_layout}


def random_tensor(name, shape, generator):
    noise = generator.standard_normal(shape, np.float32)
    if name.endswith("bias"):
        return 0.4 * noise
    if len(shape) == 1:
        return 1 + 0.3 * noise
    n_inputs = shape[0 if ".c_" in name else 1]
    return 1.3 * noise / n_inputs**0.5


def write_shards(folder, tensors, disk_type, n_shards=3):
    weight_map = {}
    for i in range(n_shards):
        file = f"model-{i + 1:05}-of-{n_shards:05}.safetensors"
        shard = dict(list(tensors.items())[i::n_shards])
        tensor_files.save(folder / file, shard, dict.fromkeys(shard, disk_type))
        weight_map |= dict.fromkeys(shard, file)
    index = {"metadata": {}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    # Mistral and Meta publish the same weights again under their own names.
    tensor_files.save(folder / "consolidated.safetensors", {"output.weight": np.zeros((2, 2))})


def build(case, folder):
    folder.mkdir(parents=True, exist_ok=True)
    spelled = json.dumps(case.config)
    (folder / "config.json").write_text(spelled)
    if case.verbatim and case.config["model_type"] in LAYOUTS:
        shapes = LAYOUTS[case.config["model_type"]](case.config)
    else:
        import reference

        shapes, respelled = reference.layout(folder, case.disk_type)
        if not case.verbatim:
            (folder / "config.json").write_text(respelled)

    generator = np.random.default_rng(zlib.crc32(spelled.encode()))
    tensors = {name: random_tensor(name, shapes[name], generator) for name in sorted(shapes)}
    if case.edit_tensors:
        case.edit_tensors(tensors)
    if case.sharded:
        write_shards(folder, tensors, case.disk_type)
    else:
        types = {name: case.disk_type for name in tensors if tensors[name].dtype.kind == "f"}
        tensor_files.save(folder / "model.safetensors", tensors, types)
    write_tokenizer(folder)
    return folder


FP8 = "float8_e4m3fn"
FP8_BLOCK = 128


@dataclass(frozen=True)
class Fp8Format:
    config: dict
    strategy: str
    scale_name: str = "weight_scale"
    scale_type: str = "float32"
    scale_shape: tuple | None = None  # in place of the grid's two axes
    spared: tuple = ()  # modules that stay as they are
    has_static_scales: bool = False  # of inputs and of the KV cache
    input_scale_name: str = "input_scale"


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
        scale_type="float16",
        scale_shape=(1,),
        has_static_scales=True,
    ),
    "compressed-channel": Fp8Format(
        compressed_tensors("channel", "float-quantized", SPARED),
        "channel",
        scale_type="bfloat16",
        spared=SPARED,
    ),
    "compressed-block": Fp8Format(
        compressed_tensors("block", "float-quantized", block_structure=[FP8_BLOCK] * 2),
        "block",
        scale_type="bfloat16",
    ),
    "fp8-tensor": Fp8Format(
        {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": SPARED},
        "tensor",
        scale_shape=(),
        spared=SPARED,
        has_static_scales=True,
    ),
    "fp8-mistral": Fp8Format(
        {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None},
        "tensor",
        scale_name="weight_scale_inv",
        scale_type="bfloat16",
        scale_shape=(),
        has_static_scales=True,
        input_scale_name="activation_scale",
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
    generator = np.random.default_rng(0)
    for name, tensor in tensors.items():
        if name.endswith("_proj.weight"):
            rows, columns = (np.arange(n) for n in tensor.shape)
            by_block = generator.random(tensor.shape)
            by_row = generator.random((len(rows), 1))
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
    if matrix.ndim == 3:
        slices = [quantize(expert, strategy, scale_type) for expert in matrix]
        return tuple(np.stack(each) for each in zip(*slices, strict=True))
    n_rows, n_columns = matrix.shape
    tile = {"tensor": matrix.shape, "channel": (1, n_columns), "block": (FP8_BLOCK,) * 2}[strategy]
    peaks = np.abs(matrix)
    for axis in 0, 1:
        peaks = np.maximum.reduceat(peaks, range(0, matrix.shape[axis], tile[axis]), axis)
    scales = tensor_files.rounded(peaks / tensor_files.FP8_MAX, scale_type)
    spread = scales[np.arange(n_rows) // tile[0]][:, np.arange(n_columns) // tile[1]]
    elements = tensor_files.rounded(matrix / np.where(spread > 0, spread, 1), FP8)
    return elements, scales, elements * spread


def write_fp8(source, folder, name):
    """Writes an unsharded checkpoint again in one of FP8_FORMATS.

    Returns its folder, and that of a plain twin which holds the same values in FP32.
    """
    form = FP8_FORMATS[name]
    stored, types = tensor_files.load(source / "model.safetensors")
    widened = dict(stored)
    for key in widened:
        module = key.removesuffix(".weight")
        is_matrix = module.endswith(("_proj", *EXPERT_NAMES["block_sparse_moe"]))
        if not is_matrix or module in form.spared or "vision_tower" in module:
            continue
        stored[key], scales, widened[key] = quantize(stored[key], form.strategy, form.scale_type)
        shape = scales.shape[-2:] if form.scale_shape is None else form.scale_shape
        scale_key = key + form.scale_name.removeprefix("weight")
        stored[scale_key] = scales.reshape(scales.shape[:-2] + shape)
        types |= {key: FP8, scale_key: form.scale_type}
        if form.has_static_scales:
            stored[f"{module}.{form.input_scale_name}"] = np.array(0.37, np.float32)
            if module.endswith(("k_proj", "v_proj")):
                stored[module.replace("_proj", "_scale")] = np.array(0.21, np.float32)

    config = json.loads((source / "config.json").read_text())
    fp8, twin = folder / "fp8", folder / "twin"
    for path in fp8, twin:
        shutil.copytree(source, path, ignore=shutil.ignore_patterns("*.safetensors"))
    tensor_files.save(fp8 / "model.safetensors", stored, types)
    tensor_files.save(twin / "model.safetensors", widened)
    (fp8 / "config.json").write_text(json.dumps(config | {"quantization_config": form.config}))
    return fp8, twin
