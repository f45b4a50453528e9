/* A warp's results on their way out: 16 rows of W 16-bit columns in shared memory, which TMA stores
 * while the warp goes on. It leaves out what lies past the output's edges. It also does the adding,
 * for a residual: one rounding to nearest, subnormals kept, which gives the bits of an FP32 sum
 * rounded again. */
#ifndef GANNET_KERNELS_CUDA_GEMM_STAGING_CUH
#define GANNET_KERNELS_CUDA_GEMM_STAGING_CUH

#include "kernels/cuda/gemm/problem.cuh"
#include "kernels/cuda/ptx/barriers.cuh"
#include "kernels/cuda/ptx/tma.cuh"

constexpr int WARP_ROWS = 16;

/* Boxes are as wide as a swizzle allows, or else there is one box without. */
__host__ __device__ constexpr int box_columns(int width) {
    return width % 64 == 0 ? 64 : width % 32 == 0 ? 32 : width;
}

inline CUtensorMap staging_map(queue &q, enum dtype type, const gemm_epilogue &e, int n_rows,
                               int n_columns, int staged_width) {
    const int columns = box_columns(staged_width);
    const cuuint64_t sizes[] = {(cuuint64_t)n_columns, (cuuint64_t)n_rows};
    const cuuint64_t strides[] = {e.stride *
                                  dtype_bytes(e.kind == EPILOGUE_LOGITS ? DTYPE_F32 : type)};
    const cuuint32_t box[] = {(cuuint32_t)columns, WARP_ROWS};
    return encode_map(
        q, type == DTYPE_F16 ? CU_TENSOR_MAP_DATA_TYPE_FLOAT16 : CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
        e.out, sizes, strides, box,
        columns == 64   ? CU_TENSOR_MAP_SWIZZLE_128B
        : columns == 32 ? CU_TENSOR_MAP_SWIZZLE_64B
                        : CU_TENSOR_MAP_SWIZZLE_NONE);
}

template <int W> struct staging {
    static constexpr int BOX_CHUNKS = box_columns(W) / CHUNK_ELEMENTS;
    static constexpr int ROW_BYTES = BOX_CHUNKS * CHUNK_BYTES;
    static constexpr int SWIZZLE_MASK = W % 32 == 0 ? BOX_CHUNKS - 1 : 0;
    static constexpr int BOX_BYTES = WARP_ROWS * ROW_BYTES;
    static constexpr int BYTES = WARP_ROWS * W * 2;

    uint32_t memory;
    unsigned lane;

#if HOPPER_CODE
    DEVICE uint32_t address(unsigned row, unsigned chunk) const {
        const unsigned flips = row * ROW_BYTES / PANEL_ROW_BYTES & SWIZZLE_MASK;
        return memory + chunk / BOX_CHUNKS * BOX_BYTES + row * ROW_BYTES +
               (chunk % BOX_CHUNKS ^ flips) * CHUNK_BYTES;
    }

    /* Waits until the last results have left. */
    DEVICE void begin() const {
        if (lane == 0) {
            tma_await_store_reads();
        }
        __syncwarp();
    }

    /* Each takes fragment j, in the layout of wgmma's accumulators. A float counts as two columns.
     */
    DEVICE void write(int j, uint32_t upper, uint32_t lower) const {
        store_matrices(address(lane % WARP_ROWS, j), upper, lower);
    }

    DEVICE void write(int j, int half, float2 pair) const {
        const uint32_t to =
            address(lane / 4 + 8 * half, 2 * j + lane % 4 / 2) + lane % 2 * sizeof pair;
        asm volatile("st.shared.v2.f32 [%0], {%1,%2};" ::"r"(to), "f"(pair.x), "f"(pair.y)
                     : "memory");
    }

    DEVICE void send(const CUtensorMap &map, int first_row, int column, int n_columns,
                     bool adds) const {
        fence_async_proxy();
        __syncwarp();
#pragma unroll
        for (int box = 0; box < W / box_columns(W); box++, column += box_columns(W)) {
            if (lane == 0 && column < n_columns) {
                tma_store(map, first_row, column, memory + box * BOX_BYTES, adds);
            }
        }
    }
#endif
};

#endif
