/* FP8 operands as the GPU holds them. A row is padded with zeros to a multiple of FP8_BLOCK. */
#ifndef GANNET_KERNELS_CUDA_ROWWISE_FP8_CUH
#define GANNET_KERNELS_CUDA_ROWWISE_FP8_CUH

#include "kernels/cuda/rowwise/weight_layout.cuh"

/* One for each row, or else [columns / FP8_BLOCK, stride]: for each row of inputs, and for each run
 * of a matrix's rows (weight_layout.cuh), whose parts thus need not start on a block's edge. */
struct fp8_scales {
    const float *data; /* NULL for an operand that is not FP8 */
    int stride;        /* 0 for one in a row */
};

__host__ __device__ constexpr int fp8_row_bytes(int n_columns) {
    return round_up<int>(n_columns, FP8_BLOCK);
}

#endif
