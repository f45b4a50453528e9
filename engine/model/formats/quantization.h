/* config.json's quantization_config, and the scales that it promises beside each FP8 matrix. The
 * tensors themselves say which matrices are FP8, so lists of targets and of ignored layers are not
 * needed. Nor are the scales of inputs and of the KV cache, which the ops work out for each token.
 * Any thread. */
#ifndef GANNET_ENGINE_MODEL_FORMATS_QUANTIZATION_H
#define GANNET_ENGINE_MODEL_FORMATS_QUANTIZATION_H

#include "engine/model/checkpoint/shards.h"
#include "kernels/ops.h"

/* What one scale may cover. */
enum strategy {
    STRATEGY_BLOCK,
    STRATEGY_CHANNEL,
    STRATEGY_TENSOR,
    N_STRATEGIES,
};

/* A zeroed one is that of a plain checkpoint. */
struct quantization {
    bool is_fp8;
    bool allows[N_STRATEGIES];
};

/* Takes the whole of config.json. All but symmetric E4M3 weights is refused by name. */
bool quantization_read(const cJSON *json, struct quantization *quantization, struct error *error);

/* Tells how a block's matrix is stored and, if in FP8, finds and checks its scales. */
bool quantization_find_scales(const struct quantization *quantization, struct shards *shards,
                              const struct tensor *matrix, enum weight_format *format,
                              struct weight_scales *scales, struct error *error);

/* Claims the scales of inputs and of the KV cache. */
void quantization_skip(const struct quantization *quantization, struct shards *shards);

#endif
