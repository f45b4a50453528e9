/* Phi-3 and Phi-4: Llama with fused matrices, partial RoPE and LongRoPE. */
#include "engine/model/families/family.h"
#include "engine/model/spec/transformer.h"
#include "engine/model/spec/windows.h"

static const struct transformer_defaults DEFAULTS = {
    .n_layers = 32,
    .hidden = 3072,
    .intermediate = 8192,
    .vocabulary = 32064,
    .max_positions = 4096,
    .heads = {.n_query = 32},
    .epsilon = 1e-5,
    .eos_token = 32000,
    .rope = {.original_context = 4096, .may_be_partial = true, .yarn_is_longrope = true},
};

static bool describe(const cJSON *json, struct model_spec *spec, struct error *error) {
    if (!transformer_read(json, &DEFAULTS, spec, error)) {
        return false;
    }
    for (int i = 0; i < spec->n_layers; i++) {
        spec->layers[i].attention.qkv = (struct linear_spec){.names = {"self_attn.qkv_proj"}};
        spec->layers[i].mlp.up = (struct linear_spec){.names = {"mlp.gate_up_proj"}};
    }
    return windows_read_uniform(json, 0, spec, error);
}

const struct family PHI3_FAMILY = {"phi3", describe};
