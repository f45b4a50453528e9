/* Mistral: Llama without biases, and with one sliding window for every layer. */
#include "engine/model/families/family.h"
#include "engine/model/spec/transformer.h"
#include "engine/model/spec/windows.h"

enum {
    DEFAULT_WINDOW = 4096
};

static const struct transformer_defaults DEFAULTS = {
    .n_layers = 32,
    .hidden = 4096,
    .intermediate = 14336,
    .vocabulary = 32000,
    .max_positions = 131072,
    .heads = {.n_query = 32, .n_kv = 8},
    .epsilon = 1e-6,
    .eos_token = 2,
};

static bool describe(const cJSON *json, struct model_spec *spec, struct error *error) {
    return transformer_read(json, &DEFAULTS, spec, error) &&
           windows_read_uniform(json, DEFAULT_WINDOW, spec, error);
}

const struct family MISTRAL_FAMILY = {"mistral", describe};
