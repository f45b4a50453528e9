#include "engine/model/formats/format.h"

#include <string.h>

#include "base/memory.h"

static const struct format *const FORMATS[] = {&FP8_FORMAT, &COMPRESSED_TENSORS_FORMAT};

static const cJSON *find_settings(const cJSON *json) {
    const cJSON *settings = json_get(json, "quantization_config");
    if (!settings) {
        settings = json_get(json_get(json, "text_config"), "quantization_config");
    }
    const cJSON *older = json_get(json, "compression_config");
    return !settings && json_get(older, "config_groups") ? older : settings;
}

bool format_read(const cJSON *json, struct quantization *quantization, struct error *error) {
    *quantization = (struct quantization){.format = &PLAIN_FORMAT};
    const cJSON *settings = find_settings(json);
    if (!settings) {
        return true;
    }
    const char *method = cJSON_GetStringValue(json_get(settings, "quant_method"));
    for (size_t i = 0; method && i < COUNT_OF(FORMATS); i++) {
        if (strcmp(method, FORMATS[i]->quant_method) == 0) {
            quantization->format = FORMATS[i];
            return FORMATS[i]->read(settings, quantization, error) ||
                   error_prefix(error, "%s (%s)", settings->string, method);
        }
    }
    struct buffer known = {0};
    for (size_t i = 0; i < COUNT_OF(FORMATS); i++) {
        buffer_format(&known, "%s%s", i > 0 ? ", " : "", FORMATS[i]->quant_method);
    }
    error_set(error,
              "%s (%s) is not supported; use a BF16, FP16 or FP32 checkpoint, or one of these "
              "quant_methods: %s",
              settings->string, method ? method : "no quant_method", known.data);
    buffer_free(&known);
    return false;
}

const struct tensor *format_require(struct shards *shards, const struct stored_matrix *matrix,
                                    struct error *error) {
    const struct tensor *stack =
        matrix->n_stacked > 0 ? shards_claim(shards, matrix->module, matrix->field) : NULL;
    if (!stack) {
        return shards_require(shards, matrix->module, matrix->field, matrix->n_rows,
                              matrix->n_columns, error);
    }
    const uint64_t expected[] = {matrix->n_stacked, matrix->n_rows, matrix->n_columns};
    if (stack->n_axes == COUNT_OF(expected) &&
        memcmp(stack->shape, expected, sizeof(expected)) == 0) {
        return stack;
    }
    struct buffer shape = {0};
    safetensors_write_shape(stack, &shape);
    error_set(error, "%s: tensor %s has the shape %s, but config.json implies [%d, %d, %d]",
              stack->path, stack->name, shape.data, matrix->n_stacked, matrix->n_rows,
              matrix->n_columns);
    buffer_free(&shape);
    return NULL;
}
