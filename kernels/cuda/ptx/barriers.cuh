/* Thin wrappers of mbarriers, named barriers and fences. Those for clusters, TMA and the async
 * proxy compile only where HOPPER_CODE is 1. Barriers and tiles are given by their shared-memory
 * addresses. */
#ifndef GANNET_KERNELS_CUDA_PTX_BARRIERS_CUH
#define GANNET_KERNELS_CUDA_PTX_BARRIERS_CUH

#include "kernels/cuda/ptx/mma.cuh"

constexpr int WARPGROUP_THREADS = 128;
constexpr int WARPGROUP_ROWS = 64;
constexpr int SWIZZLE_ALIGNMENT = 1024; /* of a tile that wgmma or TMA uses */

DEVICE void barrier_init(uint32_t barrier, int n_arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(n_arrivals) : "memory");
}

/* Lets the cluster's blocks see new barriers after a cluster::announce(), with no full fence. */
DEVICE void publish_barriers() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

DEVICE void barrier_arrive(uint32_t barrier) {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(barrier) : "memory");
}

/* Arrives at the same barrier in a block of the cluster. */
DEVICE void barrier_arrive_in_block(uint32_t barrier, int rank) {
    asm volatile("{\n"
                 ".reg .b32 remote;\n"
                 "mapa.shared::cluster.u32 remote, %0, %1;\n"
                 "mbarrier.arrive.shared::cluster.b64 _, [remote];\n"
                 "}" ::"r"(barrier),
                 "r"(rank)
                 : "memory");
}

/* Arrives, and makes the phase wait for this many bytes from TMA too. */
DEVICE void barrier_expect(uint32_t barrier, int n_bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(n_bytes)
                 : "memory");
}

/* Arrives once this thread's earlier copy_chunk calls have landed. */
DEVICE void barrier_arrive_after_copies(uint32_t barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

/* Waits for the end of the phase with this parity. On a new barrier, parity 1 passes at once. */
DEVICE void barrier_wait(uint32_t barrier, unsigned parity) {
#if HOPPER_CODE
#define WAIT "try_wait"
#else
#define WAIT "test_wait"
#endif
    asm volatile("{\n"
                 ".reg .pred done;\n"
                 "retry:\n"
                 "mbarrier." WAIT ".parity.shared.b64 done, [%0], %1;\n"
                 "@!done bra retry;\n"
                 "}" ::"r"(barrier),
                 "r"(parity)
                 : "memory");
#undef WAIT
}

/* As barrier_wait, but it only asks. */
DEVICE bool barrier_test(uint32_t barrier, unsigned parity) {
    uint32_t has_ended;
    asm volatile("{\n"
                 ".reg .pred done;\n"
                 "mbarrier.test_wait.parity.shared.b64 done, [%1], %2;\n"
                 "selp.u32 %0, 1, 0, done;\n"
                 "}"
                 : "=r"(has_ended)
                 : "r"(barrier), "r"(parity)
                 : "memory");
    return has_ended != 0;
}

/* Stores four values at an address of block `rank`, and counts their bytes on its barrier. */
DEVICE void send_to_block(uint32_t to, const float (&values)[4], uint32_t barrier, int rank) {
    asm volatile("{ .reg .b32 to, barrier;"
                 "mapa.shared::cluster.u32 to, %0, %2;"
                 "mapa.shared::cluster.u32 barrier, %1, %2;"
                 "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
                 " [to], {%3, %4, %5, %6}, [barrier]; }" ::"r"(to),
                 "r"(barrier), "r"(rank), "f"(values[0]), "f"(values[1]), "f"(values[2]),
                 "f"(values[3])
                 : "memory");
}

DEVICE void named_barrier_sync(int name, int n_threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(n_threads) : "memory");
}

DEVICE void named_barrier_arrive(int name, int n_threads) {
    asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(n_threads) : "memory");
}

/* The reverse of ldmatrix, for two 8 x 8 matrices. Lanes 0 to 15 give the rows' addresses. */
DEVICE void store_matrices(uint32_t row, uint32_t upper, uint32_t lower) {
    asm volatile("stmatrix.sync.aligned.m8n8.x2.shared.b16 [%0], {%1,%2};" ::"r"(row), "r"(upper),
                 "r"(lower)
                 : "memory");
}

/* Orders this thread's earlier generic-proxy accesses to shared memory (loads, stores, ldmatrix,
 * cp.async) before later ones by wgmma or TMA. A read needs it too, before TMA may overwrite what
 * it read. The other way needs no fence, once the asynchronous operation's end has been awaited. */
DEVICE void fence_async_proxy() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

#endif
