/* The mixed-input GEMM: 16-bit rows by a packed matrix (packed.cuh), or by one for each tile of
 * rows, which is a grouped GEMM. */
#ifndef GANNET_KERNELS_CUDA_GEMM_MIXED_INPUT_CUH
#define GANNET_KERNELS_CUDA_GEMM_MIXED_INPUT_CUH

#include <cuda.h>

#include "kernels/cuda/gemm/pacing.cuh"
#include "kernels/cuda/gemm/packed.cuh"
#include "kernels/cuda/gemm/problem.cuh"

struct mixed_operands {
    enum dtype type;
    packed_shape shape;
    int n_rows;
    int n_outputs;
    int n_inputs;
    bool bias_alternates; /* between gate and up */
    const void *matrix;   /* not for a grouped GEMM */
    const void *in;
    gemm_groups groups;
    bool settles_input; /* as in gemm_problem */
};

/* The heights of a tile of rows. Only Hopper has the last. */
constexpr int MIXED_TILE_ROWS[] = {8, 32, 64, 128};
/* A grouped GEMM may read this many rows of its input past the last. */
constexpr int MIXED_SLACK_ROWS = 128;

/* For a grouped GEMM in which a matrix has this many rows on average. */
int mixed_group_tile_rows(const gpu_info &gpu, float mean_rows);
/* Takes no sources, and the QKV epilogue only for up to 8 rows. */
void gemm_mixed_input(queue &q, const mixed_operands &input, const gemm_epilogue &epilogue);
/* Writes the input as the GEMM takes it: each row from its source, and under act-order with its
 * columns in the order of its matrix. No later kernel starts until the one before has ended. */
void mixed_gather_inputs(queue &q, const mixed_operands &input, void *out);

/* ---- Between the launcher and the kernel ---- */

struct mixed_plan {
    CUtensorMap input_map;
    mixed_operands input;
    int tile_rows;
    int n_warpgroups; /* one for each of a block's slabs */
    int n_across;     /* blocks that share a tile's outputs */
    /* K is summed in two halves from this block of the matrix on, unless it is 0. One thread block
     * takes both in turn or, if it splits K, each of a cluster of two takes one. */
    int second_half;
    bool splits_k;
    int n_stages;
    int stage_blocks; /* of the packed matrix */
    int stage_bytes;
    pacing pace; /* of the first way round the stages */
};

constexpr int MIXED_MAX_STAGES = 16;
constexpr int MIXED_STAGING_PITCH = UNIT_ROWS + 4; /* in floats */

/* As many as have room for their registers. */
__host__ __device__ constexpr int mixed_max_warpgroups(int tile_rows, bool is_hopper) {
    return !is_hopper ? 2 : tile_rows <= 32 ? 4 : 3;
}

__host__ __device__ constexpr int mixed_producer_warps(bool is_hopper) {
    return is_hopper ? 2 : 4;
}

__host__ __device__ constexpr int mixed_staged_rows(int tile_rows) {
    return tile_rows < 16 ? tile_rows : tile_rows < 128 ? 16 : 32;
}

/* Where a block that splits K gets the other half's sums. It has one warpgroup. */
__host__ __device__ constexpr int mixed_exchange_bytes(int tile_rows) {
    return tile_rows * SLAB_ROWS * sizeof(float);
}

template <class T>
void mixed_launch(queue &q, const mixed_plan &plan, const gemm_epilogue &epilogue,
                  launch_shape shape);

#endif
