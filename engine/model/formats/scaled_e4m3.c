#include "engine/model/formats/scaled_e4m3.h"

#include <math.h>
#include <string.h>
#include <sys/param.h>

/* Zero points are zeros, since only symmetric weights are accepted. */
const char *const SCALED_E4M3_SKIPPED[] = {
    "*.input_scale", "*.activation_scale", "*.output_scale", "*.[qkv]_scale",
    "*.kv_scale",    "*.prob_scale",       "*_zero_point",   NULL};

bool scaled_e4m3_check_block(const cJSON *json, const char *key, struct error *error) {
    const cJSON *sizes = json_get(json, key);
    const char *text = cJSON_GetStringValue(sizes);
    bool is_supported = text ? strcmp(text, "128x128") == 0
                             : cJSON_IsArray(sizes) && cJSON_GetArraySize(sizes) == 2 &&
                                   cJSON_GetNumberValue(sizes->child) == FP8_BLOCK &&
                                   cJSON_GetNumberValue(sizes->child->next) == FP8_BLOCK;
    return is_supported ||
           error_set(error, "a %s other than [%d, %d] is not supported", key, FP8_BLOCK, FP8_BLOCK);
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

bool scaled_e4m3_find(const struct quantization *quantization, struct shards *shards,
                      struct stored_matrix *matrix, struct error *error) {
    const struct tensor *elements =
        shards_require(shards, matrix->module, "weight", matrix->n_rows, matrix->n_columns, error);
    if (!elements) {
        return false;
    }
    matrix->tensor = elements;
    /* Both multiply the stored elements, whatever the second's name suggests. */
    const struct tensor *direct = shards_claim(shards, matrix->module, "weight_scale");
    const struct tensor *inverse = shards_claim(shards, matrix->module, "weight_scale_inv");
    const struct tensor *scales = direct ? direct : inverse;
    if (!elements->has_supported_type || elements->type != DTYPE_F8) {
        matrix->format = WEIGHT_PLAIN;
        return safetensors_check_plain(elements, error) &&
               (!scales ||
                error_set(error, "%s: tensor %s is %s, not F8_E4M3, yet there is a %s",
                          elements->path, elements->name, elements->type_name, scales->name));
    }
    if (!scales || (direct && inverse)) {
        return error_set(error,
                         "%s: tensor %s needs one of weight_scale and weight_scale_inv, and has %s",
                         elements->path, elements->name, scales ? "both" : "neither");
    }
    return safetensors_check_plain(scales, error) &&
           match_strategy(quantization, elements, scales, &matrix->format, &matrix->scales,
                          error) &&
           check_values(scales, error);
}
