/* Thin wrappers of wgmma, which compile only where HOPPER_CODE is 1. */
#ifndef GANNET_KERNELS_CUDA_PTX_WGMMA_CUH
#define GANNET_KERNELS_CUDA_PTX_WGMMA_CUH

#include "kernels/cuda/ptx/barriers.cuh"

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

constexpr uint32_t ADDRESS_MASK = 0x3ffff;

/* Describes a tile of tiles.cuh with ROWS rows, each eight of them EIGHT_ROW_STRIDE chunks after
 * the last. Adding n to it moves the start by n chunks. */
template <int ROWS, uint64_t EIGHT_ROW_STRIDE = 8 * PANEL_CHUNKS>
DEVICE uint64_t wgmma_tile(uint32_t tile) {
    constexpr uint64_t PANEL_STRIDE = ROWS * PANEL_CHUNKS;
    constexpr uint64_t SWIZZLE_128_BYTES = 1;
    return (tile & ADDRESS_MASK) / CHUNK_BYTES | PANEL_STRIDE << 16 | EIGHT_ROW_STRIDE << 32 |
           SWIZZLE_128_BYTES << 62;
}

/* Describes eight rows without a swizzle: a row's next chunk is `stride` chunks on, and the next
 * row's is the one after it. */
DEVICE uint64_t wgmma_plain_tile(uint32_t tile, uint64_t stride) {
    return (tile & ADDRESS_MASK) / CHUNK_BYTES | stride << 16 | stride << 32;
}

/* Inline assembly has to list every register, so each width is spelled out. */
#define SUMS_4(j) "+f"(sums[j][0]), "+f"(sums[j][1]), "+f"(sums[j][2]), "+f"(sums[j][3])
#define SUMS_8(j) SUMS_4(j), SUMS_4(j + 1)
#define SUMS_32(j) SUMS_8(j), SUMS_8(j + 2), SUMS_8(j + 4), SUMS_8(j + 6)
#define FIRST_16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define FIRST_32 FIRST_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define FIRST_48 FIRST_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define FIRST_56 FIRST_48 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define FIRST_64 FIRST_56 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define FIRST_72 FIRST_64 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define FIRST_96                                                                                   \
    FIRST_72 ",%72,%73,%74,%75,%76,%77,%78,%79,%80,%81,%82,%83,"                                   \
             "%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define FIRST_128                                                                                  \
    FIRST_96 ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111,"       \
             "%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define FOR_TYPE(...)                                                                              \
    if constexpr (is_half<T>) {                                                                    \
        WGMMA("f32.f16.f16", __VA_ARGS__);                                                         \
    } else {                                                                                       \
        WGMMA("f32.bf16.bf16", __VA_ARGS__);                                                       \
    }

/* sums[64, 8 * N] = (ADDS ? sums : 0) + a[64, 16] * b[8 * N, 16]^T */
#define WGMMA(TYPES, SHAPE, OPERANDS, ...)                                                         \
    asm volatile("wgmma.mma_async.sync.aligned." SHAPE "." TYPES " " OPERANDS ", 1, 1, 0, 0;"      \
                 : __VA_ARGS__                                                                     \
                 : "l"(a), "l"(b), "n"((int)ADDS))
template <class T, bool ADDS, int N>
DEVICE void wgmma_shared(float (*sums)[4], uint64_t a, uint64_t b) {
    if constexpr (N == 16) {
        FOR_TYPE("m64n128k16", "{" FIRST_64 "}, %64, %65, %66", SUMS_32(0), SUMS_32(8))
    } else if constexpr (N == 18) {
        FOR_TYPE("m64n144k16", "{" FIRST_72 "}, %72, %73, %74", SUMS_32(0), SUMS_32(8), SUMS_8(16))
    } else if constexpr (N == 24) {
        FOR_TYPE("m64n192k16", "{" FIRST_96 "}, %96, %97, %98", SUMS_32(0), SUMS_32(8), SUMS_32(16))
    } else {
        static_assert(N == 32, "no other width is spelled out");
        FOR_TYPE("m64n256k16", "{" FIRST_128 "}, %128, %129, %130", SUMS_32(0), SUMS_32(8),
                 SUMS_32(16), SUMS_32(24))
    }
}
#undef WGMMA

/* sums[64, 8 * N] += a[64, 16] * b[16, 8 * N] */
#define WGMMA(TYPES, SHAPE, OPERANDS, ...)                                                         \
    asm volatile("wgmma.mma_async.sync.aligned." SHAPE "." TYPES " " OPERANDS ", 1, 1, 1, 1;"      \
                 : __VA_ARGS__                                                                     \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
template <class T, int N>
DEVICE void wgmma_registers(float (&sums)[N][4], const uint32_t (&a)[4], uint64_t b) {
    if constexpr (N == 8) {
        FOR_TYPE("m64n64k16", "{" FIRST_32 "}, {%32,%33,%34,%35}, %36", SUMS_32(0))
    } else {
        static_assert(N == 16, "no other width is spelled out");
        FOR_TYPE("m64n128k16", "{" FIRST_64 "}, {%64,%65,%66,%67}, %68", SUMS_32(0), SUMS_32(8))
    }
}
#undef WGMMA

/* sums[64, 8 * N] = (ADDS ? sums : 0) + a[64, 32] * b[8 * N, 32]^T, in FP8 */
#define WGMMA(SHAPE, OPERANDS, ...)                                                                \
    asm volatile("wgmma.mma_async.sync.aligned." SHAPE ".f32.e4m3.e4m3 " OPERANDS ", 1, 1;"        \
                 : __VA_ARGS__                                                                     \
                 : "l"(a), "l"(b), "n"((int)ADDS))
template <bool ADDS, int N> DEVICE void wgmma_fp8(float (&sums)[N][4], uint64_t a, uint64_t b) {
    if constexpr (N == 1) {
        WGMMA("m64n8k32", "{%0,%1,%2,%3}, %4, %5, %6", SUMS_4(0));
    } else if constexpr (N == 2) {
        WGMMA("m64n16k32", "{%0,%1,%2,%3,%4,%5,%6,%7}, %8, %9, %10", SUMS_8(0));
    } else if constexpr (N == 4) {
        WGMMA("m64n32k32", "{" FIRST_16 "}, %16, %17, %18", SUMS_8(0), SUMS_8(2));
    } else if constexpr (N == 8) {
        WGMMA("m64n64k32", "{" FIRST_32 "}, %32, %33, %34", SUMS_32(0));
    } else if constexpr (N == 12) {
        WGMMA("m64n96k32", "{" FIRST_48 "}, %48, %49, %50", SUMS_32(0), SUMS_8(8), SUMS_8(10));
    } else if constexpr (N == 14) {
        WGMMA("m64n112k32", "{" FIRST_56 "}, %56, %57, %58", SUMS_32(0), SUMS_8(8), SUMS_8(10),
              SUMS_8(12));
    } else {
        static_assert(N == 16, "no other width is spelled out");
        WGMMA("m64n128k32", "{" FIRST_64 "}, %64, %65, %66", SUMS_32(0), SUMS_32(8));
    }
}
#undef WGMMA

#undef SUMS_4
#undef SUMS_8
#undef SUMS_32
#undef FIRST_16
#undef FIRST_32
#undef FIRST_48
#undef FIRST_56
#undef FIRST_64
#undef FIRST_72
#undef FIRST_96
#undef FIRST_128
#undef FOR_TYPE

#endif
