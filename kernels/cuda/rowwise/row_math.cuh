/* The arithmetic between the GEMMs. Epilogues and the kernels that stand alone both take it from
 * here, with the rounding spelled out, so that they agree bit for bit. */
#ifndef GANNET_KERNELS_CUDA_ROWWISE_ROW_MATH_CUH
#define GANNET_KERNELS_CUDA_ROWWISE_ROW_MATH_CUH

#include "kernels/cuda/ptx/numbers.cuh"
#include "kernels/cuda/rowwise/rows.cuh"

using row_floats = floats<ROW_VECTOR>;

DEVICE float silu_gate(float gate, float up) {
    return __fmul_rn(__fmul_rn(gate, sigmoid(gate)), up);
}

/* 0.5 * (1 + tanh(u)) is sigmoid(2u). */
DEVICE float gelu_tanh(float x) {
    constexpr float TWICE_SQRT_2_OVER_PI = 1.5957691216057308F;
    constexpr float CUBIC = 0.044715F;
    float inner = __fmaf_rn(__fmul_rn(CUBIC, __fmul_rn(x, x)), x, x);
    return __fmul_rn(x, sigmoid(__fmul_rn(TWICE_SQRT_2_OVER_PI, inner)));
}

/* Any gated activation of weights.h. */
DEVICE float gated(enum activation activation, float gate, float up) {
    constexpr float LIMIT = 7.0F;
    constexpr float SLOPE = 1.702F;
    if (activation == ACTIVATION_GELU_GATE) {
        return __fmul_rn(gelu_tanh(gate), up);
    }
    if (activation == ACTIVATION_CLAMPED_GATE) {
        gate = gate > LIMIT ? LIMIT : gate;
        up = fabsf(up) > LIMIT ? copysignf(LIMIT, up) : up;
        return __fmul_rn(__fmul_rn(gate, sigmoid(__fmul_rn(gate, SLOPE))), __fadd_rn(up, 1.0F));
    }
    return silu_gate(gate, up);
}

DEVICE float query_factor(query_scaling scaling, int position) {
    return __fmaf_rn(scaling.beta, __logf((float)(1 + position / scaling.period)), 1.0F);
}

/* Turns an element of a head's lower half and its partner by (cosine, sine). */
DEVICE void rope_turn(float &low, float &high, float2 turn) {
    float turned_low = __fmaf_rn(low, turn.x, -__fmul_rn(high, turn.y));
    high = __fmaf_rn(high, turn.x, __fmul_rn(low, turn.y));
    low = turned_low;
}

/* One row's norm, by the first NORM_THREADS threads of a block, with one reduction tree. An
 * RMSNorm of the usual widths keeps the row in registers; otherwise later passes find it in L1. */
constexpr int NORM_THREADS = 128;

template <class T> struct row_norm {
    static constexpr int IN_FLIGHT = 6;
    static constexpr int STRIDE = NORM_THREADS * ROW_VECTOR;
    static constexpr int N_WARPS = NORM_THREADS / WARP_LANES;
    using bits = packed<T, ROW_VECTOR>;

    const norm_weights &weights;
    int width;
    bits first_scales[IN_FLIGHT];

    /* Reads only weights, so it may come before await_previous_kernel(). */
    DEVICE row_norm(const norm_weights &norm, int row_width) : weights(norm), width(row_width) {
        fetch(first_scales, (const T *)weights.scale, threadIdx.x * ROW_VECTOR);
    }

    DEVICE row_floats factors_of(const bits &scales) const {
        row_floats factors = widen(scales);
#pragma unroll
        for (float &factor : factors.at) {
            factor = __fadd_rn(factor, weights.offset);
        }
        return factors;
    }

    DEVICE void fetch(bits (&vectors)[IN_FLIGHT], const T *from, int first) const {
#pragma unroll
        for (int j = 0, column = first; j < IN_FLIGHT; j++, column += STRIDE) {
            vectors[j] = column < width ? *(const bits *)(from + column) : bits{};
        }
    }

    template <bool IS_SQUARED> static DEVICE float sum_of(const row_floats &values) {
        float sum = 0.0F;
#pragma unroll
        for (float value : values.at) {
            sum = __fmaf_rn(value, IS_SQUARED ? value : 1.0F, sum);
        }
        return sum;
    }

    static DEVICE row_floats centred(const bits &vector, float centre) {
        row_floats values = widen(vector);
#pragma unroll
        for (float &value : values.at) {
            value = __fsub_rn(value, centre);
        }
        return values;
    }

    static DEVICE row_floats scaled(row_floats values, float inverse, const row_floats &factors) {
#pragma unroll
        for (int i = 0; i < ROW_VECTOR; i++) {
            values.at[i] = __fmul_rn(__fmul_rn(values.at[i], inverse), factors.at[i]);
        }
        return values;
    }

    /* From each thread's sum. */
    template <bool IS_SQUARED> DEVICE float mean_of(float sum) const {
        __shared__ float warp_sums[N_WARPS];
        sum = lanes_sum(sum, WARP_LANES);
        if (threadIdx.x % WARP_LANES == 0) {
            warp_sums[threadIdx.x / WARP_LANES] = sum;
        }
        sync();
        sum =
            __fadd_rn(__fadd_rn(warp_sums[0], warp_sums[1]), __fadd_rn(warp_sums[2], warp_sums[3]));
        return __fdividef(sum, (float)width);
    }

    /* The mean of x - centre, or of its square. */
    template <bool IS_SQUARED> DEVICE float mean(const T *x, float centre) const {
        float sum = 0.0F;
        for (int first = threadIdx.x * ROW_VECTOR; first < width; first += IN_FLIGHT * STRIDE) {
            bits vectors[IN_FLIGHT];
            fetch(vectors, x, first);
#pragma unroll
            for (int j = 0; j < IN_FLIGHT && first + j * STRIDE < width; j++) {
                sum = __fadd_rn(sum, sum_of<IS_SQUARED>(centred(vectors[j], centre)));
            }
        }
        return mean_of<IS_SQUARED>(sum);
    }

    /* Also needed between two rows. */
    static DEVICE void sync() {
        asm volatile("bar.sync 1, %0;" ::"n"(NORM_THREADS) : "memory");
    }

    /* Writes the vector that starts at each column to place(column). */
    template <class Place> DEVICE void run(const T *x, Place place) const {
        each_vector(
            x, [&](int column, const row_floats &values) { store_floats(place(column), values); });
    }

    template <class Visit> DEVICE void each_vector(const T *x, Visit visit) const {
        if (weights.shift == nullptr && width <= IN_FLIGHT * STRIDE) {
            each_held_vector(x, visit);
            return;
        }
        float centre = weights.shift != nullptr ? mean<false>(x, 0.0F) : 0.0F;
        float inverse = rsqrtf(__fadd_rn(mean<true>(x, centre), weights.epsilon));
        for (int first = threadIdx.x * ROW_VECTOR; first < width; first += IN_FLIGHT * STRIDE) {
            bits vectors[IN_FLIGHT];
            bits scales[IN_FLIGHT];
            fetch(vectors, x, first);
            fetch(scales, (const T *)weights.scale, first);
#pragma unroll
            for (int j = 0, column = first; j < IN_FLIGHT && column < width;
                 j++, column += STRIDE) {
                row_floats values =
                    scaled(centred(vectors[j], centre), inverse, factors_of(scales[j]));
                add_optional(values, (const T *)weights.shift, column);
                visit(column, values);
            }
        }
    }

    /* Vectors go in pairs, whose chains overlap. Those past the end are zeros. */
    template <class Visit> DEVICE void each_held_vector(const T *x, Visit visit) const {
        bits vectors[IN_FLIGHT];
        fetch(vectors, x, threadIdx.x * ROW_VECTOR);
        float sum = 0.0F;
#pragma unroll
        for (int j = 0; j < IN_FLIGHT && j * STRIDE < width; j += 2) {
            sum = __fadd_rn(__fadd_rn(sum, sum_of<true>(widen(vectors[j]))),
                            sum_of<true>(widen(vectors[j + 1])));
        }
        const float inverse = rsqrtf(__fadd_rn(mean_of<true>(sum), weights.epsilon));
#pragma unroll
        for (int j = 0, column = threadIdx.x * ROW_VECTOR; j < IN_FLIGHT && column < width;
             j++, column += STRIDE) {
            visit(column, scaled(widen(vectors[j]), inverse, factors_of(first_scales[j])));
        }
    }
};

#endif
