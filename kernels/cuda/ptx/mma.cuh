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
constexpr int COPY_THREADS = 128;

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

/* Reads only `n_bytes`, and fills the chunk with zeros. */
DEVICE void copy_chunk_start(uint32_t to, const void *from, int n_bytes) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(n_bytes)
                 : "memory");
}

DEVICE void copy_chunk(uint32_t to, const void *from, bool is_real) {
    copy_chunk_start(to, from, is_real ? CHUNK_BYTES : 0);
}

DEVICE void copy_chunk_once(uint32_t to, const void *from) {
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(to),
                 "l"(from), "l"(evict_first())
                 : "memory");
}

DEVICE void copies_commit() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

template <int N_PENDING> DEVICE void copies_wait() {
    asm volatile("cp.async.wait_group %0;" ::"n"(N_PENDING) : "memory");
}

/* COPY_THREADS threads copy one head's run of a page to `tile`, which may point at a later row of a
 * taller tile. Rows from `n_keys` on and columns from `size` to D become zeros: stale NaN would
 * survive a weight of zero. */
template <int ROWS, int D, bool IS_READ_ONCE = false, class T>
DEVICE void copy_page(uint32_t tile, const T *run, int n_keys, int size) {
    constexpr int ROW_CHUNKS = D / CHUNK_ELEMENTS;
    constexpr int PASS_ROWS = COPY_THREADS / ROW_CHUNKS;
    int chunk = threadIdx.x % ROW_CHUNKS;
    int row = threadIdx.x % COPY_THREADS / ROW_CHUNKS;
    uint32_t to = tile + tile_offset<ROWS>(row, chunk);
    const T *from = run + row * size + chunk * CHUNK_ELEMENTS;
    if (size == D && n_keys >= PAGE_TOKENS) {
#pragma unroll
        for (int ahead = 0; ahead < PAGE_TOKENS; ahead += PASS_ROWS) {
            if constexpr (IS_READ_ONCE) {
                copy_chunk_once(to + ahead * PANEL_ROW_BYTES, from + ahead * D);
            } else {
                copy_chunk(to + ahead * PANEL_ROW_BYTES, from + ahead * D, true);
            }
        }
        return;
    }
#pragma unroll 1
    for (int ahead = 0; ahead < PAGE_TOKENS; ahead += PASS_ROWS) {
        bool is_real = row + ahead < n_keys && chunk * CHUNK_ELEMENTS < size;
        copy_chunk(to + ahead * PANEL_ROW_BYTES, is_real ? from + ahead * size : run, is_real);
    }
}

/* One head's K or V in a page. */
template <class T>
DEVICE const T *page_run(const void *cache, struct heads heads, int page, bool is_value,
                         int kv_head) {
    size_t run = ((size_t)page * 2 + is_value) * heads.n_kv + kv_head;
    return (const T *)cache + run * PAGE_TOKENS * heads.size;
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

/* Reads one half of the query's A operands from a head in global memory. */
template <int STEPS, class T>
DEVICE void load_query(uint32_t (&query)[STEPS][4], int half, const T *head, int size) {
#pragma unroll
    for (int j = 0; j < 2 * STEPS; j++) {
        int column = 8 * j + threadIdx.x % 4 * 2;
        query[j / 2][j % 2 * 2 + half] = column < size ? *(const uint32_t *)(head + column) : 0;
    }
}

/* scores = Q K^T for the 8 * N keys from row `first_key` of a tile. */
template <class T, int ROWS, int N, int STEPS>
DEVICE void multiply_keys(float (&scores)[N][4], const uint32_t (&query)[STEPS][4], uint32_t tile,
                          int first_key) {
    unsigned lane = threadIdx.x % WARP_LANES;
    memset(scores, 0, sizeof scores);
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
        uint32_t from =
            tile + tile_offset<ROWS>(first_key + lane % 8 + lane / 16 * 8, 2 * step + lane / 8 % 2);
#pragma unroll
        for (int j = 0; j < N; j += 2) {
            uint32_t b[4];
            load_fragments(b, from + 8 * j * PANEL_ROW_BYTES);
            mma<T>(scores[j], query[step], b[0], b[1]);
            mma<T>(scores[j + 1], query[step], b[2], b[3]);
        }
    }
}

/* values += weights V for the 16 keys of `step`, and 8 * N columns from `first_chunk`. */
template <class T, int ROWS, int N>
DEVICE void multiply_values(float (&values)[N][4], const uint32_t (&weights)[4], uint32_t tile,
                            int step, int first_chunk) {
    unsigned lane = threadIdx.x % WARP_LANES;
#pragma unroll
    for (int j = 0; j < N; j += 2) {
        uint32_t from = tile + tile_offset<ROWS>(lane % 16, first_chunk + j + lane / 16);
        uint32_t b[4];
        load_fragments_transposed(b, from + 16 * step * PANEL_ROW_BYTES);
        mma<T>(values[j], weights, b[0], b[1]);
        mma<T>(values[j + 1], weights, b[2], b[3]);
    }
}

#endif
