/* The supported architectures, as data: how each spells its settings and tensors, and what it
 * assumes where config.json is silent. Any thread. */
#ifndef GANNET_ENGINE_MODEL_FAMILIES_FAMILY_H
#define GANNET_ENGINE_MODEL_FAMILIES_FAMILY_H

#include "base/error.h"
#include "kernels/ops.h"

/* Keys of config.json. */
struct setting_names {
    const char *n_blocks;
    const char *hidden;
    const char *intermediate;
    const char *n_heads;
    const char *max_positions;
    const char *epsilon;
    const char *activation;
};

/* Tensor names, less ".weight" or ".bias". A list holds one fused matrix, or each of its parts. */
struct tensor_names {
    const char *prefix; /* of all but the head; a checkpoint of the bare network leaves it out */
    const char *token_embedding;
    const char *position_embedding; /* NULL for a model with RoPE */
    const char *final_norm;
    const char *blocks; /* followed by the block's number, and then by the names below */
    const char *attention_norm;
    const char *qkv[MAX_WEIGHT_PARTS];
    const char *attention_out;
    const char *mlp_norm;
    const char *mlp_up[MAX_WEIGHT_PARTS];
    const char *mlp_down;
};

/* What several families share. */
struct layout {
    struct setting_names settings;
    struct tensor_names tensors;
    const char *const *skipped; /* globs of tensors that do not bear on the logits */
    enum activation activation;
    const char *activation_names[4]; /* its spellings, ended by NULL */
    bool has_norm_shift;
    bool is_transposed; /* block matrices are stored as [inputs, outputs] */
};

enum presence {
    PRESENT_NEVER,
    PRESENT_ALWAYS,
    PRESENT_IF_SET, /* by attention_bias or mlp_bias */
};

enum window_rule {
    WINDOW_NEVER,
    WINDOW_EVERY_BLOCK, /* sliding_window */
    WINDOW_BY_BLOCK,    /* use_sliding_window, with layer_types or max_window_layers */
};

/* A size of zero is worked out from the others. */
struct family_defaults {
    int n_blocks;
    int hidden;
    int intermediate;
    int vocabulary;
    int max_positions;
    struct heads heads;
    double epsilon;
    int eos_token; /* or NO_TOKEN */
    bool is_tied;
};

struct family {
    const char *model_type;
    const struct layout *layout;
    enum presence qkv_bias;
    enum presence attention_out_bias;
    enum presence mlp_bias;
    bool has_head_norms;
    enum window_rule window_rule;
    struct family_defaults defaults;
};

const struct family *family_find(const char *model_type, struct error *error);

#endif
