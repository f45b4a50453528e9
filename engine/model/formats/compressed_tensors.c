/* quant_method "compressed-tensors", as llm-compressor writes it: symmetric E4M3 matrices with
 * scales by tensor, channel or block. */
#include <limits.h>

#include "engine/model/formats/scaled_e4m3.h"
#include "engine/model/spec/settings.h"

enum {
    FP8_BITS = 8
};

/* Each list ends in NULL. */
static const char *const STRATEGIES[N_STRATEGIES + 1] = {
    [STRATEGY_BLOCK] = "block", [STRATEGY_CHANNEL] = "channel", [STRATEGY_TENSOR] = "tensor"};
/* The last says only that the groups differ, and each group is checked. */
static const char *const FORMATS[] = {"float-quantized", "naive-quantized", "mixed-precision",
                                      NULL};

static bool check_elements(const cJSON *arguments, struct error *error) {
    int n_bits = FP8_BITS;
    return settings_check_word(arguments, "type", "int", "float", error) &&
           json_int(json_get(arguments, "num_bits"), 1, INT_MAX, &n_bits, error) &&
           (n_bits == FP8_BITS ||
            error_set(error, "num_bits %d is not supported (only %d)", n_bits, FP8_BITS));
}

static bool read_weights(const cJSON *weights, struct quantization *quantization,
                         struct error *error) {
    int group_size = 0;
    if (!check_elements(weights, error) ||
        !settings_check_switch(weights, "symmetric", true, error) ||
        !settings_check_switch(weights, "dynamic", false, error) ||
        !json_int(json_get(weights, "group_size"), -1, INT_MAX, &group_size, error)) {
        return false;
    }
    const char *implied = group_size < 0 ? "channel" : "tensor";
    int strategy = settings_read_word(weights, "strategy", group_size > 0 ? "group" : implied,
                                      STRATEGIES, error);
    if (strategy < 0) {
        return false;
    }
    quantization->allows[strategy] = true;
    return strategy != STRATEGY_BLOCK || scaled_e4m3_check_block(weights, "block_structure", error);
}

/* A group without weights is one for attention or the KV cache. */
static bool read_group(const cJSON *group, struct quantization *quantization, struct error *error) {
    if (!cJSON_IsObject(group)) {
        return error_set(error, "a group must be an object; the name of a preset is not supported");
    }
    const cJSON *weights = json_get(group, "weights");
    const cJSON *inputs = json_get(group, "input_activations");
    if (weights && !read_weights(weights, quantization, error)) {
        return error_prefix(error, "weights");
    }
    if (inputs && !check_elements(inputs, error)) {
        return error_prefix(error, "input_activations");
    }
    return !weights || settings_read_word(group, "format", FORMATS[0], FORMATS, error) >= 0;
}

static bool read_settings(const cJSON *json, struct quantization *quantization,
                          struct error *error) {
    if (!settings_check_word(json_get(json, "sparsity_config"), "format", "dense", "dense",
                             error)) {
        return error_prefix(error, "sparsity_config");
    }
    if (cJSON_GetArraySize(json_get(json, "transform_config")) > 0) {
        return error_set(error, "transform_config is not supported");
    }
    const cJSON *groups = json_get(json, "config_groups");
    if (!cJSON_IsObject(groups)) {
        return error_set(error, "config_groups must be an object");
    }
    for (const cJSON *group = groups->child; group; group = group->next) {
        if (!read_group(group, quantization, error)) {
            return error_prefix(error, "%s", group->string);
        }
    }
    return settings_read_word(json, "format", "fakequant", FORMATS, error) >= 0;
}

const struct format COMPRESSED_TENSORS_FORMAT = {"compressed-tensors", read_settings,
                                                 scaled_e4m3_find, SCALED_E4M3_SKIPPED};
