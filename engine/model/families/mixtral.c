/* Mixtral: Mistral with experts in every layer. */
#include "engine/model/families/family.h"
#include "engine/model/spec/transformer.h"
#include "engine/model/spec/windows.h"

static const struct transformer_defaults DEFAULTS = {
    .n_layers = 32,
    .hidden = 4096,
    .intermediate = 14336,
    .vocabulary = 32000,
    .max_positions = 131072,
    .heads = {.n_query = 32, .n_kv = 8},
    .epsilon = 1e-5,
    .eos_token = 2,
    .rope.theta = 1e6,
};

static const struct experts_spec EXPERTS = {
    .n_experts = 8,
    .n_chosen = 2,
    .renormalizes = true,
    .modules = {"block_sparse_moe", "mlp"},
    .router = "gate",
    .list = "experts",
    .gate = "w1",
    .up = "w3",
    .down = "w2",
    .stacked_up = "gate_up_proj",
    .stacked_down = "down_proj",
};

static bool describe(const cJSON *json, struct model_spec *spec, struct error *error) {
    struct experts_spec experts = EXPERTS;
    if (!transformer_read(json, &DEFAULTS, spec, error) ||
        !transformer_read_experts(json, NULL, &experts, error)) {
        return false;
    }
    for (int i = 0; i < spec->n_layers; i++) {
        experts.intermediate = spec->layers[i].mlp.intermediate;
        spec->layers[i].feed_forward = FEED_FORWARD_EXPERTS;
        spec->layers[i].experts = experts;
    }
    return windows_read_uniform(json, 0, spec, error);
}

const struct family MIXTRAL_FAMILY = {"mixtral", describe};
