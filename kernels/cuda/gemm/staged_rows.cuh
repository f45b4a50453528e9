/* A warpgroup's results on their way out: 64 rows of W 16-bit columns, which the copy engine takes
 * from shared memory while the warpgroup goes on. It leaves out what lies past the output's edges.
 * It also does the adding, for an output that adds: one rounding to nearest, subnormals kept, which
 * gives the bits of an FP32 sum rounded again. */
#ifndef GANNET_KERNELS_CUDA_GEMM_STAGED_ROWS_CUH
#define GANNET_KERNELS_CUDA_GEMM_STAGED_ROWS_CUH

#include "kernels/cuda/gemm/cublas.cuh"
#include "kernels/cuda/ptx/barriers.cuh"
#include "kernels/cuda/ptx/tma.cuh"

struct staged_output {
    CUtensorMap map;
    int n_rows;
    int width;
    bool adds;
};

template <int W> struct staged_rows {
    /* Boxes as wide as a swizzle allows, or else one box without. */
    static constexpr int BOX_COLUMNS = W % 64 == 0 ? 64 : W % 32 == 0 ? 32 : W;
    static constexpr int ROW_BYTES = BOX_COLUMNS * 2;
    static constexpr int SWIZZLE_MASK = W % 32 == 0 ? ROW_BYTES / CHUNK_BYTES - 1 : 0;
    static constexpr int BOX_BYTES = WARPGROUP_ROWS * ROW_BYTES;
    static constexpr int BYTES = W / BOX_COLUMNS * BOX_BYTES;
    static_assert(BOX_BYTES % SWIZZLE_ALIGNMENT == 0);

    uint32_t memory;

    static staged_output describe(queue &q, const product_output &out, int n_rows, int width) {
        const auto type = out.type == DTYPE_F16 ? CU_TENSOR_MAP_DATA_TYPE_FLOAT16
                                                : CU_TENSOR_MAP_DATA_TYPE_BFLOAT16;
        const auto swizzle = SWIZZLE_MASK == 0   ? CU_TENSOR_MAP_SWIZZLE_NONE
                             : BOX_COLUMNS == 64 ? CU_TENSOR_MAP_SWIZZLE_128B
                                                 : CU_TENSOR_MAP_SWIZZLE_64B;
        const cuuint64_t sizes[] = {(cuuint64_t)width, (cuuint64_t)n_rows};
        const cuuint64_t strides[] = {out.stride * dtype_bytes(out.type)};
        const cuuint32_t box[] = {BOX_COLUMNS, WARPGROUP_ROWS};
        return {encode_map(q, type, out.data, sizes, strides, box, swizzle), n_rows, width,
                out.adds};
    }

#if HOPPER_CODE
    /* Takes pair_of(fragment, half) from every thread, in the layout of wgmma's sums. */
    template <class PairOf> DEVICE void write(PairOf pair_of) const {
        const int lane = threadIdx.x % WARP_LANES;
        const int row = threadIdx.x % WARPGROUP_THREADS / WARP_LANES * 16 + lane % 16;
        const int flips = row * ROW_BYTES / PANEL_ROW_BYTES & SWIZZLE_MASK;
#pragma unroll
        for (int j = 0; j < W / 8; j += 2) {
            const int chunk = (j % (BOX_COLUMNS / 8) + lane / 16) ^ flips;
            const uint32_t box = memory + 8 * j / BOX_COLUMNS * BOX_BYTES;
            store_matrices(box + row * ROW_BYTES + chunk * CHUNK_BYTES,
                           {pair_of(j, 0), pair_of(j, 1), pair_of(j + 1, 0), pair_of(j + 1, 1)});
        }
        fence_for_wgmma();
    }

    /* By one thread, after a barrier that follows write(). The same thread calls await_boxes_read()
     * before the memory is written again. */
    DEVICE void send(const staged_output &out, int row, int column) const {
#pragma unroll
        for (int box = 0; box < W / BOX_COLUMNS; box++, column += BOX_COLUMNS) {
            if (row < out.n_rows && column < out.width) {
                store_box(out.map, row, column, memory + box * BOX_BYTES, out.adds);
            }
        }
    }
#endif
};

#endif
