/* One layer of random weights with its embeddings and head, and its ops in FP64, a row at a time.
 */
#ifndef GANNET_TESTS_SUPPORT_OP_MODEL_H
#define GANNET_TESTS_SUPPORT_OP_MODEL_H

#include "tests/support/op_rig.h"

enum model_feature {
    /* LayerNorm, GELU, learned positions, a bias everywhere and no RoPE. */
    MODEL_GPT2 = 1,
    MODEL_QKV_BIAS = 2,
    MODEL_ALL_BIASES = 4,
    MODEL_QK_NORM = 8,
    MODEL_TIED_HEAD = 16,
    /* The parts take turns with the types, and lie at odd addresses. */
    MODEL_MIXED_TYPES = 32,
};

enum {
    MAX_MODEL_WEIGHTS = 24
};

struct op_model {
    struct rig *rig;
    struct workload workload;
    unsigned features;
    enum dtype disk_type;

    struct weight tokens;
    struct weight positions;
    struct qkv_weights qkv;
    struct linear attention_out;
    struct mlp_up_weights mlp_up;
    struct linear mlp_down;
    struct norm final_norm;
    struct weight head;
    struct rope rope;

    float *frequencies;
    /* Each weight's values as the device holds them. */
    struct weight *weights[MAX_MODEL_WEIGHTS];
    const float *values[MAX_MODEL_WEIGHTS];
    int n_weights;
};

/* Makes the weights for the first four members, which the caller sets, and loads them. */
bool op_model_load(struct op_model *model);

void exact_embed(const struct op_model *model, int token, int position, double *out);
/* Q, then K, then V. */
void exact_qkv(const struct op_model *model, const float *x, int position, double *out);
void exact_project_add(const struct op_model *model, const struct linear *linear, const float *in,
                       const float *x, double *out);
void exact_mlp_up(const struct op_model *model, const float *x, double *out);
void exact_logits(const struct op_model *model, const float *x, double *out);

#endif
