/* Granite: Llama with constant multipliers on the embedding, the attention scores, both residual
 * branches and the logits. */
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

static const double LEAST_FACTOR = 1e-6;
static const double GREATEST_FACTOR = 1e6;

static bool read_factor(const cJSON *json, const char *key, double *out, struct error *error) {
    *out = 1;
    return json_double(json_get(json, key), LEAST_FACTOR, GREATEST_FACTOR, out, error);
}

static bool describe(const cJSON *json, struct model_spec *spec, struct error *error) {
    double embedding;
    double scores;
    double residual;
    double logit_divisor;
    if (!transformer_read(json, &DEFAULTS, spec, error) ||
        !transformer_read_attention_bias(json, spec, error) ||
        !transformer_read_mlp_bias(json, spec, error) ||
        !read_factor(json, "embedding_multiplier", &embedding, error) ||
        !read_factor(json, "attention_multiplier", &scores, error) ||
        !read_factor(json, "residual_multiplier", &residual, error) ||
        !read_factor(json, "logits_scaling", &logit_divisor, error)) {
        return false;
    }
    spec->embedding_multiplier = (float)embedding;
    spec->logit_multiplier = (float)(1 / logit_divisor);
    for (int i = 0; i < spec->n_layers; i++) {
        struct layer_spec *layer = &spec->layers[i];
        layer->attention.score_scale = (float)scores;
        layer->mixer_branch.multiplier = (float)residual;
        layer->feed_forward_branch.multiplier = (float)residual;
    }
    return true;
}

const struct family GRANITE_FAMILY = {"granite", describe};
