/* Thin wrappers of Hopper's own instructions: mbarriers, named barriers and wgmma. They compile
 * only where HOPPER_CODE is 1. Barriers and tiles are given by their shared-memory addresses. */
#ifndef GANNET_KERNELS_CUDA_HOPPER_CUH
#define GANNET_KERNELS_CUDA_HOPPER_CUH

#include "kernels/cuda/tiles.cuh"

constexpr int WARPGROUP_THREADS = 128;

DEVICE void barrier_init(uint32_t barrier, int n_arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(n_arrivals) : "memory");
}

DEVICE void barrier_arrive(uint32_t barrier) {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(barrier) : "memory");
}

/* Arrives once this thread's earlier copy_chunk calls have landed. */
DEVICE void barrier_arrive_after_copies(uint32_t barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

/* Waits for the end of the phase with this parity. On a new barrier, parity 1 passes at once. */
DEVICE void barrier_wait(uint32_t barrier, unsigned parity) {
    asm volatile("{\n"
                 ".reg .pred done;\n"
                 "retry:\n"
                 "mbarrier.try_wait.parity.shared.b64 done, [%0], %1;\n"
                 "@!done bra retry;\n"
                 "}" ::"r"(barrier),
                 "r"(parity)
                 : "memory");
}

DEVICE void named_barrier_sync(int name, int n_threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(n_threads) : "memory");
}

DEVICE void named_barrier_arrive(int name, int n_threads) {
    asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(n_threads) : "memory");
}

/* Lets wgmma read shared memory that ordinary copies wrote. */
DEVICE void fence_for_wgmma() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

DEVICE void wgmma_begin() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

DEVICE void wgmma_commit() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int N_PENDING> DEVICE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(N_PENDING) : "memory");
}

/* Stops the compiler from moving uses of these registers across a wgmma_begin or wgmma_wait. */
template <int N> DEVICE void pin_registers(float (&sums)[N][4]) {
#pragma unroll
    for (int j = 0; j < 4 * N; j++) {
        asm volatile("" : "+f"(sums[j / 4][j % 4])::"memory");
    }
}

template <int N> DEVICE void pin_registers(uint32_t (&operands)[N][4]) {
#pragma unroll
    for (int j = 0; j < 4 * N; j++) {
        asm volatile("" : "+r"(operands[j / 4][j % 4])::"memory");
    }
}

/* Describes a tile of tiles.cuh with ROWS rows, on a 1,024-byte boundary. Adding n to it moves the
 * start by n chunks. */
template <int ROWS> DEVICE uint64_t wgmma_tile(uint32_t tile) {
    constexpr uint64_t PANEL_STRIDE = ROWS * PANEL_CHUNKS;
    constexpr uint64_t EIGHT_ROW_STRIDE = 8 * PANEL_CHUNKS;
    constexpr uint64_t SWIZZLE_128_BYTES = 1;
    constexpr uint32_t ADDRESS_MASK = 0x3ffff;
    return (tile & ADDRESS_MASK) / CHUNK_BYTES | PANEL_STRIDE << 16 | EIGHT_ROW_STRIDE << 32 |
           SWIZZLE_128_BYTES << 62;
}

#define SUMS_4(j) "+f"(sums[j][0]), "+f"(sums[j][1]), "+f"(sums[j][2]), "+f"(sums[j][3])
#define SUMS_32(j)                                                                                 \
    SUMS_4(j), SUMS_4(j + 1), SUMS_4(j + 2), SUMS_4(j + 3), SUMS_4(j + 4), SUMS_4(j + 5),          \
        SUMS_4(j + 6), SUMS_4(j + 7)
#define FIRST_32                                                                                   \
    "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,"   \
    "%25,%26,%27,%28,%29,%30,%31"
#define FIRST_64                                                                                   \
    FIRST_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50,%51,"   \
             "%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define FOR_TYPE(INSTRUCTION)                                                                      \
    if constexpr (is_half<T>) {                                                                    \
        INSTRUCTION("f32.f16.f16");                                                                \
    } else {                                                                                       \
        INSTRUCTION("f32.bf16.bf16");                                                              \
    }

/* sums[64, 128] = (ADDS ? sums : 0) + a[64, 16] * b[128, 16]^T */
template <class T, bool ADDS>
DEVICE void wgmma_shared(float (&sums)[16][4], uint64_t a, uint64_t b) {
#define WGMMA(TYPES)                                                                               \
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k16." TYPES " {" FIRST_64 "}, "              \
                 "%64, %65, %66, 1, 1, 0, 0;"                                                      \
                 : SUMS_32(0), SUMS_32(8)                                                          \
                 : "l"(a), "l"(b), "n"((int)ADDS))
    FOR_TYPE(WGMMA)
#undef WGMMA
}

/* sums[64, 128] += a[64, 16] * b[16, 128] */
template <class T>
DEVICE void wgmma_registers(float (&sums)[16][4], const uint32_t (&a)[4], uint64_t b) {
#define WGMMA(TYPES)                                                                               \
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k16." TYPES " {" FIRST_64 "}, "              \
                 "{%64,%65,%66,%67}, %68, 1, 1, 1, 1;"                                             \
                 : SUMS_32(0), SUMS_32(8)                                                          \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
    FOR_TYPE(WGMMA)
#undef WGMMA
}

/* sums[64, 64] += a[64, 16] * b[16, 64] */
template <class T>
DEVICE void wgmma_registers(float (&sums)[8][4], const uint32_t (&a)[4], uint64_t b) {
#define WGMMA(TYPES)                                                                               \
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16." TYPES " {" FIRST_32 "}, "               \
                 "{%32,%33,%34,%35}, %36, 1, 1, 1, 1;"                                             \
                 : SUMS_32(0)                                                                      \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
    FOR_TYPE(WGMMA)
#undef WGMMA
}

#undef SUMS_4
#undef SUMS_32
#undef FIRST_32
#undef FIRST_64
#undef FOR_TYPE

#endif
