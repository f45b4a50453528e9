/* The softmax's normalizer, and reductions over all the threads that hold one row. */
#ifndef GANNET_KERNELS_CUDA_SOFTMAX_MATH_CUH
#define GANNET_KERNELS_CUDA_SOFTMAX_MATH_CUH

#include "kernels/cuda/numbers.cuh"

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

/* The blocks of a cluster, or one block where there are no clusters. */
struct team {
    static DEVICE int n_blocks() {
#if HOPPER_CODE
        return __clusterSizeInBlocks();
#else
        return 1;
#endif
    }

    static DEVICE int rank() {
#if HOPPER_CODE
        return __clusterRelativeBlockRank();
#else
        return 0;
#endif
    }

    /* The same shared variable in another block, which must have started and not ended. */
    template <class Value> static DEVICE Value *in_block(Value *own, [[maybe_unused]] int rank) {
#if HOPPER_CODE
        return (Value *)__cluster_map_shared_rank(own, rank);
#else
        return own;
#endif
    }

    /* The two halves of a barrier that shows all blocks to have started. */
    static DEVICE void announce() {
#if HOPPER_CODE
        __cluster_barrier_arrive_relaxed();
#endif
    }

    static DEVICE void await_all() {
#if HOPPER_CODE
        __cluster_barrier_wait();
#endif
    }

    static DEVICE void sync() {
#if HOPPER_CODE
        __cluster_barrier_arrive();
        __cluster_barrier_wait();
#else
        __syncthreads();
#endif
    }
};

/* Merges a value from every thread of the team, by one fixed tree and with one barrier, and gives
 * all of them the result. `slots` is shared memory for one value per warp of the team, which nobody
 * may write again before the team's next barrier. */
template <class Value, class Merge>
DEVICE Value team_reduce(Value value, Value identity, Value *slots, Merge merge) {
    const int lane = threadIdx.x % WARP_LANES;
    const int block_warps = blockDim.x / WARP_LANES;
    value = lanes_reduce(value, WARP_LANES, merge);
    if (lane < team::n_blocks()) {
        team::in_block(slots, lane)[team::rank() * block_warps + threadIdx.x / WARP_LANES] = value;
    }
    team::sync();
    value = identity;
    for (int i = lane; i < team::n_blocks() * block_warps; i += WARP_LANES) {
        value = merge(value, slots[i]);
    }
    return lanes_reduce(value, WARP_LANES, merge);
}

#endif
