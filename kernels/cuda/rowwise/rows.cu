/* Embedding, norms, activations and bias. Each thread moves 16 bytes at a time. With few rows these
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
                                    struct history history, T *x) {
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
        add_optional(values, positions, (size_t)own.position * width + column);
    }
    store_floats(x + (size_t)blockIdx.x * width + column, values);
}

void rows_embed(queue &q, rows_shape shape, const row *rows, const void *tokens,
                const void *positions, struct history history, void *x) {
    with_16_bit_type(shape.type, [&](auto element) {
        launch(q, embed_kernel<decltype(element)>, per_vector(shape), shape.width, rows, tokens,
               positions, history, x);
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

/* 0.5 * (1 + tanh(u)) is sigmoid(2u). */
static DEVICE float gelu_tanh(float x) {
    constexpr float TWICE_SQRT_2_OVER_PI = 1.5957691216057308F;
    constexpr float CUBIC = 0.044715F;
    return x * sigmoid(TWICE_SQRT_2_OVER_PI * (x + CUBIC * x * x * x));
}

template <class T>
static __global__ void activate_kernel(int width, bool is_gated, const T *in, const T *bias,
                                       T *out) {
    take_turn();
    int column = own_column();
    if (column >= width) {
        return;
    }
    const T *own = in + (size_t)blockIdx.x * (is_gated ? 2 * width : width);
    row_floats values = load_floats<ROW_VECTOR>(own + column);
    if (is_gated) {
        row_floats up = load_floats<ROW_VECTOR>(own + width + column);
        add_optional(values, bias, column);
        add_optional(up, bias, width + column);
#pragma unroll
        for (int i = 0; i < ROW_VECTOR; i++) {
            values.at[i] = silu_gate(values.at[i], up.at[i]);
        }
    } else {
        add_optional(values, bias, column);
#pragma unroll
        for (int i = 0; i < ROW_VECTOR; i++) {
            values.at[i] = gelu_tanh(values.at[i]);
        }
    }
    store_floats(out + (size_t)blockIdx.x * width + column, values);
}

void rows_activate(queue &q, rows_shape shape, enum activation activation, const void *in,
                   const void *bias, void *out) {
    with_16_bit_type(shape.type, [&](auto element) {
        launch(q, activate_kernel<decltype(element)>, per_vector(shape), shape.width,
               activation == ACTIVATION_SILU_GATE, in, bias, out);
    });
}

template <class T> static __global__ void add_kernel(int width, const T *in, const T *bias, T *x) {
    take_turn();
    int column = own_column();
    if (column >= width) {
        return;
    }
    size_t at = (size_t)blockIdx.x * width + column;
    row_floats values = load_floats<ROW_VECTOR>(in + at);
    add_optional(values, bias, column);
    add_optional(values, x, at);
    store_floats(x + at, values);
}

void rows_add(queue &q, rows_shape shape, const void *in, const void *bias, void *x) {
    with_16_bit_type(shape.type, [&](auto element) {
        launch(q, add_kernel<decltype(element)>, per_vector(shape), shape.width, in, bias, x);
    });
}
