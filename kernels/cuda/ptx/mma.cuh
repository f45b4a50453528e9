/* Tiles of 16-bit elements in shared memory: filling them asynchronously, and multiplying by them
 * with mma.sync.
 *
 * A tile of ROWS rows is stored in panels of 64 columns. A panel's row has eight 16-byte chunks,
 * placed by chunk ^ (row % 8). That is free of bank conflicts, and is wgmma's 128-byte swizzle. */
#ifndef GANNET_KERNELS_CUDA_PTX_MMA_CUH
#define GANNET_KERNELS_CUDA_PTX_MMA_CUH

#include "kernels/cuda/ptx/numbers.cuh"

constexpr int CHUNK_ELEMENTS = 8;
constexpr int CHUNK_BYTES = 16;
constexpr int PANEL_CHUNKS = 8;
constexpr int PANEL_ROW_BYTES = PANEL_CHUNKS * CHUNK_BYTES;
constexpr int PANEL_COLUMNS = PANEL_CHUNKS * CHUNK_ELEMENTS;

DEVICE uint32_t shared_address(const void *pointer) {
    return (uint32_t)__cvta_generic_to_shared(pointer);
}

template <int ROWS> DEVICE uint32_t tile_offset(unsigned row, unsigned chunk) {
    return (chunk / PANEL_CHUNKS * ROWS + row) * PANEL_ROW_BYTES +
           ((chunk ^ row) % PANEL_CHUNKS) * CHUNK_BYTES;
}

/* Policies for L2. What is read once goes first, and so does not push out what is read again. */
DEVICE uint64_t evict_first() {
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    return policy;
}

DEVICE uint64_t evict_normally() {
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
    return policy;
}

/* Leaves the word's sector in L1. */
DEVICE void copy_word(uint32_t to, const void *from) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}

DEVICE void prefetch_to_l2(const void *address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/* Reads only `n_bytes`, and fills the chunk with zeros. */
DEVICE void copy_chunk_start(uint32_t to, const void *from, int n_bytes) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(n_bytes)
                 : "memory");
}

DEVICE void copy_chunk(uint32_t to, const void *from, bool is_real) {
    copy_chunk_start(to, from, is_real ? CHUNK_BYTES : 0);
}

DEVICE void copy_half_chunk(uint32_t to, const void *from) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 8;" ::"r"(to), "l"(from) : "memory");
}

DEVICE void copy_chunk_hinted(uint32_t to, const void *from, uint64_t policy) {
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(to),
                 "l"(from), "l"(policy)
                 : "memory");
}

DEVICE void copy_chunk_once(uint32_t to, const void *from) {
    copy_chunk_hinted(to, from, evict_first());
}

DEVICE void copies_commit() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

template <int N_PENDING> DEVICE void copies_wait() {
    asm volatile("cp.async.wait_group %0;" ::"n"(N_PENDING) : "memory");
}

template <class T>
DEVICE void mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b_low, uint32_t b_high) {
#define MMA(TYPE)                                                                                  \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32 "                             \
        "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                                    \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                               \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high))
    if constexpr (is_half<T>) {
        MMA("f16");
    } else {
        MMA("bf16");
    }
#undef MMA
}

/* Four blocks of 8 rows by one chunk; each lane gives the address of one row. */
DEVICE void load_fragments(uint32_t (&words)[4], uint32_t row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(row));
}

DEVICE void load_fragments_transposed(uint32_t (&words)[4], uint32_t row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(row));
}

DEVICE void load_fragments(uint32_t (&words)[2], uint32_t row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0,%1}, [%2];"
                 : "=r"(words[0]), "=r"(words[1])
                 : "r"(row));
}

#endif
