/* Blocks that work together, and reductions over all their threads. */
#ifndef GANNET_KERNELS_CUDA_PTX_CLUSTER_CUH
#define GANNET_KERNELS_CUDA_PTX_CLUSTER_CUH

#include "kernels/cuda/ptx/numbers.cuh"

/* The blocks of a cluster, or one block where there are no clusters. */
struct cluster {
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

    /* Which cluster this is, along the grid's first axis. */
    static DEVICE unsigned index() {
#if HOPPER_CODE
        return __clusterIdx().x;
#else
        return blockIdx.x;
#endif
    }

    /* The same shared variable in another block, which must have started and not ended. */
    template <class Value> static DEVICE Value *in_block(Value *own, [[maybe_unused]] int rank) {
#if HOPPER_CODE
        return n_blocks() > 1 ? (Value *)__cluster_map_shared_rank(own, rank) : own;
#else
        return own;
#endif
    }

    /* A barrier in two halves: either of these two, and then await_all. The first only shows that
     * the block has started; the second also that its accesses to the others are done. */
    static DEVICE void announce() {
#if HOPPER_CODE
        if (n_blocks() > 1) {
            __cluster_barrier_arrive_relaxed();
        }
#endif
    }

    static DEVICE void take_leave() {
#if HOPPER_CODE
        if (n_blocks() > 1) {
            __cluster_barrier_arrive();
        }
#endif
    }

    static DEVICE void await_all() {
#if HOPPER_CODE
        if (n_blocks() > 1) {
            __cluster_barrier_wait();
        }
#endif
    }

    static DEVICE void sync() {
#if HOPPER_CODE
        if (n_blocks() > 1) {
            __cluster_barrier_arrive();
            __cluster_barrier_wait();
            return;
        }
#endif
        __syncthreads();
    }
};

/* Merges a value from every thread of the cluster, by one fixed tree and with one barrier, and
 * gives all of them the result. `slots` is shared memory for one value per warp of the cluster,
 * which nobody may write again before the cluster's next barrier. */
template <class Value, class Merge>
DEVICE Value cluster_reduce(Value value, Value identity, Value *slots, Merge merge) {
    const int lane = threadIdx.x % WARP_LANES;
    const int block_warps = blockDim.x / WARP_LANES;
    value = lanes_reduce(value, WARP_LANES, merge);
    if (lane < cluster::n_blocks()) {
        cluster::in_block(slots, lane)[cluster::rank() * block_warps + threadIdx.x / WARP_LANES] =
            value;
    }
    cluster::sync();
    value = identity;
    for (int i = lane; i < cluster::n_blocks() * block_warps; i += WARP_LANES) {
        value = merge(value, slots[i]);
    }
    return lanes_reduce(value, WARP_LANES, merge);
}

#endif
