/* The arithmetic of FP8 GEMMs, which all their kernels take from here.
 *
 * The tensor core keeps few bits of an FP8 sum. So each FP8_BLOCK columns are summed from zero, by
 * four wgmma in order, and these parts are then added in FP32, from first to last. */
#ifndef GANNET_KERNELS_CUDA_ROWWISE_FP8_MATH_CUH
#define GANNET_KERNELS_CUDA_ROWWISE_FP8_MATH_CUH

#include <cuda_fp8.h>

#include "kernels/cuda/ptx/barriers.cuh"
#include "kernels/cuda/rowwise/fp8.cuh"
#include "kernels/cuda/rowwise/row_math.cuh"

DEVICE float block_factor(float matrix_scale, float input_scale) {
    return __fmul_rn(matrix_scale, input_scale);
}

/* With one scale in a row, the parts are added as they are and the sum is scaled. */
DEVICE float scale_sum(float sum, float matrix_scale, float input_scale) {
    return __fmul_rn(sum, __fmul_rn(matrix_scale, input_scale));
}

/* Rounds a row of inputs to FP8, by the first N_THREADS threads of a block. With NORM_THREADS each
 * reads the same vectors as in row_norm, so it may follow that with no barrier. */
template <class T, int N_THREADS = NORM_THREADS> struct row_quantizer {
    static constexpr int IN_FLIGHT = N_THREADS == NORM_THREADS ? 8 : 5;
    static constexpr int STRIDE = N_THREADS * ROW_VECTOR;
    using bits = packed<T, ROW_VECTOR>;

    const T *x;
    int width;
    int padded_width;

    /* Whole warps go on together, also past the padding. */
    template <class Visit> DEVICE void each(Visit visit) const {
        const int own = threadIdx.x * ROW_VECTOR;
        for (int first = 0; first < padded_width; first += IN_FLIGHT * STRIDE) {
            bits vectors[IN_FLIGHT];
#pragma unroll
            for (int j = 0, column = first + own; j < IN_FLIGHT; j++, column += STRIDE) {
                vectors[j] = column < width ? *(const bits *)(x + column) : bits{};
            }
#pragma unroll
            for (int j = 0; j < IN_FLIGHT && first + j * STRIDE < padded_width; j++) {
                visit(vectors[j], first + j * STRIDE + own);
            }
        }
    }

    /* Magnitudes are compared as integers, so that a NaN wins and reaches the scale. */
    static DEVICE uint32_t largest_in(const bits &vector) {
        constexpr uint32_t MAGNITUDES = 0x7fff7fff;
        uint32_t pair = 0;
#pragma unroll
        for (uint32_t word : vector.words) {
            pair = __vmaxu2(pair, word & MAGNITUDES);
        }
        return max(pair >> 16, pair & UINT16_MAX);
    }

    static DEVICE float to_float(uint32_t largest) {
        constexpr float LEAST = 1e-30F;
        float value = unpack_pair<T>(largest).x;
        return value < LEAST ? LEAST : value;
    }

    static DEVICE uint2 narrow_vector(const bits &vector, float gain) {
        uint32_t pairs[ROW_VECTOR / 2];
#pragma unroll
        for (int i = 0; i < ROW_VECTOR / 2; i++) {
            float2 pair = unpack_pair<T>(vector.words[i]);
            pairs[i] = __nv_cvt_float2_to_fp8x2({__fmul_rn(pair.x, gain), __fmul_rn(pair.y, gain)},
                                                __NV_SATFINITE, __NV_E4M3);
        }
        return {pairs[0] | pairs[1] << 16, pairs[2] | pairs[3] << 16};
    }

    /* Writes the vector that starts at each column to place(column), and returns the row's scale.
     * Two rows need row_norm's barrier between them. */
    template <class Place> DEVICE float by_row(Place place) const {
        __shared__ uint32_t warp_largest[N_THREADS / WARP_LANES];
        uint32_t own = 0;
        each([&](const bits &vector, int) { own = max(own, largest_in(vector)); });
        own = __reduce_max_sync(ALL_LANES, own);
        if (threadIdx.x % WARP_LANES == 0) {
            warp_largest[threadIdx.x / WARP_LANES] = own;
        }
        named_barrier_sync(1, N_THREADS);
#pragma unroll
        for (uint32_t other : warp_largest) {
            own = max(own, other);
        }
        const float largest = to_float(own);
        const float gain = __fdiv_rn(FP8_LARGEST, largest);
        each([&](const bits &vector, int column) {
            if (column < padded_width) {
                *place(column) = narrow_vector(vector, gain);
            }
        });
        return __fdiv_rn(largest, FP8_LARGEST);
    }

    template <class Place> DEVICE void by_blocks(Place place, float *scales, int stride) const {
        each([&](const bits &vector, int column) {
            const bool is_upper = threadIdx.x % WARP_LANES >= FP8_BLOCK / ROW_VECTOR;
            const uint32_t own = largest_in(vector);
            const uint32_t halves[] = {__reduce_max_sync(ALL_LANES, is_upper ? 0 : own),
                                       __reduce_max_sync(ALL_LANES, is_upper ? own : 0)};
            const float largest = to_float(is_upper ? halves[1] : halves[0]);
            if (column < padded_width) {
                *place(column) = narrow_vector(vector, __fdiv_rn(FP8_LARGEST, largest));
            }
            if (column < padded_width && column % FP8_BLOCK == 0) {
                scales[column / FP8_BLOCK * stride] = __fmul_rn(largest, 1.0F / FP8_LARGEST);
            }
        });
    }
};

#endif
