#include "engine/model/families/family.h"

#include <string.h>

#include "base/buffer.h"
#include "base/memory.h"

/* Buffers that older transformers saved, and heads that training left beside the model. */
static const char *const LLAMA_SKIPPED[] = {"*rotary_emb.inv_freq",
                                            "*rotary_emb.cos_cached",
                                            "*rotary_emb.sin_cached",
                                            "v_head.*",
                                            "value_head.*",
                                            "reward_head.*",
                                            "score.*",
                                            "medusa_head.*",
                                            NULL};
static const char *const GPT2_SKIPPED[] = {
    "*.attn.bias", "*.attn.masked_bias",     "v_head.*", "value_head.*",
    "score.*",     "multiple_choice_head.*", NULL};

static const struct layout LLAMA_LAYOUT = {
    .settings =
        {
            .n_blocks = "num_hidden_layers",
            .hidden = "hidden_size",
            .intermediate = "intermediate_size",
            .n_heads = "num_attention_heads",
            .max_positions = "max_position_embeddings",
            .epsilon = "rms_norm_eps",
            .activation = "hidden_act",
        },
    .tensors =
        {
            .prefix = "model.",
            .token_embedding = "embed_tokens",
            .final_norm = "norm",
            .blocks = "layers",
            .attention_norm = "input_layernorm",
            .qkv = {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"},
            .attention_out = "self_attn.o_proj",
            .mlp_norm = "post_attention_layernorm",
            .mlp_up = {"mlp.gate_proj", "mlp.up_proj"},
            .mlp_down = "mlp.down_proj",
        },
    .skipped = LLAMA_SKIPPED,
    .activation = ACTIVATION_SILU_GATE,
    .activation_names = {"silu", "swish"},
};

static const struct layout GPT2_LAYOUT = {
    .settings =
        {
            .n_blocks = "n_layer",
            .hidden = "n_embd",
            .intermediate = "n_inner",
            .n_heads = "n_head",
            .max_positions = "n_positions",
            .epsilon = "layer_norm_epsilon",
            .activation = "activation_function",
        },
    .tensors =
        {
            .prefix = "transformer.",
            .token_embedding = "wte",
            .position_embedding = "wpe",
            .final_norm = "ln_f",
            .blocks = "h",
            .attention_norm = "ln_1",
            .qkv = {"attn.c_attn"},
            .attention_out = "attn.c_proj",
            .mlp_norm = "ln_2",
            .mlp_up = {"mlp.c_fc"},
            .mlp_down = "mlp.c_proj",
        },
    .skipped = GPT2_SKIPPED,
    .activation = ACTIVATION_GELU_TANH,
    .activation_names = {"gelu_new", "gelu_pytorch_tanh", "gelu_fast"},
    .has_norm_shift = true,
    .is_transposed = true,
};

static const struct family FAMILIES[] = {
    {
        .model_type = "gpt2",
        .layout = &GPT2_LAYOUT,
        .qkv_bias = PRESENT_ALWAYS,
        .attention_out_bias = PRESENT_ALWAYS,
        .mlp_bias = PRESENT_ALWAYS,
        .defaults = {12, 768, 0, 50257, 1024, {12, 0, 0}, 1e-5, 50256, true},
    },
    {
        .model_type = "llama",
        .layout = &LLAMA_LAYOUT,
        .qkv_bias = PRESENT_IF_SET,
        .attention_out_bias = PRESENT_IF_SET,
        .mlp_bias = PRESENT_IF_SET,
        .defaults = {32, 4096, 11008, 32000, 2048, {32, 0, 0}, 1e-6, 2, false},
    },
    {
        .model_type = "mistral",
        .layout = &LLAMA_LAYOUT,
        .window_rule = WINDOW_EVERY_BLOCK,
        .defaults = {32, 4096, 14336, 32000, 131072, {32, 8, 0}, 1e-6, 2, false},
    },
    {
        .model_type = "qwen2",
        .layout = &LLAMA_LAYOUT,
        .qkv_bias = PRESENT_ALWAYS,
        .window_rule = WINDOW_BY_BLOCK,
        .defaults = {32, 4096, 22016, 151936, 32768, {32, 32, 0}, 1e-6, NO_TOKEN, false},
    },
    {
        .model_type = "qwen3",
        .layout = &LLAMA_LAYOUT,
        .qkv_bias = PRESENT_IF_SET,
        .attention_out_bias = PRESENT_IF_SET,
        .has_head_norms = true,
        .window_rule = WINDOW_BY_BLOCK,
        .defaults = {32, 4096, 22016, 151936, 32768, {32, 32, 128}, 1e-6, NO_TOKEN, false},
    },
};

const struct family *family_find(const char *model_type, struct error *error) {
    for (size_t i = 0; i < COUNT_OF(FAMILIES); i++) {
        if (strcmp(model_type, FAMILIES[i].model_type) == 0) {
            return &FAMILIES[i];
        }
    }
    struct buffer known = {0};
    for (size_t i = 0; i < COUNT_OF(FAMILIES); i++) {
        buffer_format(&known, "%s%s", i > 0 ? ", " : "", FAMILIES[i].model_type);
    }
    error_set(error, "model_type \"%s\" is not supported (%s are)", model_type, known.data);
    buffer_free(&known);
    return NULL;
}
