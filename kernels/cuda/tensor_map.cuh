/* Hopper's copy engine on row-major matrices, seen as panels of 128 bytes. */
#ifndef GANNET_KERNELS_CUDA_TENSOR_MAP_CUH
#define GANNET_KERNELS_CUDA_TENSOR_MAP_CUH

#include <cuda.h>
#include <dlfcn.h>

#include "kernels/cuda/tiles.cuh"

/* A box arrives as a swizzled tile of tiles.cuh; what lies outside the matrix arrives as zeros. */
inline CUtensorMap panel_map(queue &q, const void *matrix, uint64_t n_rows, uint64_t n_panels,
                             uint32_t box_rows, uint32_t box_panels) {
    /* The runtime has loaded the driver by now; linking it would stop a start without one. */
    static const auto encode = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(
        dlsym(dlopen("libcuda.so.1", RTLD_LAZY), "cuTensorMapEncodeTiled"));
    const cuuint64_t sizes[] = {PANEL_COLUMNS, n_rows, n_panels};
    const cuuint64_t strides[] = {n_panels * PANEL_ROW_BYTES, PANEL_ROW_BYTES};
    const cuuint32_t box[] = {PANEL_COLUMNS, box_rows, box_panels};
    const cuuint32_t steps[] = {1, 1, 1};
    CUtensorMap map = {};
    if (encode == nullptr || encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 3, (void *)matrix, sizes,
                                    strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                                    CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                                    CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) != CUDA_SUCCESS) {
        q.fail("the driver cannot encode a tensor map");
    }
    return map;
}

/* Counts the box's bytes towards the barrier's barrier_expect. */
DEVICE void copy_box(uint32_t to, const CUtensorMap &map, int row, int panel, uint32_t barrier,
                     uint64_t policy) {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 ".L2::cache_hint [%0], [%1, {0, %2, %3}], [%4], %5;" ::"r"(to),
                 "l"(&map), "r"(row), "r"(panel), "r"(barrier), "l"(policy)
                 : "memory");
}

/* Likewise, to the same place and barrier in each block of the cluster whose bit is set. */
DEVICE void copy_box_to_blocks(uint32_t to, const CUtensorMap &map, int row, int panel,
                               uint32_t barrier, uint64_t policy, uint16_t blocks) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".multicast::cluster.L2::cache_hint [%0], [%1, {0, %2, %3}], [%4], %5, %6;" ::"r"(to),
        "l"(&map), "r"(row), "r"(panel), "r"(barrier), "h"(blocks), "l"(policy)
        : "memory");
}

DEVICE void prefetch_map(const CUtensorMap &map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

#endif
