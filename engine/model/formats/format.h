/* The registry of weight formats. A format is one file in this folder, which reads its part of
 * config.json and finds a matrix among a checkpoint's tensors, and one row in format.c. The tensors
 * say which matrices are quantised, so lists of targets and of ignored layers are not read. One
 * thread at a time. */
#ifndef GANNET_ENGINE_MODEL_FORMATS_FORMAT_H
#define GANNET_ENGINE_MODEL_FORMATS_FORMAT_H

#include "engine/model/checkpoint/shards.h"
#include "kernels/ops.h"

/* What one scale covers. */
enum strategy {
    STRATEGY_BLOCK,
    STRATEGY_CHANNEL,
    STRATEGY_TENSOR,
    N_STRATEGIES,
};

/* What config.json says of the weights. */
struct quantization {
    const struct format *format;
    bool allows[N_STRATEGIES];
};

/* One of a layer's matrices, or a stack of them. The caller gives the first five fields. */
struct stored_matrix {
    const char *module; /* its tensors' names, up to the last dot */
    const char *field;  /* the rest of its elements' name */
    int n_stacked;      /* the length of a leading axis, or 0 if there is none */
    int n_rows;
    int n_columns;
    const struct tensor *tensor; /* of its elements */
    enum weight_format format;
    struct weight_scales scales; /* of a stack's first matrix */
    size_t scales_stride;        /* in bytes, to the next one's */
};

struct format {
    const char *quant_method;
    /* Takes quantization_config, and refuses by name what is not implemented. */
    bool (*read)(const cJSON *settings, struct quantization *quantization, struct error *error);
    /* Claims and checks the matrix's tensors, and fills the rest of `matrix`. */
    bool (*find)(const struct quantization *quantization, struct shards *shards,
                 struct stored_matrix *matrix, struct error *error);
    const char *const *skipped; /* globs, up to a NULL, of its tensors that the ops do not need */
};

extern const struct format PLAIN_FORMAT; /* without a quantization_config */
extern const struct format FP8_FORMAT;
extern const struct format COMPRESSED_TENSORS_FORMAT;

/* Takes the whole of config.json. */
bool format_read(const cJSON *json, struct quantization *quantization, struct error *error);
/* Claims the tensor of the matrix's elements. A missing one or another shape is an error. */
const struct tensor *format_require(struct shards *shards, const struct stored_matrix *matrix,
                                    struct error *error);

#endif
