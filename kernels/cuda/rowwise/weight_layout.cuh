/* A loaded matrix. It is row-major, but where an epilogue combines rows `pair_distance` apart (gate
 * and up, or the halves that RoPE rotates), runs of 8 rows from the two sides take turns. A unit,
 * the 16 rows of an MMA tile, then holds whole pairs, and one thread gets both sides of each. */
#ifndef GANNET_KERNELS_CUDA_ROWWISE_WEIGHT_LAYOUT_CUH
#define GANNET_KERNELS_CUDA_ROWWISE_WEIGHT_LAYOUT_CUH

#include "kernels/cuda/runtime/launch.cuh"

constexpr int RUN_ROWS = 8;
constexpr int UNIT_ROWS = 2 * RUN_ROWS;
/* A kernel may read this many rows past a matrix's last, and as many scales. It stores nothing that
 * they give. */
constexpr int SLACK_ROWS = 512;

constexpr bool interleaves(int pair_distance) {
    return pair_distance > 0 && pair_distance % RUN_ROWS == 0;
}

/* Where row `index` of an interleaved matrix was in the checkpoint. */
__host__ __device__ constexpr int original_row(int index, int pair_distance) {
    const int pair = index / UNIT_ROWS * RUN_ROWS + index % RUN_ROWS;
    return pair + (pair / pair_distance + index / RUN_ROWS % 2) * pair_distance;
}

/* The reverse, for a row below 2 * pair_distance. */
__host__ __device__ constexpr int interleaved_row(int original, int pair_distance) {
    const bool is_high = original >= pair_distance;
    const int pair = original - is_high * pair_distance;
    return pair / RUN_ROWS * UNIT_ROWS + is_high * RUN_ROWS + pair % RUN_ROWS;
}

#endif
