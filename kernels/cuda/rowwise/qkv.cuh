/* What follows the packed QKV GEMM, in one pass, where the GEMM's own epilogue cannot do it. */
#ifndef GANNET_KERNELS_CUDA_ROWWISE_QKV_CUH
#define GANNET_KERNELS_CUDA_ROWWISE_QKV_CUH

#include "kernels/cuda/attention/attention.cuh"

/* RoPE's pairs come in runs of this many. */
constexpr int ROPE_PAIR_UNIT = 4;

/* Arrays of elements have the 16-bit `type`. heads.size is a multiple of 8, at most 128. */
struct qkv_problem {
    enum dtype type;
    struct heads heads;
    int n_rows;
    const void *packed;      /* [n_rows, n_query + 2 * n_kv, size] */
    bool is_interleaved;     /* its heads' halves take turns, as weight_layout.cuh has them */
    const void *bias;        /* [n_query + 2 * n_kv, size], optional */
    const void *query_scale; /* [size], optional: an RMSNorm over each head */
    const void *key_scale;   /* [size], present with query_scale */
    float epsilon;
    /* Optional scratch, [n_rows]. With it each norm spans all its heads, as its scale does. */
    float2 *row_norms;
    /* No pairs for none. The table is [n_rows, n_pairs] cosines and sines, and only an FP8 cache
     * needs the frequencies. */
    struct rope rope;
    struct query_scaling query_scaling;
    void *query; /* [n_rows, n_query, size] */
    kv_pages cache;
};

void qkv_plan_rope(queue &q, int n_rows, const row *rows, const struct rope &rope);
void qkv_run(queue &q, const qkv_problem &problem, const row *rows);

#endif
