/* Qwen2 and Qwen2.5: Llama with biases on Q, K and V. */
#include "engine/model/families/family.h"
#include "engine/model/spec/transformer.h"
#include "engine/model/spec/windows.h"

static const struct transformer_defaults DEFAULTS = {
    .n_layers = 32,
    .hidden = 4096,
    .intermediate = 22016,
    .vocabulary = 151936,
    .max_positions = 32768,
    .heads = {.n_query = 32, .n_kv = 32},
    .epsilon = 1e-6,
    .eos_token = NO_TOKEN,
};

static bool describe(const cJSON *json, struct model_spec *spec, struct error *error) {
    if (!transformer_read(json, &DEFAULTS, spec, error)) {
        return false;
    }
    for (int i = 0; i < spec->n_layers; i++) {
        spec->layers[i].attention.qkv.has_bias = true;
    }
    return windows_read_upper(json, spec, error);
}

const struct family QWEN2_FAMILY = {"qwen2", describe};
