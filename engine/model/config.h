/* A folder's config.json and generation_config.json, as transformers 4 and 5 write them. A setting
 * that changes the arithmetic is either honoured or refused by name. Any thread. */
#ifndef GANNET_ENGINE_MODEL_CONFIG_H
#define GANNET_ENGINE_MODEL_CONFIG_H

#include "engine/model/families/family.h"
#include "engine/model/formats/quantization.h"
#include "engine/model/model.h"
#include "engine/model/spec/rope.h"

enum {
    MODEL_MAX_BLOCKS = 512
};

struct model_config {
    const struct family *family;
    struct quantization quantization;
    int n_blocks;
    int hidden;
    int intermediate;
    int vocabulary;
    int max_context;
    struct heads heads;
    float epsilon;
    bool is_tied;
    bool has_qkv_bias;
    bool has_attention_out_bias;
    bool has_mlp_bias;
    bool has_rope;
    struct rope_table rope;
    int windows[MODEL_MAX_BLOCKS];
    int32_t eos_tokens[MODEL_MAX_EOS_TOKENS]; /* distinct, and in the vocabulary */
    int n_eos_tokens;
};

bool model_config_read(const char *folder, struct model_config *config, struct error *error);

#endif
