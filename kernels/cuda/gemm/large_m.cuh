/* The MLP's first product for many rows, on Hopper, with the gate fused in. It gives the bits of
 * cuBLASLt followed by rows_activate, without writing and reading the product between them. */
#ifndef GANNET_KERNELS_CUDA_GEMM_LARGE_M_CUH
#define GANNET_KERNELS_CUDA_GEMM_LARGE_M_CUH

#include "kernels/cuda/runtime/launch.cuh"

/* out[n_rows, width] = silu(in * gate^T) * (in * up^T) */
struct gate_problem {
    enum dtype type;
    int n_rows;
    int width;
    int n_inputs;
    const void *matrix; /* [2 * width, n_inputs]: gate over up */
    const void *in;     /* with room for a multiple of TILE_ROW_ALIGNMENT rows */
    void *out;
};

/* Whether it runs on this card, and can take the sizes. */
bool gate_product_suits(const card &card, const gate_problem &problem);
void gate_product(queue &q, const gate_problem &problem);

#endif
