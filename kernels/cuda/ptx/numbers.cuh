/* Element conversion, vector access and warp reductions, for device code. */
#ifndef GANNET_KERNELS_CUDA_PTX_NUMBERS_CUH
#define GANNET_KERNELS_CUDA_PTX_NUMBERS_CUH

#include <cfloat>
#include <cmath>
#include <type_traits>

#include "kernels/cuda/runtime/launch.cuh"

#define DEVICE __device__ __forceinline__

constexpr int WARP_LANES = 32;
constexpr unsigned ALL_LANES = 0xffffffffU;
constexpr float LOG2_E = 1.4426950408889634F;
constexpr float LN_2 = 0.6931471805599453F;

template <class T> constexpr bool is_half = std::is_same_v<T, __half>;

/* Kernels that the public library shares read their records through this, and the library overloads
 * it for its own structs. */
template <class Record> DEVICE const Record &translate(const Record &record) {
    return record;
}

/* For a record that L1 may hold in an earlier version. */
template <class Record> DEVICE Record load_past_l1(const Record *from) {
    static_assert(alignof(Record) == sizeof(int4));
    int4 words[sizeof(Record) / sizeof(int4)];
#pragma unroll
    for (unsigned i = 0; i < sizeof(Record) / sizeof(int4); i++) {
        words[i] = __ldcg((const int4 *)from + i);
    }
    Record record;
    memcpy(&record, words, sizeof record);
    return record;
}

/* Rounds two floats into one word, `low` at the lower address. */
template <class T> DEVICE uint32_t pack_pair(float low, float high) {
    uint32_t word;
    if constexpr (is_half<T>) {
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    } else {
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    }
    return word;
}

template <class T> DEVICE float2 unpack_pair(uint32_t word) {
    if constexpr (is_half<T>) {
        return __half22float2(*reinterpret_cast<__half2 *>(&word));
    } else {
        return make_float2(__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000U));
    }
}

template <class T> using pair_of_type = std::conditional_t<is_half<T>, __half2, __nv_bfloat162>;

template <class T> DEVICE uint32_t multiply_pairs(uint32_t a, uint32_t b) {
    auto product = __hmul2_rn(*(pair_of_type<T> *)&a, *(pair_of_type<T> *)&b);
    return *reinterpret_cast<uint32_t *>(&product);
}

template <class T> DEVICE uint32_t multiply_add_pairs(uint32_t a, uint32_t b, uint32_t c) {
    auto sum = __hfma2(*(pair_of_type<T> *)&a, *(pair_of_type<T> *)&b, *(pair_of_type<T> *)&c);
    return *reinterpret_cast<uint32_t *>(&sum);
}

/* word & mask | bits, which the compiler would make two instructions if both are constants. */
DEVICE uint32_t mask_and_set(uint32_t word, uint32_t mask, uint32_t bits) {
    uint32_t result;
    asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(word), "r"(mask), "r"(bits));
    return result;
}

/* N elements as they lie in memory, moved with one access. */
template <class T, int N> struct alignas(sizeof(T) * N) packed {
    uint32_t words[sizeof(T) * N / sizeof(uint32_t)];
};

template <class T> struct packed<T, 1> { T element; };

template <int N> struct floats { float at[N]; };

template <class T, int N> DEVICE floats<N> widen(const packed<T, N> &bits) {
    floats<N> values;
    if constexpr (N == 1) {
        values.at[0] = (float)bits.element;
    } else if constexpr (std::is_same_v<T, float>) {
#pragma unroll
        for (int i = 0; i < N; i++) {
            values.at[i] = __uint_as_float(bits.words[i]);
        }
    } else {
#pragma unroll
        for (int i = 0; i < N; i += 2) {
            float2 pair = unpack_pair<T>(bits.words[i / 2]);
            values.at[i] = pair.x;
            values.at[i + 1] = pair.y;
        }
    }
    return values;
}

template <class T, int N> DEVICE packed<T, N> narrow(const floats<N> &values) {
    packed<T, N> bits;
    if constexpr (N == 1) {
        bits.element = (T)values.at[0];
    } else if constexpr (std::is_same_v<T, float>) {
#pragma unroll
        for (int i = 0; i < N; i++) {
            bits.words[i] = __float_as_uint(values.at[i]);
        }
    } else {
#pragma unroll
        for (int i = 0; i < N; i += 2) {
            bits.words[i / 2] = pack_pair<T>(values.at[i], values.at[i + 1]);
        }
    }
    return bits;
}

template <int N, class T> DEVICE packed<T, N> load_packed(const T *from) {
    return *reinterpret_cast<const packed<T, N> *>(from);
}

template <int N, class T> DEVICE floats<N> load_floats(const T *from) {
    return widen(load_packed<N>(from));
}

template <int N, class T> DEVICE void store_floats(T *to, const floats<N> &values) {
    *reinterpret_cast<packed<T, N> *>(to) = narrow<T>(values);
}

template <int N> DEVICE void scale_floats(floats<N> &values, float factor) {
#pragma unroll
    for (int i = 0; i < N; i++) {
        values.at[i] = __fmul_rn(values.at[i], factor);
    }
}

template <int N> DEVICE void add_floats(floats<N> &values, const floats<N> &addend) {
#pragma unroll
    for (int i = 0; i < N; i++) {
        values.at[i] = __fadd_rn(values.at[i], addend.at[i]);
    }
}

/* Adds N elements of an optional vector. */
template <int N, class T> DEVICE void add_optional(floats<N> &values, const T *vector, size_t at) {
    if (vector != nullptr) {
        add_floats(values, load_floats<N>(vector + at));
    }
}

/* One special-function instruction: exactly 1 at 0, and 0 at -inf. */
DEVICE float fast_exp2(float x) {
    float y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

DEVICE float sigmoid(float x) {
    return __fdividef(1.0F, __fadd_rn(1.0F, fast_exp2(__fmul_rn(x, -LOG2_E))));
}

/* What to subtract before exp: the maximum, or 0 while all is masked, as -inf - -inf is NaN. */
DEVICE float finite_shift(float maximum) {
    return maximum == -INFINITY ? 0.0F : maximum;
}

/* Merges across aligned runs of `n_lanes`, a power of two. If `merge` is commutative, every lane
 * gets the same bits. The whole warp calls it. */
template <class Value, class Merge>
DEVICE Value lanes_reduce(Value value, int n_lanes, Merge merge) {
    constexpr int N_WORDS = sizeof(Value) / sizeof(uint32_t);
#pragma unroll
    for (int distance = 1; distance < n_lanes; distance *= 2) {
        uint32_t words[N_WORDS];
        memcpy(words, &value, sizeof value);
#pragma unroll
        for (int i = 0; i < N_WORDS; i++) {
            words[i] = __shfl_xor_sync(ALL_LANES, words[i], distance);
        }
        Value other;
        memcpy(&other, words, sizeof other);
        value = merge(value, other);
    }
    return value;
}

DEVICE float lanes_sum(float value, int n_lanes) {
    return lanes_reduce(value, n_lanes, [](float a, float b) { return __fadd_rn(a, b); });
}

/* The sum over this lane and those below it. */
DEVICE int lanes_running_sum(int value) {
#pragma unroll
    for (unsigned distance = 1; distance < WARP_LANES; distance *= 2) {
        int below = __shfl_up_sync(ALL_LANES, value, distance);
        value += threadIdx.x % WARP_LANES >= distance ? below : 0;
    }
    return value;
}

DEVICE float lanes_max(float value, int n_lanes) {
    return lanes_reduce(value, n_lanes, [](float a, float b) { return fmaxf(a, b); });
}

#endif
