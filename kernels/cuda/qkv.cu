/* Bias, QK norm, RoPE and the append to the page. A run of 8 or 16 lanes owns one head of one row,
 * and each lane the two groups of four elements that RoPE turns together, so nothing is exchanged
 * but the norm's sum. Bound by launch latency in decoding and by memory in a prompt. */
#include "kernels/cuda/qkv.cuh"

#include "kernels/cuda/row_math.cuh"

constexpr int N_THREADS = 128;
constexpr int GROUP = 4;
using group_floats = floats<GROUP>;

static __global__ void rotations_kernel(const row *rows, struct rope rope, float2 *rotations) {
    take_turn();
    float sine;
    float cosine;
    sincosf((float)rows[blockIdx.x].position * rope.frequencies[threadIdx.x], &sine, &cosine);
    rotations[blockIdx.x * blockDim.x + threadIdx.x] = {cosine * rope.gain, sine * rope.gain};
}

void qkv_rotations(queue &q, int n_rows, const row *rows, int head_size, struct rope rope,
                   float2 *rotations) {
    launch(q, rotations_kernel, {dim3(n_rows), head_size / 2}, rows, rope, rotations);
}

static DEVICE float sum_of_squares(const group_floats &low, const group_floats &high) {
    float sum = 0.0F;
#pragma unroll
    for (int i = 0; i < GROUP; i++) {
        sum += low.at[i] * low.at[i] + high.at[i] * high.at[i];
    }
    return sum;
}

template <class T> static DEVICE void rescale(group_floats &values, float inverse, const T *scale) {
    group_floats scales = load_floats<GROUP>(scale);
#pragma unroll
    for (int i = 0; i < GROUP; i++) {
        values.at[i] = values.at[i] * inverse * scales.at[i];
    }
}

static DEVICE void rotate(group_floats &low, group_floats &high, const float2 *rotations) {
#pragma unroll
    for (int i = 0; i < GROUP; i++) {
        rope_turn(low.at[i], high.at[i], rotations[i]);
    }
}

template <class T> static __global__ void qkv_kernel(qkv_problem p, int head_lanes) {
    take_turn();
    const int size = p.heads.size;
    const int half = size / 2;
    const int n_heads = p.heads.n_query + 2 * p.heads.n_kv;
    const int head = (blockIdx.y * N_THREADS + threadIdx.x) / head_lanes;
    const int column = threadIdx.x % head_lanes * GROUP;
    const bool is_active = head < n_heads && column < half;
    const bool is_query = head < p.heads.n_query;
    const bool is_value = head >= p.heads.n_query + p.heads.n_kv;
    const row own = p.rows[blockIdx.x];

    group_floats low = {};
    group_floats high = {};
    if (is_active) {
        const T *in = (const T *)p.packed + ((size_t)blockIdx.x * n_heads + head) * size + column;
        low = load_floats<GROUP>(in);
        high = load_floats<GROUP>(in + half);
        add_optional(low, (const T *)p.bias, head * size + column);
        add_optional(high, (const T *)p.bias, head * size + column + half);
    }
    if (p.query_scale != nullptr) {
        float squares = lanes_sum(sum_of_squares(low, high), head_lanes);
        if (is_active && !is_value) {
            float inverse = rsqrtf(squares / (float)size + p.epsilon);
            const T *scale = (const T *)(is_query ? p.query_scale : p.key_scale) + column;
            rescale(low, inverse, scale);
            rescale(high, inverse, scale + half);
        }
    }
    if (!is_active || own.slot == NO_SLOT) {
        return;
    }
    if (p.rotations != nullptr && !is_value) {
        rotate(low, high, p.rotations + (size_t)blockIdx.x * half + column);
    }
    T *out = (T *)p.query + ((size_t)blockIdx.x * p.heads.n_query + head) * size;
    if (!is_query) {
        out = (T *)p.cache + cache_offset(p.heads, own, head);
    }
    store_floats(out + column, low);
    store_floats(out + column + half, high);
}

void qkv_bias(queue &q, const qkv_problem &problem) {
    int head_lanes = problem.heads.size <= 8 * 2 * GROUP ? 8 : 16;
    int n_lanes = (problem.heads.n_query + 2 * problem.heads.n_kv) * head_lanes;
    launch_shape shape = {dim3(problem.n_rows, divide_up(n_lanes, N_THREADS)), N_THREADS};
    with_16_bit_type(problem.type, [&](auto element) {
        launch(q, qkv_kernel<decltype(element)>, shape, problem, head_lanes);
    });
}
