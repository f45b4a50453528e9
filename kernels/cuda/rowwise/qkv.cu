/* Bias, QK norm, RoPE and the append to the page. A run of 8 or 16 lanes owns one head of one row,
 * and each lane the two groups of four elements that RoPE turns together, so nothing is exchanged
 * but the norm's sum and an FP8 head's maximum. Bound by launch latency in decoding and by memory
 * in a prompt. */
#include "kernels/cuda/rowwise/qkv.cuh"

#include "kernels/cuda/attention/fp8_cache.cuh"
#include "kernels/cuda/rowwise/row_math.cuh"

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

/* RoPE has multiplied the bias by its gain, which is the length of any rotation. */
template <class T>
static DEVICE void remove_steady_bias(const qkv_problem &p, int head, int column, group_floats &low,
                                      group_floats &high) {
    const T *bias = (const T *)p.bias + head * p.heads.size + column;
    const group_floats low_bias = load_floats<GROUP>(bias);
    const group_floats high_bias = load_floats<GROUP>(bias + p.heads.size / 2);
    float gain = 1.0F;
    if (p.rotations != nullptr) {
        float2 turn = p.rotations[(size_t)blockIdx.x * (p.heads.size / 2) + column];
        gain = __fsqrt_rn(__fmaf_rn(turn.x, turn.x, __fmul_rn(turn.y, turn.y)));
    }
#pragma unroll
    for (int i = 0; i < GROUP; i++) {
        if (p.frequencies == nullptr || p.frequencies[column + i] * KV_STEADY_POSITIONS < 1.0F) {
            low.at[i] = __fmaf_rn(-gain, low_bias.at[i], low.at[i]);
            high.at[i] = __fmaf_rn(-gain, high_bias.at[i], high.at[i]);
        }
    }
}

/* The whole warp calls it. */
static DEVICE head_scale scale_of(const group_floats &low, const group_floats &high,
                                  int head_lanes) {
    constexpr uint32_t MAGNITUDE = 0x7fffffff;
    uint32_t largest = 0;
#pragma unroll
    for (int i = 0; i < GROUP; i++) {
        largest = max(largest, __float_as_uint(low.at[i]) & MAGNITUDE);
        largest = max(largest, __float_as_uint(high.at[i]) & MAGNITUDE);
    }
    return head_scale(
        lanes_reduce(largest, head_lanes, [](uint32_t a, uint32_t b) { return max(a, b); }));
}

static DEVICE void append_fp8(const qkv_problem &p, const row &own, int head, int column,
                              head_scale scale, const group_floats &low, const group_floats &high) {
    const int size = p.heads.size;
    const int token = own.position % PAGE_TOKENS;
    uint8_t *run = (uint8_t *)p.cache + fp8_run_offset(p.heads, own.page, head - p.heads.n_query);
    scale.store(run + token * size, column, low);
    scale.store(run + token * size, column + size / 2, high);
    if (column == 0) {
        ((uint16_t *)(run + PAGE_TOKENS * size))[token] = scale.bits;
    }
}

template <class T, bool IS_FP8> static __global__ void qkv_kernel(qkv_problem p, int head_lanes) {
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
    if (own.slot == NO_SLOT) {
        return;
    }
    if (is_active && p.rotations != nullptr && !is_value) {
        rotate(low, high, p.rotations + (size_t)blockIdx.x * half + column);
    }
    if constexpr (IS_FP8) {
        if (is_active && !is_query && !is_value && p.bias != nullptr && p.key_scale == nullptr) {
            remove_steady_bias<T>(p, head, column, low, high);
        }
        head_scale scale = scale_of(low, high, head_lanes);
        if (is_active && !is_query) {
            append_fp8(p, own, head, column, scale, low, high);
            return;
        }
    }
    if (!is_active) {
        return;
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
        using T = decltype(element);
        launch(q, problem.has_fp8_cache ? qkv_kernel<T, true> : qkv_kernel<T, false>, shape,
               problem, head_lanes);
    });
}
