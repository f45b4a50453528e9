/* Qwen3: Llama with QK norm over each head. */
#include "engine/model/families/family.h"
#include "engine/model/spec/transformer.h"
#include "engine/model/spec/windows.h"

static const struct transformer_defaults DEFAULTS = {
    .n_layers = 32,
    .hidden = 4096,
    .intermediate = 22016,
    .vocabulary = 151936,
    .max_positions = 32768,
    .heads = {.n_query = 32, .n_kv = 32, .size = 128},
    .epsilon = 1e-6,
    .eos_token = NO_TOKEN,
};

static bool describe(const cJSON *json, struct model_spec *spec, struct error *error) {
    if (!transformer_read(json, &DEFAULTS, spec, error) ||
        !transformer_read_attention_bias(json, spec, error)) {
        return false;
    }
    for (int i = 0; i < spec->n_layers; i++) {
        spec->layers[i].attention.query_norm = "self_attn.q_norm";
        spec->layers[i].attention.key_norm = "self_attn.k_norm";
    }
    return windows_read_upper(json, spec, error);
}

const struct family QWEN3_FAMILY = {"qwen3", describe};
