/* The softmax's arithmetic, which the sampler and the standalone kernels share. */
#ifndef GANNET_KERNELS_CUDA_SAMPLE_SOFTMAX_MATH_CUH
#define GANNET_KERNELS_CUDA_SAMPLE_SOFTMAX_MATH_CUH

#include "kernels/cuda/ptx/cluster.cuh"

DEVICE float fast_exp(float x) {
    return fast_exp2(x * LOG2_E);
}

/* Some values' maximum, and their sum of exp(value - maximum). A NaN or +inf makes the sum NaN. */
struct normalizer {
    float max;
    float sum;

    static DEVICE normalizer empty() {
        return {-INFINITY, 0.0F};
    }

    template <int N> DEVICE void add(const floats<N> &values) {
        float largest = max;
#pragma unroll
        for (int i = 0; i < N; i++) {
            largest = fmaxf(largest, values.at[i]);
        }
        float shift = finite_shift(largest);
        sum *= fast_exp(max - shift);
        max = largest;
#pragma unroll
        for (int i = 0; i < N; i++) {
            sum += fast_exp(values.at[i] - shift);
        }
    }

    /* Commutative bit for bit. */
    static DEVICE normalizer merge(normalizer a, normalizer b) {
        float largest = fmaxf(a.max, b.max);
        float shift = finite_shift(largest);
        return {largest, __fadd_rn(__fmul_rn(a.sum, fast_exp(a.max - shift)),
                                   __fmul_rn(b.sum, fast_exp(b.max - shift)))};
    }

    /* A wholly masked row gives 0, so that its probabilities are zeros. */
    DEVICE float inverse_sum() const {
        return sum == 0.0F ? 0.0F : __frcp_rn(sum);
    }

    DEVICE float log_sum() const {
        return sum == 0.0F ? 0.0F : logf(sum);
    }
};

/* Turns values into probabilities, or their logs, once the whole row's normalizer is known. */
struct softmax_output {
    float shift;
    float scale; /* the inverse of the sum, or its log */
    bool is_log;

    softmax_output() = default;

    DEVICE softmax_output(normalizer row, bool wants_log)
        : shift(finite_shift(row.max)), scale(wants_log ? row.log_sum() : row.inverse_sum()),
          is_log(wants_log) {
    }

    DEVICE float of(float value) const {
        return is_log ? value - shift - scale : fast_exp(value - shift) * scale;
    }

    template <int N> DEVICE floats<N> of(floats<N> values) const {
        auto apply = [&](softmax_output known) {
#pragma unroll
            for (float &value : values.at) {
                value = known.of(value);
            }
        };
        softmax_output known = *this; /* so that there is one branch, not a choice for each value */
        if (is_log) {
            known.is_log = true;
            apply(known);
        } else {
            known.is_log = false;
            apply(known);
        }
        return values;
    }
};

#endif
