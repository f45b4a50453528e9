/* Chooses a GEMM's tile. No choice changes a bit of the result. */
#ifndef GANNET_KERNELS_CUDA_GEMM_TILES_CUH
#define GANNET_KERNELS_CUDA_GEMM_TILES_CUH

#include <vector>

#include "kernels/cuda/gemm/kernels.cuh"

struct costed_tile {
    large_m_tile tile;
    float microseconds; /* by the cost model */
};

/* A block's shared memory: the stages, each its panels of rows and then of weights, then every
 * consumer warp's staging area, and then the targets of their threads' prefetches. */
struct large_m_memory {
    int staged_rows; /* of the input */
    int stage_bytes;
    int staging_bytes;
    int other_bytes; /* all but the stages and the barriers */
    int least_stages;
    int most_stages; /* no fewer, for a tile that is listed */
};

large_m_memory lay_out_large_m(const gpu_info &gpu, const gemm_operands &input,
                               const large_m_tile &tile);
/* Every tile that can run the problem. */
std::vector<costed_tile> list_large_m_tiles(const gpu_info &gpu, const gemm_operands &input);
/* The cheapest of them. */
large_m_tile choose_large_m_tile(const gpu_info &gpu, const gemm_operands &input);
portable_tile choose_portable_tile(const gpu_info &gpu, const gemm_operands &input);

#endif
