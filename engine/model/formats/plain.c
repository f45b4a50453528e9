/* Matrices in BF16, FP16 or FP32, each one tensor. */
#include "engine/model/formats/format.h"

static bool find(const struct quantization *quantization, struct shards *shards,
                 struct stored_matrix *matrix, struct error *error) {
    (void)quantization;
    const struct tensor *tensor = format_require(shards, matrix, error);
    if (tensor && tensor->has_supported_type && tensor->type == DTYPE_F8) {
        return error_set(error,
                         "%s: tensor %s is F8_E4M3, but config.json has no quantization_config",
                         tensor->path, tensor->name);
    }
    matrix->tensor = tensor;
    matrix->format = WEIGHT_PLAIN;
    return tensor && safetensors_check_plain(tensor, error);
}

const struct format PLAIN_FORMAT = {.find = find, .skipped = (const char *const[]){NULL}};
