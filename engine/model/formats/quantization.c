#include "engine/model/formats/quantization.h"

#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/param.h>

#include "base/memory.h"

enum {
    FP8_BITS = 8
};

/* Each list ends in NULL. */
static const char *const STRATEGIES[N_STRATEGIES + 1] = {
    [STRATEGY_BLOCK] = "block", [STRATEGY_CHANNEL] = "channel", [STRATEGY_TENSOR] = "tensor"};
/* The last says only that the groups differ, and each group is checked. */
static const char *const FORMATS[] = {"float-quantized", "naive-quantized", "mixed-precision",
                                      NULL};

/* ---- config.json ---- */

/* Returns the word's place in `words`, or -1. A missing key counts as `fallback`. */
static int read_word(const cJSON *json, const char *key, const char *fallback,
                     const char *const *words, struct error *error) {
    const char *word = fallback;
    if (!json_string(json_get(json, key), &word, error)) {
        return -1;
    }
    for (int i = 0; words[i]; i++) {
        if (strcasecmp(word, words[i]) == 0) {
            return i;
        }
    }
    struct buffer known = {0};
    for (int i = 0; words[i]; i++) {
        buffer_format(&known, "%s%s", i > 0 ? ", " : "", words[i]);
    }
    error_set(error, "%s \"%s\" is not supported (only %s)", key, word, known.data);
    buffer_free(&known);
    return -1;
}

static bool check_word(const cJSON *json, const char *key, const char *fallback,
                       const char *supported, struct error *error) {
    return read_word(json, key, fallback, (const char *const[]){supported, NULL}, error) == 0;
}

static bool check_switch(const cJSON *json, const char *key, bool supported, struct error *error) {
    bool value = supported;
    return json_bool(json_get(json, key), &value, error) &&
           (value == supported ||
            error_set(error, "%s: %s is not supported", key, value ? "true" : "false"));
}

static bool check_block(const cJSON *json, const char *key, struct error *error) {
    const cJSON *sizes = json_get(json, key);
    const char *text = cJSON_GetStringValue(sizes);
    bool is_supported = text ? strcmp(text, "128x128") == 0
                             : cJSON_IsArray(sizes) && cJSON_GetArraySize(sizes) == 2 &&
                                   cJSON_GetNumberValue(sizes->child) == FP8_BLOCK &&
                                   cJSON_GetNumberValue(sizes->child->next) == FP8_BLOCK;
    return is_supported ||
           error_set(error, "a %s other than [%d, %d] is not supported", key, FP8_BLOCK, FP8_BLOCK);
}

static bool check_elements(const cJSON *arguments, struct error *error) {
    int n_bits = FP8_BITS;
    return check_word(arguments, "type", "int", "float", error) &&
           json_int(json_get(arguments, "num_bits"), 1, INT_MAX, &n_bits, error) &&
           (n_bits == FP8_BITS ||
            error_set(error, "num_bits %d is not supported (only %d)", n_bits, FP8_BITS));
}

static bool read_weights(const cJSON *weights, struct quantization *quantization,
                         struct error *error) {
    int group_size = 0;
    if (!check_elements(weights, error) || !check_switch(weights, "symmetric", true, error) ||
        !check_switch(weights, "dynamic", false, error) ||
        !json_int(json_get(weights, "group_size"), -1, INT_MAX, &group_size, error)) {
        return false;
    }
    const char *implied = group_size < 0 ? "channel" : "tensor";
    int strategy =
        read_word(weights, "strategy", group_size > 0 ? "group" : implied, STRATEGIES, error);
    if (strategy < 0) {
        return false;
    }
    quantization->allows[strategy] = true;
    return strategy != STRATEGY_BLOCK || check_block(weights, "block_structure", error);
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
    return !weights || read_word(group, "format", FORMATS[0], FORMATS, error) >= 0;
}

static bool read_compressed_tensors(const cJSON *json, struct quantization *quantization,
                                    struct error *error) {
    if (!check_word(json_get(json, "sparsity_config"), "format", "dense", "dense", error)) {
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
    return read_word(json, "format", "fakequant", FORMATS, error) >= 0;
}

static bool read_fp8(const cJSON *json, struct quantization *quantization, struct error *error) {
    static const char *const schemes[] = {"dynamic", "static", NULL};
    bool has_blocks = json_get(json, "weight_block_size") != NULL;
    quantization->allows[has_blocks ? STRATEGY_BLOCK : STRATEGY_TENSOR] = true;
    return check_word(json, "fmt", "e4m3", "e4m3", error) &&
           read_word(json, "activation_scheme", schemes[0], schemes, error) >= 0 &&
           (!has_blocks || check_block(json, "weight_block_size", error));
}

bool quantization_read(const cJSON *json, struct quantization *quantization, struct error *error) {
    const cJSON *settings = json_get(json, "quantization_config");
    const cJSON *older = json_get(json, "compression_config"); /* of early compressed-tensors */
    if (!settings && json_get(older, "config_groups")) {
        settings = older;
    }
    *quantization = (struct quantization){.is_fp8 = settings != NULL};
    if (!settings) {
        return true;
    }
    const char *method = cJSON_GetStringValue(json_get(settings, "quant_method"));
    bool is_fp8 = method && strcmp(method, "fp8") == 0;
    if (!is_fp8 && !(method && strcmp(method, "compressed-tensors") == 0)) {
        return error_set(error,
                         "%s (%s) is not supported; use a BF16, FP16 or FP32 checkpoint, or "
                         "an FP8 one whose quant_method is fp8 or compressed-tensors",
                         settings->string, method ? method : "no quant_method");
    }
    return (is_fp8 ? read_fp8 : read_compressed_tensors)(settings, quantization, error) ||
           error_prefix(error, "%s (%s)", settings->string, method);
}

/* ---- Scales ---- */

static const struct tensor *find_beside(struct shards *shards, const struct tensor *matrix,
                                        const char *suffix) {
    char *name = memory_format("%s%s", matrix->name, suffix);
    const struct tensor *tensor = shards_claim(shards, name);
    free(name);
    return tensor;
}

/* Trailing axes of one may be left out. */
static bool has_grid(const struct tensor *tensor, uint64_t n_rows, uint64_t n_columns) {
    return tensor->n_axes <= 2 && (tensor->n_axes > 0 ? tensor->shape[0] : 1) == n_rows &&
           (tensor->n_axes > 1 ? tensor->shape[1] : 1) == n_columns;
}

static bool match_strategy(const struct quantization *quantization, const struct tensor *matrix,
                           const struct tensor *tensor, enum weight_format *format,
                           struct weight_scales *scales, struct error *error) {
    const int rows_each[N_STRATEGIES] = {[STRATEGY_BLOCK] = FP8_BLOCK,
                                         [STRATEGY_CHANNEL] = 1,
                                         [STRATEGY_TENSOR] = (int)matrix->shape[0]};
    for (int strategy = 0; strategy < N_STRATEGIES; strategy++) {
        bool has_blocks = strategy == STRATEGY_BLOCK;
        if (quantization->allows[strategy] &&
            has_grid(tensor, howmany(matrix->shape[0], rows_each[strategy]),
                     has_blocks ? howmany(matrix->shape[1], FP8_BLOCK) : 1)) {
            *format = has_blocks ? WEIGHT_FP8_BLOCKS : WEIGHT_FP8_ROWS;
            *scales = (struct weight_scales){tensor->data, tensor->type, rows_each[strategy]};
            return true;
        }
    }
    struct buffer shapes = {0};
    safetensors_write_shape(tensor, &shapes);
    buffer_append_text(&shapes, ", which fits no strategy in config.json for a matrix of ");
    safetensors_write_shape(matrix, &shapes);
    error_set(error, "%s: tensor %s has the shape %s", tensor->path, tensor->name, shapes.data);
    buffer_free(&shapes);
    return false;
}

static bool check_values(const struct tensor *tensor, struct error *error) {
    for (size_t offset = 0; offset < tensor->n_bytes; offset += dtype_bytes(tensor->type)) {
        float scale;
        dtype_convert(&scale, DTYPE_F32, tensor->data + offset, tensor->type, 1);
        if (!isfinite(scale) || scale < 0) {
            return error_set(error,
                             "%s: tensor %s holds %g; a scale must be finite and not negative",
                             tensor->path, tensor->name, scale);
        }
    }
    return true;
}

bool quantization_find_scales(const struct quantization *quantization, struct shards *shards,
                              const struct tensor *matrix, enum weight_format *format,
                              struct weight_scales *scales, struct error *error) {
    /* Both multiply the stored elements, whatever the second's name suggests. */
    const struct tensor *direct = find_beside(shards, matrix, "_scale");
    const struct tensor *inverse = find_beside(shards, matrix, "_scale_inv");
    const struct tensor *tensor = direct ? direct : inverse;
    if (matrix->type != DTYPE_F8) {
        *format = WEIGHT_PLAIN;
        return !tensor || error_set(error, "%s: tensor %s is %s, not F8_E4M3, yet there is a %s",
                                    matrix->path, matrix->name, matrix->type_name, tensor->name);
    }
    if (!quantization->is_fp8) {
        return error_set(error,
                         "%s: tensor %s is F8_E4M3, but config.json has no quantization_config",
                         matrix->path, matrix->name);
    }
    if (!tensor || (direct && inverse)) {
        return error_set(error,
                         "%s: tensor %s needs one of weight_scale and weight_scale_inv, and has %s",
                         matrix->path, matrix->name, tensor ? "both" : "neither");
    }
    return safetensors_check_plain(tensor, error) &&
           match_strategy(quantization, matrix, tensor, format, scales, error) &&
           check_values(tensor, error);
}

void quantization_skip(const struct quantization *quantization, struct shards *shards) {
    /* Zero points are zeros, since only symmetric weights are accepted. */
    static const char *const globs[] = {
        "*.input_scale", "*.activation_scale", "*.output_scale", "*.[qkv]_scale",
        "*.kv_scale",    "*.prob_scale",       "*_zero_point",   NULL};
    if (quantization->is_fp8) {
        shards_skip(shards, globs);
    }
}
