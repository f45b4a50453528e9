/* SmolLM3: Llama in which some layers have no position encoding (NoPE). */
#include <limits.h>

#include "engine/model/families/family.h"
#include "engine/model/spec/transformer.h"
#include "engine/model/spec/windows.h"

enum {
    DEFAULT_NOPE_INTERVAL = 4
};

static const struct transformer_defaults DEFAULTS = {
    .n_layers = 36,
    .hidden = 2048,
    .intermediate = 11008,
    .vocabulary = 128256,
    .max_positions = 32768,
    .heads = {.n_query = 16, .n_kv = 4},
    .epsilon = 1e-6,
    .eos_token = 128001,
    .is_tied = true,
    .rope.theta = 2e6,
};

/* Despite its name, no_rope_layers has a 1 for each layer that has RoPE. */
static bool read_nope_layers(const cJSON *json, struct model_spec *spec, struct error *error) {
    const cJSON *list = json_get(json, "no_rope_layers");
    int interval = DEFAULT_NOPE_INTERVAL;
    if (!list &&
        !json_int(json_get(json, "no_rope_layer_interval"), 1, INT_MAX, &interval, error)) {
        return false;
    }
    for (int i = 0; i < spec->n_layers; i++) {
        int has_rope = (i + 1) % interval != 0;
        const cJSON *entry = cJSON_IsArray(list) ? cJSON_GetArrayItem(list, i) : NULL;
        if (list && (!entry || !json_int(entry, 0, 1, &has_rope, error))) {
            return error_set(error, "no_rope_layers must have a 0 or 1 for each of %d layers",
                             spec->n_layers);
        }
        if (!has_rope) {
            spec->layers[i].attention.rope = NO_ROPE;
        }
    }
    return true;
}

/* If there is a window, it is for the layers without RoPE. */
static bool read_windows(const cJSON *json, struct model_spec *spec, struct error *error) {
    bool slides = false;
    int window = 0;
    if (!json_bool(json_get(json, "use_sliding_window"), &slides, error) ||
        (slides && !windows_read_size(json, 0, &window, error))) {
        return false;
    }
    for (int i = 0; i < spec->n_layers; i++) {
        struct attention_spec *attention = &spec->layers[i].attention;
        attention->window = attention->rope == NO_ROPE ? window : 0;
    }
    return windows_read_layer_types(json, window, spec, error);
}

static bool describe(const cJSON *json, struct model_spec *spec, struct error *error) {
    return transformer_read(json, &DEFAULTS, spec, error) &&
           transformer_read_attention_bias(json, spec, error) &&
           transformer_read_mlp_bias(json, spec, error) && read_nope_layers(json, spec, error) &&
           read_windows(json, spec, error);
}

const struct family SMOLLM3_FAMILY = {"smollm3", describe};
