/* Llama 1 to 3, and the many models that share its architecture, such as SmolLM2. */
#include "engine/model/families/family.h"
#include "engine/model/spec/transformer.h"

static const struct transformer_defaults DEFAULTS = {
    .n_layers = 32,
    .hidden = 4096,
    .intermediate = 11008,
    .vocabulary = 32000,
    .max_positions = 2048,
    .heads = {.n_query = 32},
    .epsilon = 1e-6,
    .eos_token = 2,
};

static bool describe(const cJSON *json, struct model_spec *spec, struct error *error) {
    return transformer_read(json, &DEFAULTS, spec, error) &&
           transformer_read_attention_bias(json, spec, error) &&
           transformer_read_mlp_bias(json, spec, error);
}

const struct family LLAMA_FAMILY = {"llama", describe};
