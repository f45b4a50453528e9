/* The embedding, norms and copies. Each thread moves 16 bytes at a time. With few rows these
 * are bound by launch latency, and with many by memory. */
#include "kernels/cuda/rowwise/rows.cuh"

#include "kernels/cuda/rowwise/row_math.cuh"

constexpr int N_THREADS = 256;

/* A block owns N_THREADS vectors of row blockIdx.x. */
static launch_shape per_vector(rows_shape shape) {
    return {dim3(shape.n_rows, divide_up(shape.width, N_THREADS * ROW_VECTOR)), N_THREADS};
}

static DEVICE int own_column() {
    return (blockIdx.y * N_THREADS + threadIdx.x) * ROW_VECTOR;
}

template <class T>
static __global__ void embed_kernel(int width, const row *rows, const T *tokens, const T *positions,
                                    float scale, struct history history, T *x) {
    take_turn();
    int column = own_column();
    if (column >= width) {
        return;
    }
    row own = rows[blockIdx.x];
    row_floats values = {};
    if (own.slot != NO_SLOT) {
        int32_t *stored = history.tokens + (size_t)own.slot * history.stride + own.position;
        int32_t token = own.token;
        if (token == TOKEN_FROM_HISTORY) {
            token = *stored;
        } else if (column == 0) {
            *stored = token;
        }
        values = load_floats<ROW_VECTOR>(tokens + (size_t)token * width + column);
        scale_floats(values, scale);
        add_optional(values, positions, (size_t)own.position * width + column);
    }
    store_floats(x + (size_t)blockIdx.x * width + column, values);
}

void rows_embed(queue &q, rows_shape shape, const row *rows, const void *tokens,
                const void *positions, float scale, struct history history, void *x) {
    with_16_bit_type(shape.type, [&](auto element) {
        launch(q, embed_kernel<decltype(element)>, per_vector(shape), shape.width, rows, tokens,
               positions, scale, history, x);
    });
}

/* A block owns a row. */
template <class T>
static __global__ void norm_kernel(int width, const __grid_constant__ norm_weights weights,
                                   const int32_t *picks, const T *x, T *out) {
    let_next_kernel_start();
    const row_norm<T> norm(weights, width);
    await_previous_kernel();
    size_t row = picks != nullptr ? picks[blockIdx.x] : blockIdx.x;
    norm.run(x + row * width,
             [&](int column) { return out + (size_t)blockIdx.x * width + column; });
}

void rows_norm(queue &q, rows_shape shape, norm_weights weights, const int32_t *picks,
               const void *x, void *out) {
    with_16_bit_type(shape.type, [&](auto element) {
        launch(q, norm_kernel<decltype(element)>, {dim3(shape.n_rows), NORM_THREADS}, shape.width,
               weights, picks, x, out);
    });
}

template <class T>
static __global__ void norm_add_kernel(int width, const __grid_constant__ norm_weights weights,
                                       float scale, const T *in, T *x) {
    let_next_kernel_start();
    const row_norm<T> norm(weights, width);
    await_previous_kernel();
    const size_t start = (size_t)blockIdx.x * width;
    norm.each_vector(in + start, [&](int column, row_floats values) {
        scale_floats(values, scale);
        add_optional(values, x, start + column);
        store_floats(x + start + column, values);
    });
}

void rows_norm_add(queue &q, rows_shape shape, norm_weights weights, float scale, const void *in,
                   void *x) {
    with_16_bit_type(shape.type, [&](auto element) {
        launch(q, norm_add_kernel<decltype(element)>, {dim3(shape.n_rows), NORM_THREADS},
               shape.width, weights, scale, in, x);
    });
}

static __global__ void gather_kernel(int width, const int32_t *picks, const uint16_t *in,
                                     uint16_t *out) {
    take_turn();
    if (const int column = own_column(); column < width) {
        *(uint4 *)(out + (size_t)blockIdx.x * width + column) =
            *(const uint4 *)(in + (size_t)picks[blockIdx.x] * width + column);
    }
}

void rows_gather(queue &q, rows_shape shape, const int32_t *picks, const void *in, void *out) {
    launch(q, gather_kernel, per_vector(shape), shape.width, picks, in, out);
}

static __global__ void copy_kernel(size_t row_bytes, size_t pitch, const char *from, char *to) {
    take_turn();
    const size_t column = (blockIdx.y * N_THREADS + threadIdx.x) * sizeof(uint4);
    if (column < row_bytes) {
        const size_t at = blockIdx.x * pitch + column;
        *(uint4 *)(to + at) = *(const uint4 *)(from + at);
    }
}

void rows_copy(queue &q, int n_rows, size_t row_bytes, size_t pitch, const void *from, void *to) {
    const dim3 grid(n_rows, divide_up(row_bytes, N_THREADS * sizeof(uint4)));
    launch(q, copy_kernel, {grid, N_THREADS}, row_bytes, pitch, from, to);
}
