/* Ministral 3 and Devstral 2: Mistral with YaRN, and queries that grow with their position. */
#include "engine/model/families/family.h"
#include "engine/model/spec/transformer.h"
#include "engine/model/spec/windows.h"

static const struct transformer_defaults DEFAULTS = {
    .n_layers = 34,
    .hidden = 4096,
    .intermediate = 14336,
    .vocabulary = 131072,
    .max_positions = 262144,
    .heads = {.n_query = 32, .n_kv = 8, .size = 128},
    .epsilon = 1e-5,
    .eos_token = 2,
};

static const double GREATEST_BETA = 100;

static bool read_query_scale(const cJSON *json, struct model_spec *spec, struct error *error) {
    const cJSON *parameters = rope_find_parameters(json);
    const cJSON *beta_setting = json_get(parameters, "llama_4_scaling_beta");
    const cJSON *period_setting = json_get(parameters, "original_max_position_embeddings");
    if (!beta_setting || !period_setting) {
        return error_set(
            error,
            "rope_parameters must have llama_4_scaling_beta and original_max_position_embeddings");
    }
    double beta = 0;
    int period = 1;
    if (!json_double(beta_setting, 0, GREATEST_BETA, &beta, error) ||
        !json_int(period_setting, 1, ROPE_MAX_CONTEXT, &period, error)) {
        return false;
    }
    for (int i = 0; i < spec->n_layers; i++) {
        spec->layers[i].attention.query_scaling = (struct query_scaling){(float)beta, period};
    }
    return true;
}

static bool describe(const cJSON *json, struct model_spec *spec, struct error *error) {
    return transformer_read(json, &DEFAULTS, spec, error) && read_query_scale(json, spec, error) &&
           windows_read_uniform(json, 0, spec, error);
}

const struct family MINISTRAL3_FAMILY = {"ministral3", describe};
