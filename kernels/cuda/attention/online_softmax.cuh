/* Attention's one order of arithmetic, which every attention kernel takes from here.
 *
 * Keys are cut at absolute positions into tiles, and tiles grouped into segments. A segment runs an
 * online softmax over its tiles from an empty state; segments are then merged from first to last.
 * A tile or segment that is wholly masked changes no bit, so a kernel may skip it or not. Rounding
 * is spelled out with intrinsics, so that the compiler cannot contract two kernels differently.
 *
 * Scores are in the accumulator layout of mma and wgmma alike: scores[j][2 * half + i] is row
 * lane / 4 + 8 * half and key 8 * j + 2 * (lane % 4) + i. */
#ifndef GANNET_KERNELS_CUDA_ATTENTION_ONLINE_SOFTMAX_CUH
#define GANNET_KERNELS_CUDA_ATTENTION_ONLINE_SOFTMAX_CUH

#include "kernels/cuda/attention/attention.cuh"
#include "kernels/cuda/ptx/numbers.cuh"

constexpr int TILE_FRAGMENTS = TILE_KEYS / 8;
constexpr int TILE_STEPS = TILE_KEYS / 16;
constexpr int QUAD_LANES = 4;

/* Short segments spread one token's short context over the GPU; longer ones later on spare
 * prefill the merges. They hold 256 keys up to position 1,024, 512 up to 4,096, 1,024 up to 32,768
 * and 2,048 from there. */
constexpr int MAX_SEGMENT_KEYS = 2048;

__host__ DEVICE int segment_of(int position) {
    return position < 1024    ? position / MIN_SEGMENT_KEYS
           : position < 4096  ? 2 + position / 512
           : position < 32768 ? 6 + position / 1024
                              : 22 + position / MAX_SEGMENT_KEYS;
}

__host__ DEVICE int segment_start(int segment) {
    return segment < 4    ? segment * MIN_SEGMENT_KEYS
           : segment < 10 ? (segment - 2) * 512
           : segment < 38 ? (segment - 6) * 1024
                          : (segment - 22) * MAX_SEGMENT_KEYS;
}

DEVICE bool starts_segment(int tile) {
    int key = tile * TILE_KEYS;
    int length = key < 1024    ? MIN_SEGMENT_KEYS
                 : key < 4096  ? 512
                 : key < 32768 ? 1024
                               : MAX_SEGMENT_KEYS;
    return (key & (length - 1)) == 0;
}

DEVICE int first_visible_key(int position, int window) {
    return window > 0 ? max(0, position - window + 1) : 0;
}

/* What one query row may see. */
struct row_view {
    int first_key;
    int last_key;
    const float *bias; /* by key; optional */
};

DEVICE row_view view_of(const attention_mask &mask, int span_index, int head, int position) {
    row_view view = {first_visible_key(position, mask.window), position, nullptr};
    if (mask.bias != nullptr) {
        size_t line = (size_t)span_index * mask.n_bias_heads + (mask.n_bias_heads > 1 ? head : 0);
        view.bias = mask.bias + line * mask.bias_stride;
    }
    return view;
}

/* Turns a dot product into an exponent of 2. */
DEVICE float score_scale(const attention_problem &p) {
    return __fmul_rn(LOG2_E, p.scale);
}

/* An additive mask scales the scores as it is added, and then leaves softmax_tile a scale of 1:
 * its fused multiply-add would magnify the rounding of a maximum such as -1e30. */
DEVICE float scale_after_mask(const attention_mask &mask, float scale) {
    return mask.bias != nullptr ? 1.0F : scale;
}

/* Masks one half's scores of N fragments that begin at `first_key`. */
template <int N>
DEVICE void mask_scores(float (&scores)[N][4], int half, int first_key, const row_view &view,
                        float scale) {
    int own_key = first_key + threadIdx.x % QUAD_LANES * 2;
    int lowest = view.first_key - own_key;
    int highest = view.last_key - own_key;
    if (view.bias != nullptr) {
#pragma unroll
        for (int j = 0; j < 2 * N; j++) {
            int offset = j / 2 * 8 + j % 2;
            float &score = scores[j / 2][2 * half + j % 2];
            float bias = offset <= highest ? view.bias[own_key + offset] : 0.0F;
            score = __fmaf_rn(score, scale, __fmul_rn(bias, LOG2_E));
        }
    }
    auto hide = [&](auto is_hidden) {
#pragma unroll
        for (int j = 0; j < 2 * N; j++) {
            if (is_hidden(j / 2 * 8 + j % 2)) {
                scores[j / 2][2 * half + j % 2] = -INFINITY;
            }
        }
    };
    hide([=](int offset) { return offset > highest; });
    if (lowest > 0) {
        hide([=](int offset) { return offset < lowest; });
    }
}

/* A row's running maximum, as an exponent of 2, and its sum. Within a segment each lane of the
 * row's quad sums its own keys. */
struct row_state {
    float max = -INFINITY;
    float sum = 0.0F;
};

/* Replaces one half's scores by their weights. Returns the factor for the values summed so far. */
DEVICE float softmax_tile(float (&scores)[TILE_FRAGMENTS][4], int half, float scale,
                          row_state &state) {
    float largest[2] = {scores[0][2 * half], scores[0][2 * half + 1]};
#pragma unroll
    for (int j = 1; j < TILE_FRAGMENTS; j++) {
        largest[0] = fmaxf(largest[0], scores[j][2 * half]);
        largest[1] = fmaxf(largest[1], scores[j][2 * half + 1]);
    }
    float tile_max = lanes_max(fmaxf(largest[0], largest[1]), QUAD_LANES);
    float maximum = fmaxf(state.max, __fmul_rn(tile_max, scale));
    float shift = finite_shift(maximum);
    float factor = fast_exp2(__fsub_rn(state.max, shift));
    float sums[2] = {__fmul_rn(state.sum, factor), 0.0F};
#pragma unroll
    for (int j = 0; j < 2 * TILE_FRAGMENTS; j++) {
        float &score = scores[j / 2][2 * half + j % 2];
        score = fast_exp2(__fmaf_rn(score, scale, -shift));
        sums[j % 2] = __fadd_rn(sums[j % 2], score);
    }
    state = {maximum, __fadd_rn(sums[0], sums[1])};
    return factor;
}

template <int N> DEVICE void scale_values(float (&values)[N][4], int half, float factor) {
#pragma unroll
    for (int j = 0; j < N; j++) {
        values[j][2 * half] = __fmul_rn(values[j][2 * half], factor);
        values[j][2 * half + 1] = __fmul_rn(values[j][2 * half + 1], factor);
    }
}

/* Rounds the weights into the A operands of P V. */
template <class T>
DEVICE void pack_weights(const float (&scores)[TILE_FRAGMENTS][4],
                         uint32_t (&weights)[TILE_STEPS][4]) {
#pragma unroll
    for (int j = 0; j < TILE_FRAGMENTS; j++) {
        weights[j / 2][j % 2 * 2] = pack_pair<T>(scores[j][0], scores[j][1]);
        weights[j / 2][j % 2 * 2 + 1] = pack_pair<T>(scores[j][2], scores[j][3]);
    }
}

DEVICE row_state close_segment(row_state state) {
    return {state.max, lanes_sum(state.sum, QUAD_LANES)};
}

struct merge_factors {
    float of_total;
    float of_segment;

    DEVICE float apply(float total, float segment) const {
        return __fmaf_rn(total, of_total, __fmul_rn(segment, of_segment));
    }
};

/* Takes a closed segment into `total`, and says how to do the same to the values. */
DEVICE merge_factors merge_segment(row_state &total, row_state segment) {
    float maximum = fmaxf(total.max, segment.max);
    float shift = finite_shift(maximum);
    merge_factors factors = {fast_exp2(__fsub_rn(total.max, shift)),
                             fast_exp2(__fsub_rn(segment.max, shift))};
    total = {maximum, factors.apply(total.sum, segment.sum)};
    return factors;
}

/* A sink is one more segment, of one key whose value is zero. */
DEVICE float output_factor(const attention_problem &p, row_state total, int head) {
    float kept = 1.0F;
    if (p.sinks != nullptr) {
        kept =
            merge_segment(total, {fminf(__fmul_rn(p.sinks[head], LOG2_E), FLT_MAX), 1.0F}).of_total;
    }
    return total.sum > 0.0F ? __fmul_rn(kept, __frcp_rn(total.sum)) : 0.0F;
}

/* Where a head's partial results start, counted in segments. */
DEVICE size_t first_partial(const attention_problem &p, int span_index, int head) {
    return ((size_t)span_index * p.heads.n_query + head) * p.plan.max_segments;
}

template <class T, int N> DEVICE packed<T, N> fetch_gates(const attention_problem &p, size_t at) {
    return p.gate != nullptr ? load_packed<N>((const T *)p.gate + at) : packed<T, N>{};
}

/* Writes N summed values from element `at` of the output on. */
template <class T, int N>
DEVICE void store_output(const attention_problem &p, size_t at, floats<N> values, float factor,
                         const packed<T, N> &gates) {
    scale_floats(values, factor);
    if (p.gate != nullptr) {
#pragma unroll
        for (int i = 0; i < N; i++) {
            values.at[i] = __fmul_rn(values.at[i], sigmoid(widen(gates).at[i]));
        }
    }
    store_floats((T *)p.out + at, values);
}

#endif
