/* A Hugging Face checkpoint, opened as published: its sizes, and its weights mapped and arranged
 * for the ops. Architectures differ only in this data. One thread opens it; then it is read-only.
 */
#ifndef GANNET_ENGINE_MODEL_MODEL_H
#define GANNET_ENGINE_MODEL_MODEL_H

#include "base/error.h"
#include "kernels/ops.h"

enum {
    MODEL_MAX_EOS_TOKENS = 16
};

struct model_block {
    struct qkv_weights qkv;
    int window; /* 0 for full attention */
    struct projection_weights attention_out;
    struct mlp_up_weights mlp_up;
    struct projection_weights mlp_down;
};

struct model_files;

struct model {
    const char *architecture; /* config.json's model_type */
    int n_blocks;
    int hidden;
    int intermediate;
    int vocabulary;
    int max_context;
    struct heads heads;
    enum dtype stored_type; /* of the block matrices or, if they are FP8, of the embedding */
    /* These count a tied head once, and leave FP8's scales out. */
    size_t n_parameters;
    size_t n_fp8_parameters; /* of those, the ones that are FP8 or are to become it */
    size_t weight_bytes;     /* one for each of those, and the others as stored */
    int32_t eos_tokens[MODEL_MAX_EOS_TOKENS];
    int n_eos_tokens;

    float *rope_frequencies; /* host memory, [heads.size / 2]; NULL without RoPE */
    float rope_gain;
    struct embedding_weights embedding; /* any positions have at least max_context rows */
    struct model_block *blocks;
    struct head_weights head;

    struct model_files *files;
};

/* Every tensor's shape, type and extent is checked. A message names the file and the cause. */
struct model *model_open(const char *folder, struct error *error);
/* Marks the blocks' matrices for a device's `load` to convert to FP8. A checkpoint that has FP8
 * matrices stays as it is, since its authors chose which to spare. */
void model_quantize(struct model *model);
/* Every weight that is present, for a device's `load`. The caller frees the array. */
struct weight **model_list_weights(struct model *model, int *n_weights);
/* Closes the checkpoint's files, after a device's `load`; fails if one changed while it was open.
 * With `keeps_weights`, for a device that reads host memory, what still lies in a file is first
 * copied out of it. */
bool model_release_files(struct model *model, bool keeps_weights, struct error *error);
void model_close(struct model *model);

#endif
