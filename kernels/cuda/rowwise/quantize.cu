/* A block owns a row or a part of one, and reads it a second time from L1 or from shared memory.
 * Bound by latency with few rows, and by memory with many. */
#include "kernels/cuda/rowwise/quantize.cuh"

#include <algorithm>

#include "kernels/cuda/rowwise/fp8_math.cuh"

/* Each part works out the whole row's norm for itself. */
template <class T, int N_THREADS>
static __global__ void inputs_kernel(int width, int part_width,
                                     const __grid_constant__ norm_weights weights,
                                     const int32_t *picks, const T *x, uint8_t *out, float *scales,
                                     int stride, bool settles_input) {
    extern __shared__ __align__(16) char normed[];
    let_next_kernel_start_if(!settles_input);
    const int first = blockIdx.y * part_width;
    const T *own = x + (size_t)blockIdx.x * width + first;
    if (N_THREADS == NORM_THREADS && weights.scale != nullptr) {
        const row_norm<T> norm(weights, width);
        await_previous_kernel();
        let_next_kernel_start_if(settles_input);
        const size_t row = picks != nullptr ? picks[blockIdx.x] : blockIdx.x;
        norm.each_vector(x + row * width, [&](int column, const row_floats &values) {
            if (column >= first && column < first + part_width) {
                store_floats((T *)normed + column - first, values);
            }
        });
        own = (const T *)normed;
    }
    await_previous_kernel();
    let_next_kernel_start_if(settles_input);
    const int row_bytes = fp8_row_bytes(width);
    const row_quantizer<T, N_THREADS> quantizer = {own, min(width - first, part_width),
                                                   min(row_bytes - first, part_width)};
    auto place = [&](int column) {
        return (uint2 *)(out + (size_t)blockIdx.x * row_bytes + first + column);
    };
    if (stride > 0) {
        quantizer.by_blocks(place, scales + first / FP8_BLOCK * stride + blockIdx.x, stride);
    } else if (float scale = quantizer.by_row(place); threadIdx.x == 0) {
        scales[blockIdx.x] = scale;
    }
}

void quantize_inputs(queue &q, rows_shape shape, norm_weights norm, const int32_t *picks,
                     const void *x, void *out, float *scales, int stride) {
    /* A maximum has no order, so without a norm more threads can cut the wait for a wide row. */
    constexpr int WIDE_THREADS = 512;
    const bool is_wide = norm.scale == nullptr && shape.width >= WIDE_THREADS * ROW_VECTOR &&
                         shape.n_rows <= 4 * q.gpu.n_sms;
    const int n_threads = is_wide ? WIDE_THREADS : NORM_THREADS;
    /* A thread rounds its vectors in turn, so under block scales few rows are cut into parts: as
     * many as leave an SM registers for the GEMMs before and after. */
    const int most_blocks = (is_wide ? 1 : 2) * q.gpu.n_sms;
    const int most_parts = stride > 0 ? std::max(1, most_blocks / shape.n_rows) : 1;
    const int part_width = round_up(divide_up(shape.width, most_parts), n_threads * ROW_VECTOR);
    const int shared_bytes = norm.scale != nullptr
                                 ? std::min(part_width, shape.width) * (int)dtype_bytes(shape.type)
                                 : 0;
    with_16_bit_type(shape.type, [&](auto element) {
        using T = decltype(element);
        launch(q, is_wide ? inputs_kernel<T, WIDE_THREADS> : inputs_kernel<T, NORM_THREADS>,
               {dim3(shape.n_rows, divide_up(shape.width, part_width)), n_threads, shared_bytes},
               shape.width, part_width, norm, picks, x, out, scales, stride, shape.settles_input);
    });
}

constexpr int WEIGHT_THREADS = 256;

template <class T>
static __global__ void weights_kernel(int width, const T *rows, __nv_fp8_e4m3 *out, float *scales) {
    __shared__ uint32_t largest; /* as bits, so that a NaN wins */
    take_turn();
    const T *own = rows + (size_t)blockIdx.x * width;
    if (threadIdx.x == 0) {
        largest = 0;
    }
    __syncthreads();
    uint32_t seen = 0;
    for (int column = threadIdx.x; column < width; column += WEIGHT_THREADS) {
        seen = max(seen, __float_as_uint((float)own[column]) & INT32_MAX);
    }
    atomicMax(&largest, seen);
    __syncthreads();
    const float scale = __fdiv_rn(__uint_as_float(largest), FP8_LARGEST);
    for (int column = threadIdx.x; column < width; column += WEIGHT_THREADS) {
        out[(size_t)blockIdx.x * fp8_row_bytes(width) + column] =
            __nv_fp8_e4m3(scale > 0 ? __fdiv_rn((float)own[column], scale) : 0.0F);
    }
    if (threadIdx.x == 0) {
        scales[blockIdx.x] = scale;
    }
}

void quantize_weights(queue &q, rows_shape shape, const void *rows, void *out, float *scales) {
    auto run = [&](auto element) {
        launch(q, weights_kernel<decltype(element)>, {dim3(shape.n_rows), WEIGHT_THREADS},
               shape.width, rows, out, scales);
    };
    if (shape.type == DTYPE_F32) {
        run(0.0F);
    } else {
        with_16_bit_type(shape.type, run);
    }
}
