/* The paged KV cache as kernels see it: where a head lies, and its way to shared memory by TMA or
 * cp.async. */
#ifndef GANNET_KERNELS_CUDA_ATTENTION_PAGES_CUH
#define GANNET_KERNELS_CUDA_ATTENTION_PAGES_CUH

#include "kernels/cuda/attention/attention.cuh"
#include "kernels/cuda/ptx/barriers.cuh"
#include "kernels/cuda/ptx/tma.cuh"

constexpr int COPY_THREADS = 128;
constexpr int KEY_SCALE_BYTES = 2;
constexpr int RUN_SCALE_BYTES = PAGE_TOKENS * KEY_SCALE_BYTES;

/* One head's K or V in a page, whose runs are its K heads and then its V heads. T is uint8_t for
 * an FP8 cache. */
template <class T> DEVICE T *page_run(const kv_pages &cache, int head_size, int page, int run) {
    const int run_bytes = PAGE_TOKENS * head_size * sizeof(T) + (sizeof(T) == 1) * RUN_SCALE_BYTES;
    return (T *)((char *)cache.data + (size_t)page * cache.page_stride + run * run_bytes);
}

template <class T>
DEVICE const T *page_run(const attention_problem &p, int page, bool is_value, int kv_head) {
    return page_run<T>(p.cache, p.heads.size, page, is_value * p.heads.n_kv + kv_head);
}

/* One KV head's share of the two pages of a tile. Their keys from n_keys on may be stale, and a
 * page with none need not exist. */
struct tile_pages {
    int kv_head;
    int pages[TILE_PAGES];
    int n_keys[TILE_PAGES];
};

/* THREADS threads copy D columns of K or V to a tile, with cp.async. Stale keys and columns past
 * the head's end become zeros: stale NaN would survive a weight of zero. */
template <class T, int D, int THREADS>
DEVICE void copy_tile(const attention_problem &p, uint32_t tile, const tile_pages &from,
                      bool is_value, int first_column) {
    constexpr int ROW_CHUNKS = D / CHUNK_ELEMENTS;
    constexpr int PASS_ROWS = THREADS / ROW_CHUNKS;
    const int chunk = threadIdx.x % ROW_CHUNKS;
    const int column = first_column + chunk * CHUNK_ELEMENTS;
    const int first_row = threadIdx.x % THREADS / ROW_CHUNKS;
#pragma unroll
    for (int page = 0; page < TILE_PAGES; page++) {
        const T *run = page_run<T>(p, from.pages[page], is_value, from.kv_head);
        const int n_rows = column < p.heads.size ? from.n_keys[page] : 0;
#pragma unroll 8
        for (int ahead = 0; ahead < PAGE_TOKENS; ahead += PASS_ROWS) {
            const int row = first_row + ahead;
            copy_chunk(tile + tile_offset<TILE_KEYS>(page * PAGE_TOKENS + row, chunk),
                       run + (row < n_rows ? row * p.heads.size + column : 0), row < n_rows);
        }
    }
}

/* A 16-bit cache for TMA, as [page, first row, token, column]. The two middle axes overlap: a box
 * that starts at a later token, and as many rows earlier, ends out of bounds and so in zeros. */
inline CUtensorMap page_map(queue &q, const attention_problem &p) {
    if (!q.gpu.runs_hopper_code || p.cache.is_fp8) {
        return {};
    }
    const cuuint64_t row_bytes = p.heads.size * sizeof(uint16_t);
    const cuuint64_t sizes[] = {(cuuint64_t)p.heads.size, PAGE_TOKENS,
                                (cuuint64_t)2 * p.heads.n_kv * PAGE_TOKENS, INT32_MAX};
    const cuuint64_t strides[] = {row_bytes, row_bytes, p.cache.page_stride};
    const cuuint32_t box[] = {PANEL_COLUMNS, PAGE_TOKENS, 1, 1};
    return encode_map(q, CU_TENSOR_MAP_DATA_TYPE_UINT16, p.cache.data, sizes, strides, box,
                      CU_TENSOR_MAP_SWIZZLE_128B);
}

/* As copy_tile, by one thread with TMA, which also arrives at the barrier. Only V is cleared, since
 * the mask replaces a stale key's score. */
template <int D>
DEVICE void load_tile(const attention_problem &p, const CUtensorMap &map, uint32_t tile,
                      const tile_pages &from, bool is_value, int first_column, uint32_t barrier,
                      uint64_t policy) {
    barrier_expect(barrier, TILE_KEYS * D * sizeof(uint16_t));
    const int first_row = (is_value * p.heads.n_kv + from.kv_head) * PAGE_TOKENS;
#pragma unroll
    for (int page = 0; page < TILE_PAGES; page++) {
        const int n_keys = min(max(from.n_keys[page], 0), PAGE_TOKENS);
        const int n_zeros = is_value || n_keys == 0 ? PAGE_TOKENS - n_keys : 0;
#pragma unroll
        for (int panel = 0; panel < D / PANEL_COLUMNS; panel++) {
            tma_load_4d(tile + (panel * TILE_KEYS + page * PAGE_TOKENS) * PANEL_ROW_BYTES, map,
                        {first_column + panel * PANEL_COLUMNS, n_zeros, first_row - n_zeros,
                         from.pages[page]},
                        barrier, policy);
        }
    }
}

#endif
