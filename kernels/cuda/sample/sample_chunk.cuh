/* A row of logits as the sampler's cluster holds it, and the order of its tokens. */
#ifndef GANNET_KERNELS_CUDA_SAMPLE_SAMPLE_CHUNK_CUH
#define GANNET_KERNELS_CUDA_SAMPLE_SAMPLE_CHUNK_CUH

#include "kernels/cuda/sample/softmax_math.cuh"

constexpr int N_THREADS = 512;
constexpr int CLUSTER_BLOCKS = 8;
constexpr int VECTOR = 4;
constexpr int DIGIT_BITS = 8;
constexpr int N_DIGITS = 1 << DIGIT_BITS;
constexpr uint32_t LAST_TOKEN = UINT32_MAX;

/* A place in the order of tokens: by value, ties going to the lowest id. */
struct ranked {
    float value;
    uint32_t token;

    static DEVICE ranked lowest() {
        return {-INFINITY, LAST_TOKEN};
    }

    DEVICE bool is_above(ranked other) const {
        return (value > other.value) | ((value == other.value) & (token < other.token));
    }

    static DEVICE ranked best(ranked a, ranked b) {
        return a.is_above(b) ? a : b;
    }

    /* The same order as an integer. Adding zero makes -0 into +0. */
    DEVICE uint64_t key() const {
        uint32_t bits = __float_as_uint(value + 0.0F);
        return (uint64_t)(bits ^ ((int32_t)bits >> 31 | 0x80000000U)) << 32 | ~token;
    }

    /* A key below that of -inf gives NaN, which is above nothing and so is no floor. */
    static DEVICE ranked of_key(uint64_t key) {
        uint32_t bits = key >> 32;
        return {__uint_as_float(bits ^ ((int32_t)~bits >> 31 | 0x80000000U)), ~(uint32_t)key};
    }
};

struct cluster_memory {
    float4 slots[2][CLUSTER_BLOCKS * N_THREADS / WARP_LANES];
    int block_counts[2][N_DIGITS];
    int team_counts[N_DIGITS];
};

/* One block's part of a row. Outside the penalties and biases, a thread touches only its own
 * values, so passes need no barrier between them. */
struct chunk {
    cluster_memory &shared;
    const float *logits; /* from the chunk's first token, as `values` is */
    float *values;
    int first_token;
    int n_tokens;
    int n_reductions = 0;

    /* Tokens past the end read as -inf. */
    DEVICE floats<VECTOR> raw_at(int at) const {
        floats<VECTOR> vector = {};
        if (at < n_tokens) {
            vector = load_floats<VECTOR>(logits + at);
        }
#pragma unroll
        for (int i = 0; i < VECTOR; i++) {
            vector.at[i] = at + i < n_tokens ? vector.at[i] : -INFINITY;
        }
        return vector;
    }

    /* Visits this thread's vectors, with their first tokens, from the lowest id up. */
    template <bool IS_RAW = false, class Visit> DEVICE void each_vector(Visit visit) const {
#pragma unroll 2
        for (int at = threadIdx.x * VECTOR; at < n_tokens; at += N_THREADS * VECTOR) {
            visit(IS_RAW ? raw_at(at) : load_floats<VECTOR>(values + at),
                  (uint32_t)(first_token + at));
        }
    }

    template <bool IS_RAW = false, class Visit> DEVICE void each(Visit visit) const {
        each_vector<IS_RAW>([&](const floats<VECTOR> &vector, uint32_t first) {
#pragma unroll
            for (int i = 0; i < VECTOR; i++) {
                visit(ranked{vector.at[i], first + i});
            }
        });
    }

    DEVICE float *find(int32_t token) const {
        return (unsigned)(token - first_token) < (unsigned)n_tokens ? values + token - first_token
                                                                    : nullptr;
    }

    template <class Value, class Merge>
    DEVICE Value reduce(Value value, Value identity, Merge merge) {
        static_assert(sizeof(Value) <= sizeof(float4), "a slot holds it");
        return cluster_reduce(value, identity, (Value *)shared.slots[n_reductions++ % 2], merge);
    }
};

#endif
