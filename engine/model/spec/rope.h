/* RoPE's settings in config.json, and the frequencies that follow from them. They are rounded to
 * FP32 wherever transformers rounds, since a position of 100,000 magnifies the last bit. Any
 * thread. */
#ifndef GANNET_ENGINE_MODEL_SPEC_ROPE_H
#define GANNET_ENGINE_MODEL_SPEC_ROPE_H

#include "base/json.h"

enum {
    ROPE_MAX_HEAD_SIZE = 512,
    ROPE_MAX_CONTEXT = 1 << 24, /* positions are exact in FP32 up to here */
};

struct rope_table {
    float frequencies[ROPE_MAX_HEAD_SIZE / 2];
    float gain;
    int max_context; /* max_position_embeddings, or what YaRN stretches it to */
};

/* `config` is the whole of config.json. */
bool rope_read(const cJSON *config, int head_size, int max_positions, struct rope_table *table,
               struct error *error);

#endif
