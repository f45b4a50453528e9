/* Fused QKV-bias: what follows the packed product, in one pass. */
#ifndef GANNET_KERNELS_CUDA_ROWWISE_QKV_CUH
#define GANNET_KERNELS_CUDA_ROWWISE_QKV_CUH

#include "kernels/cuda/runtime/launch.cuh"

/* Arrays of elements have the 16-bit `type`. heads.size is a multiple of 8, at most 128. */
struct qkv_problem {
    enum dtype type;
    struct heads heads;
    int n_rows;
    const row *rows;
    const void *packed;      /* [n_rows, n_query + 2 * n_kv, size] */
    const void *bias;        /* [n_query + 2 * n_kv, size], optional */
    const void *query_scale; /* [size], optional: an RMSNorm over each head */
    const void *key_scale;   /* [size], present with query_scale */
    float epsilon;
    const float2 *rotations; /* [n_rows, size / 2], optional */
    void *query;             /* [n_rows, n_query, size] */
    void *cache;             /* a kv_layer's data */
    bool has_fp8_cache;
    const float *frequencies; /* [size / 2], present with rotations for an FP8 cache */
};

/* Each row's cosines and sines, which all layers of a step share. */
void qkv_rotations(queue &q, int n_rows, const row *rows, int head_size, struct rope rope,
                   float2 *rotations);
void qkv_bias(queue &q, const qkv_problem &problem);

#endif
