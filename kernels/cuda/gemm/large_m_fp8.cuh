/* FP8 products for many rows, on Hopper. They give the bits of few_rows. */
#ifndef GANNET_KERNELS_CUDA_GEMM_LARGE_M_FP8_CUH
#define GANNET_KERNELS_CUDA_GEMM_LARGE_M_FP8_CUH

#include "kernels/cuda/gemm/cublas.cuh"

/* As products_run, with both operands in FP8 and a 16-bit output whose rows start at multiples of
 * 16 bytes. The inputs have room for a multiple of TILE_ROW_ALIGNMENT rows. If `is_gated`, the
 * matrix is gate over up, and the output, half as wide, is silu(gate) * up and must not add. */
void fp8_product(queue &q, const product_problem &problem, fp8_scales input_scales, bool is_gated);

#endif
