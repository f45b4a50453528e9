/* The check at start that cuBLASLt gives the bits of our own products. */
#ifndef GANNET_KERNELS_CUDA_GEMM_CUBLAS_CHECK_CUH
#define GANNET_KERNELS_CUDA_GEMM_CUBLAS_CHECK_CUH

#include "kernels/cuda/gemm/cublas.cuh"

/* The device memory that the check takes while it runs. */
size_t product_check_bytes(const std::vector<product_shape> &shapes);

/* Chooses the shapes' algorithms and tries each one on numbers of its own, so it needs no weights.
 * A shape with an algorithm that differs goes to tiled_product, with a warning in the log. It waits
 * for the queue, and fails only if the device does. */
bool product_check(products *products, queue q, enum dtype type,
                   const std::vector<product_shape> &shapes, struct error *error);

#endif
