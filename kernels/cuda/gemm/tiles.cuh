/* Chooses a GEMM's tile. No choice changes a bit of the result. */
#ifndef GANNET_KERNELS_CUDA_GEMM_TILES_CUH
#define GANNET_KERNELS_CUDA_GEMM_TILES_CUH

#include <vector>

#include "kernels/cuda/gemm/kernels.cuh"

struct costed_tile {
    large_m_tile tile;
    float microseconds; /* by the cost model */
};

/* Every tile that can run the problem. */
std::vector<costed_tile> list_large_m_tiles(const gpu_info &gpu, const gemm_operands &input);
/* The cheapest of them. */
large_m_tile choose_large_m_tile(const gpu_info &gpu, const gemm_operands &input);
portable_tile choose_portable_tile(const gpu_info &gpu, const gemm_operands &input);

#endif
