/* Our own product for any row count on any card. It sums along K in order, so it gives the bits of
 * few_rows and gate_product. cuBLASLt is checked against it, and replaced by it on failing. */
#ifndef GANNET_KERNELS_CUDA_GEMM_PORTABLE_CUH
#define GANNET_KERNELS_CUDA_GEMM_PORTABLE_CUH

#include "kernels/cuda/gemm/cublas.cuh"

/* The inputs have the 16-bit `type`, and n_inputs is a multiple of 8. An FP8 matrix is scaled and
 * rounded to that type as it is read. */
void tiled_product(queue &q, enum dtype type, const product_problem &problem);

#endif
