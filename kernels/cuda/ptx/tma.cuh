/* The tensor memory accelerator (TMA) on row-major matrices, which it reads as panels of 128 bytes,
 * and writes or adds to as boxes. */
#ifndef GANNET_KERNELS_CUDA_PTX_TMA_CUH
#define GANNET_KERNELS_CUDA_PTX_TMA_CUH

#include <cuda.h>
#include <dlfcn.h>

#include "kernels/cuda/ptx/mma.cuh"

template <int RANK>
CUtensorMap encode_map(queue &q, CUtensorMapDataType type, const void *data,
                       const cuuint64_t (&sizes)[RANK], const cuuint64_t (&strides)[RANK - 1],
                       const cuuint32_t (&box)[RANK], CUtensorMapSwizzle swizzle) {
    /* The runtime has loaded the driver by now; linking it would stop a start without one. */
    static const auto encode = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(
        dlsym(dlopen("libcuda.so.1", RTLD_LAZY), "cuTensorMapEncodeTiled"));
    const cuuint32_t steps[] = {1, 1, 1, 1};
    CUtensorMap map = {};
    if (encode == nullptr ||
        encode(&map, type, RANK, (void *)data, sizes, strides, box, steps,
               CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
               CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) != CUDA_SUCCESS) {
        q.fail("the driver cannot encode a tensor map");
    }
    return map;
}

/* A box arrives as a swizzled tile of mma.cuh; what lies outside the matrix arrives as zeros. */
inline CUtensorMap panel_map(queue &q, const void *matrix, uint64_t n_rows, uint64_t n_panels,
                             uint32_t box_rows, uint32_t box_panels) {
    const cuuint64_t sizes[] = {PANEL_COLUMNS, n_rows, n_panels};
    const cuuint64_t strides[] = {n_panels * PANEL_ROW_BYTES, PANEL_ROW_BYTES};
    const cuuint32_t box[] = {PANEL_COLUMNS, box_rows, box_panels};
    return encode_map(q, CU_TENSOR_MAP_DATA_TYPE_UINT16, matrix, sizes, strides, box,
                      CU_TENSOR_MAP_SWIZZLE_128B);
}

/* Boxes of one panel, for a matrix whose rows are any multiple of 16 bytes. */
inline CUtensorMap ragged_panel_map(queue &q, const void *matrix, uint64_t n_rows,
                                    uint64_t n_columns, uint32_t box_rows) {
    const cuuint64_t sizes[] = {n_columns, n_rows};
    const cuuint64_t strides[] = {n_columns * sizeof(uint16_t)};
    const cuuint32_t box[] = {PANEL_COLUMNS, box_rows};
    return encode_map(q, CU_TENSOR_MAP_DATA_TYPE_UINT16, matrix, sizes, strides, box,
                      CU_TENSOR_MAP_SWIZZLE_128B);
}

/* Counts the box's bytes towards the barrier's barrier_expect. */
DEVICE void tma_load(uint32_t to, const CUtensorMap &map, int row, int panel, uint32_t barrier,
                     uint64_t policy) {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 ".L2::cache_hint [%0], [%1, {0, %2, %3}], [%4], %5;" ::"r"(to),
                 "l"(&map), "r"(row), "r"(panel), "r"(barrier), "l"(policy)
                 : "memory");
}

/* Likewise, to the same place and barrier in each block of the cluster whose rank is in `mask`. */
DEVICE void tma_load_multicast(uint32_t to, const CUtensorMap &map, int row, int panel,
                               uint32_t barrier, uint64_t policy, uint16_t mask) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".multicast::cluster.L2::cache_hint [%0], [%1, {0, %2, %3}], [%4], %5, %6;" ::"r"(to),
        "l"(&map), "r"(row), "r"(panel), "r"(barrier), "h"(mask), "l"(policy)
        : "memory");
}

/* For a ragged_panel_map. */
DEVICE void tma_load_ragged(uint32_t to, const CUtensorMap &map, int row, int column,
                            uint32_t barrier) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3}], [%4];" ::"r"(to),
                 "l"(&map), "r"(column), "r"(row), "r"(barrier)
                 : "memory");
}

DEVICE void tma_load_4d(uint32_t to, const CUtensorMap &map, int4 at, uint32_t barrier,
                        uint64_t policy) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 ".L2::cache_hint [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(to),
                 "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(barrier), "l"(policy)
                 : "memory");
}

DEVICE void tma_prefetch_bytes(const void *from, int n_bytes) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(n_bytes));
}

/* Consecutive bytes, a multiple of 16, with no map. */
DEVICE void tma_load_bytes(uint32_t to, const void *from, int n_bytes, uint32_t barrier,
                           uint64_t policy) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                 " [%0], [%1], %2, [%3], %4;" ::"r"(to),
                 "l"(from), "r"(n_bytes), "r"(barrier), "l"(policy)
                 : "memory");
}

/* For a map of columns and rows. */
DEVICE void tma_store(const CUtensorMap &map, int row, int column, uint32_t from, bool adds) {
    if (adds) {
        asm volatile("cp.reduce.async.bulk.tensor.2d.global.shared::cta.add.tile.bulk_group"
                     " [%0, {%1, %2}], [%3];" ::"l"(&map),
                     "r"(column), "r"(row), "r"(from)
                     : "memory");
    } else {
        asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.tile.bulk_group"
                     " [%0, {%1, %2}], [%3];" ::"l"(&map),
                     "r"(column), "r"(row), "r"(from)
                     : "memory");
    }
}

/* Returns once this thread's tma_store calls are done with shared memory. */
DEVICE void tma_await_store_reads() {
    asm volatile("cp.async.bulk.commit_group;\n"
                 "cp.async.bulk.wait_group.read 0;" ::
                     : "memory");
}

DEVICE void tma_prefetch_map(const CUtensorMap &map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

#endif
