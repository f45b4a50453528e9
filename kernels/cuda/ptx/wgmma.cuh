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

/* Describes a tile of mma.cuh with ROWS rows, each eight of them EIGHT_ROW_STRIDE chunks after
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

/* The start is in the low word, and never carries. */
DEVICE uint64_t wgmma_moved(uint64_t tile, unsigned n_chunks) {
    return tile >> 32 << 32 | ((uint32_t)tile + n_chunks);
}

/* Inline assembly has to list every register, so each width is spelled out. */
#define REGISTERS_8 "%0,%1,%2,%3"
#define REGISTERS_16 REGISTERS_8 ",%4,%5,%6,%7"
#define REGISTERS_32 REGISTERS_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define REGISTERS_48 REGISTERS_32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define REGISTERS_64 REGISTERS_48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define REGISTERS_80 REGISTERS_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define REGISTERS_96 REGISTERS_80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define REGISTERS_112 REGISTERS_96 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define REGISTERS_128 REGISTERS_112 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define REGISTERS_144 REGISTERS_128 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define REGISTERS_160 REGISTERS_144 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define REGISTERS_176 REGISTERS_160 ",%80,%81,%82,%83,%84,%85,%86,%87"
#define REGISTERS_192 REGISTERS_176 ",%88,%89,%90,%91,%92,%93,%94,%95"
#define REGISTERS_208 REGISTERS_192 ",%96,%97,%98,%99,%100,%101,%102,%103"
#define REGISTERS_224 REGISTERS_208 ",%104,%105,%106,%107,%108,%109,%110,%111"
#define REGISTERS_240 REGISTERS_224 ",%112,%113,%114,%115,%116,%117,%118,%119"
#define REGISTERS_256 REGISTERS_240 ",%120,%121,%122,%123,%124,%125,%126,%127"
#define FRAGMENT(j) "+f"(sums[j][0]), "+f"(sums[j][1]), "+f"(sums[j][2]), "+f"(sums[j][3])
#define SUMS_8 FRAGMENT(0)
#define SUMS_16 SUMS_8, FRAGMENT(1)
#define SUMS_32 SUMS_16, FRAGMENT(2), FRAGMENT(3)
#define SUMS_48 SUMS_32, FRAGMENT(4), FRAGMENT(5)
#define SUMS_64 SUMS_48, FRAGMENT(6), FRAGMENT(7)
#define SUMS_80 SUMS_64, FRAGMENT(8), FRAGMENT(9)
#define SUMS_96 SUMS_80, FRAGMENT(10), FRAGMENT(11)
#define SUMS_112 SUMS_96, FRAGMENT(12), FRAGMENT(13)
#define SUMS_128 SUMS_112, FRAGMENT(14), FRAGMENT(15)
#define SUMS_144 SUMS_128, FRAGMENT(16), FRAGMENT(17)
#define SUMS_160 SUMS_144, FRAGMENT(18), FRAGMENT(19)
#define SUMS_176 SUMS_160, FRAGMENT(20), FRAGMENT(21)
#define SUMS_192 SUMS_176, FRAGMENT(22), FRAGMENT(23)
#define SUMS_208 SUMS_192, FRAGMENT(24), FRAGMENT(25)
#define SUMS_224 SUMS_208, FRAGMENT(26), FRAGMENT(27)
#define SUMS_240 SUMS_224, FRAGMENT(28), FRAGMENT(29)
#define SUMS_256 SUMS_240, FRAGMENT(30), FRAGMENT(31)

/* A, B and C number the operands that follow the accumulators. */
#define AT_WIDTH(WIDTH, A, B, C, TYPES, FLAGS)                                                     \
    if constexpr (8 * N == WIDTH) {                                                                \
        asm volatile("wgmma.mma_async.sync.aligned.m64n" #WIDTH TYPES " {" REGISTERS_##WIDTH       \
                     "}, %" #A ", %" #B ", %" #C FLAGS                                             \
                     : SUMS_##WIDTH                                                                \
                     : "l"(a), "l"(b), "n"((int)ADDS));                                            \
    } else
/* clang-format off */
#define AT_ANY_WIDTH(...) \
    AT_WIDTH(8, 4, 5, 6, __VA_ARGS__) \
    AT_WIDTH(32, 16, 17, 18, __VA_ARGS__) \
    AT_WIDTH(48, 24, 25, 26, __VA_ARGS__) \
    AT_WIDTH(64, 32, 33, 34, __VA_ARGS__) \
    AT_WIDTH(80, 40, 41, 42, __VA_ARGS__) \
    AT_WIDTH(96, 48, 49, 50, __VA_ARGS__) \
    AT_WIDTH(112, 56, 57, 58, __VA_ARGS__) \
    AT_WIDTH(128, 64, 65, 66, __VA_ARGS__) \
    AT_WIDTH(144, 72, 73, 74, __VA_ARGS__) \
    AT_WIDTH(192, 96, 97, 98, __VA_ARGS__) \
    AT_WIDTH(224, 112, 113, 114, __VA_ARGS__) \
    AT_WIDTH(256, 128, 129, 130, __VA_ARGS__) \
    { static_assert(N < 0, "this width is not spelled out"); }
/* clang-format on */

/* sums[64, 8 * N] = (ADDS ? sums : 0) + a[64, 16] * b[8 * N, 16]^T */
template <class T, bool ADDS, int N>
DEVICE void wgmma_shared(float (&sums)[N][4], uint64_t a, uint64_t b) {
    if constexpr (is_half<T>) {
        AT_ANY_WIDTH("k16.f32.f16.f16", ", 1, 1, 0, 0;")
    } else {
        AT_ANY_WIDTH("k16.f32.bf16.bf16", ", 1, 1, 0, 0;")
    }
}

/* sums[64, 8 * N] = (ADDS ? sums : 0) + a[64, 32] * b[8 * N, 32]^T, in FP8 */
template <bool ADDS, int N> DEVICE void wgmma_fp8(float (&sums)[N][4], uint64_t a, uint64_t b) {
    AT_ANY_WIDTH("k32.f32.e4m3.e4m3", ", 1, 1;")
}

#define FROM_REGISTERS(WIDTH, OPERANDS, TYPES)                                                     \
    if constexpr (8 * N == WIDTH) {                                                                \
        asm volatile("wgmma.mma_async.sync.aligned.m64n" #WIDTH "k16.f32." TYPES                   \
                     " {" REGISTERS_##WIDTH "}, " OPERANDS ";"                                     \
                     : SUMS_##WIDTH                                                                \
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"((int)TRANSPOSES));  \
    } else
/* clang-format off */
#define FROM_REGISTERS_AT_ANY_WIDTH(TYPES) \
    FROM_REGISTERS(8, "{%4,%5,%6,%7}, %8, 1, 1, 1, %9", TYPES) \
    FROM_REGISTERS(32, "{%16,%17,%18,%19}, %20, 1, 1, 1, %21", TYPES) \
    FROM_REGISTERS(64, "{%32,%33,%34,%35}, %36, 1, 1, 1, %37", TYPES) \
    FROM_REGISTERS(128, "{%64,%65,%66,%67}, %68, 1, 1, 1, %69", TYPES) \
    { static_assert(N < 0, "this width is not spelled out"); }
/* clang-format on */

/* sums[64, 8 * N] += a[64, 16] * b[8 * N, 16]^T or, if it TRANSPOSES, times b[16, 8 * N] */
template <class T, bool TRANSPOSES, int N>
DEVICE void wgmma_registers(float (&sums)[N][4], const uint32_t (&a)[4], uint64_t b) {
    if constexpr (is_half<T>) {
        FROM_REGISTERS_AT_ANY_WIDTH("f16.f16")
    } else {
        FROM_REGISTERS_AT_ANY_WIDTH("bf16.bf16")
    }
}

#endif
