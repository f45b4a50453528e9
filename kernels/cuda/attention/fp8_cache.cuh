/* The FP8 cache of ops.h: rounding a head into it, and the one widening through which every
 * attention kernel reads it.
 *
 * A chunk of 16 bytes holds 16 columns: the first eight in its even bytes and the rest in its odd
 * ones. So a word widens into two pairs, each of which is an operand of mma as it stands. Any byte
 * widens to a finite number, so a scale of zero is enough to clear a stale key. */
#ifndef GANNET_KERNELS_CUDA_ATTENTION_FP8_CACHE_CUH
#define GANNET_KERNELS_CUDA_ATTENTION_FP8_CACHE_CUH

#include <cuda_fp8.h>

#include "kernels/cuda/attention/pages.cuh"
#include "kernels/cuda/ptx/fp8_widen.cuh"

/* ---- Writing ---- */

struct head_scale {
    uint16_t bits; /* BF16 */
    float inverse;

    /* `largest` is the bits of the head's largest magnitude, by which NaN ranks above infinity. */
    DEVICE explicit head_scale(uint32_t largest) {
        constexpr int BIAS = 127;
        constexpr uint32_t CARRY_ABOVE_1_75 = 0x1fffff; /* FP8_LARGEST is 1.75 * 2^8 */
        int exponent = min(max((int)((largest + CARRY_ABOVE_1_75) >> 23) - 8, BIAS - 22), BIAS + 7);
        bits = largest < __float_as_uint(INFINITY) ? exponent << 7 : 0x7fc0;
        inverse = __int_as_float((2 * BIAS - exponent) << 23);
    }

    /* `column` is a multiple of 4. */
    DEVICE void store(uint8_t *head, unsigned column, const floats<4> &values) const {
        uint8_t *to = head + column / 16 * 16 + column % 8 * 2 + column / 8 % 2;
#pragma unroll
        for (int i = 0; i < 4; i += 2) {
            float2 pair = {values.at[i] * inverse, values.at[i + 1] * inverse};
            uint16_t bytes = __nv_cvt_float2_to_fp8x2(pair, __NV_SATFINITE, __NV_E4M3);
            to[2 * i] = (uint8_t)bytes;
            to[2 * i + 2] = (uint8_t)(bytes >> 8);
        }
    }
};

/* ---- A tile widened on its way to shared memory ---- */

/* One thread's share of two pages, which COPY_THREADS threads turn into a tile of mma.cuh: one
 * chunk of each of N_ROWS consecutive keys. */
template <int D> struct fp8_tile_share {
    static constexpr int ROW_CHUNKS = D / CHUNK_BYTES;
    static constexpr int N_ROWS = TILE_KEYS * ROW_CHUNKS / COPY_THREADS;
    using row_scales = packed<uint16_t, N_ROWS>;
    uint4 chunks[N_ROWS];
    row_scales scales;
    int n_real_rows;

    static DEVICE int first_row() {
        return threadIdx.x % COPY_THREADS / ROW_CHUNKS * N_ROWS;
    }

    /* As copy_tile. */
    DEVICE fp8_tile_share(const attention_problem &p, const tile_pages &tile, bool is_value,
                          int first_column) {
        const bool is_first = first_row() < PAGE_TOKENS;
        const uint8_t *run =
            page_run<uint8_t>(p, is_first ? tile.pages[0] : tile.pages[1], is_value, tile.kv_head);
        const int size = p.heads.size;
        const int column = first_column + threadIdx.x % ROW_CHUNKS * CHUNK_BYTES;
        const int row = first_row() % PAGE_TOKENS;
        const uint8_t *from = run + row * size + (column < size ? column : 0);
        n_real_rows = column < size ? (is_first ? tile.n_keys[0] : tile.n_keys[1]) - row : 0;
        scales = *(const row_scales *)(run + PAGE_TOKENS * size + row * KEY_SCALE_BYTES);
#pragma unroll
        for (int i = 0; i < N_ROWS; i++) {
            chunks[i] = __ldcg((const uint4 *)(from + i * size));
        }
    }

    /* Half of each eight lanes write their odd bytes first, so that they meet in no bank. */
    template <class T> DEVICE void store(uint32_t tile) const {
        const unsigned odd_first = threadIdx.x / 4 % 2;
        const uint32_t own =
            tile + tile_offset<TILE_KEYS>(first_row(), threadIdx.x % ROW_CHUNKS * 2 + odd_first);
#pragma unroll
        for (int i = 0; i < N_ROWS; i++) {
            uint32_t scale = __byte_perm(scales.words[i / 2], 0, i % 2 == 0 ? 0x1010 : 0x3232);
            uint32_t factors = widening_factors<T>(i < n_real_rows ? scale : 0);
#pragma unroll
            for (unsigned turn = 0; turn < 2; turn++) {
                uint32_t which = turn == odd_first ? EVEN_BYTES : ODD_BYTES;
                uint32_t to = (own ^ (i ^ turn) * CHUNK_BYTES) + i * PANEL_ROW_BYTES;
                asm volatile("st.shared.v4.b32 [%0], {%1,%2,%3,%4};" ::"r"(to),
                             "r"(widen_pair<T>(chunks[i].x, which, factors)),
                             "r"(widen_pair<T>(chunks[i].y, which, factors)),
                             "r"(widen_pair<T>(chunks[i].z, which, factors)),
                             "r"(widen_pair<T>(chunks[i].w, which, factors))
                             : "memory");
            }
        }
    }
};

/* ---- A page kept as bytes in shared memory, and widened in registers ---- */

/* PAGE_TOKENS rows of D bytes, and then their scales. */
template <int D> struct fp8_page {
    static constexpr int ROW_CHUNKS = D / CHUNK_BYTES;
    static constexpr int SCALES = PAGE_TOKENS * D;
    static constexpr int BYTES = SCALES + RUN_SCALE_BYTES;
    uint32_t memory;

    /* The same chunk of eight consecutive rows covers every bank once. A sum would do as well, but
     * ptxas 13.0 miscompiles a cp.async with a cache hint whose address has a uniform term. */
    DEVICE uint32_t chunk_at(unsigned row, unsigned chunk) const {
        return (memory + row * D) ^
               (chunk ^ row * ROW_CHUNKS / PANEL_CHUNKS) % ROW_CHUNKS * CHUNK_BYTES;
    }

    /* As copy_tile, by one warp, for what is read once. */
    template <int SIZE>
    DEVICE void copy(const uint8_t *run, int n_keys, int size, int first_column) const {
        constexpr int PASS_ROWS = WARP_LANES / ROW_CHUNKS;
        constexpr int CHUNK_SCALES = CHUNK_BYTES / KEY_SCALE_BYTES;
        const int lane = threadIdx.x % WARP_LANES;
        const int chunk = lane % ROW_CHUNKS;
        const int row = lane / ROW_CHUNKS;
        if (lane < PAGE_TOKENS / CHUNK_SCALES) {
            int n_scales = min(max(n_keys - lane * CHUNK_SCALES, 0), CHUNK_SCALES);
            copy_chunk_start(memory + SCALES + lane * CHUNK_BYTES,
                             run + PAGE_TOKENS * size + lane * CHUNK_BYTES,
                             n_scales * KEY_SCALE_BYTES);
        }
        const int column = first_column + chunk * CHUNK_BYTES;
        const uint8_t *from = run + row * size + column;
        if (size == SIZE && n_keys >= PAGE_TOKENS) {
#pragma unroll
            for (int ahead = 0; ahead < PAGE_TOKENS; ahead += PASS_ROWS) {
                copy_chunk_once(chunk_at(row + ahead % 8, chunk) + ahead / 8 * 8 * D,
                                from + ahead * SIZE);
            }
            return;
        }
#pragma unroll 1
        for (int ahead = 0; ahead < PAGE_TOKENS; ahead += PASS_ROWS) {
            bool is_real = row + ahead < n_keys && column < size;
            copy_chunk(chunk_at(row + ahead, chunk), is_real ? from + ahead * size : run, is_real);
        }
    }

    /* As plain_page's. A word is one key's share of one step. */
    template <class T, class Use> DEVICE void each_key_operand(int first_key, Use use) const {
        const unsigned lane = threadIdx.x % WARP_LANES;
        uint32_t factors[2];
#pragma unroll
        for (int j = 0; j < 2; j++) {
            uint32_t scale;
            asm volatile("ld.shared.u16 %0, [%1];"
                         : "=r"(scale)
                         : "r"(memory + SCALES + (first_key + 8 * j + lane / 4) * KEY_SCALE_BYTES));
            factors[j] = widening_factors<T>(scale * 0x10001U);
        }
#pragma unroll
        for (int step = 0; step < D / 16; step += 2) {
            uint32_t words[4];
            load_fragments(words, chunk_at(first_key + lane % 16, step + lane / 16));
#pragma unroll
            for (int i = 0; i < 4; i += 2) {
                use(step + i / 2, {widen_pair<T>(words[i], EVEN_BYTES, factors[0]),
                                   widen_pair<T>(words[i + 1], EVEN_BYTES, factors[1]),
                                   widen_pair<T>(words[i], ODD_BYTES, factors[0]),
                                   widen_pair<T>(words[i + 1], ODD_BYTES, factors[1])});
            }
        }
    }

    /* As plain_page's. A word is two keys' share of two columns. */
    template <class T, int N, class Use>
    DEVICE void each_value_operand(int first_column, Use use) const {
        const unsigned lane = threadIdx.x % WARP_LANES;
#pragma unroll
        for (int key = 0; key < PAGE_TOKENS; key += 32) {
            uint32_t factors[4];
            load_fragments(factors, memory + SCALES + (key + lane / 8 * 8) * KEY_SCALE_BYTES);
#pragma unroll
            for (uint32_t &factor : factors) {
                factor = widening_factors<T>(factor);
            }
#pragma unroll
            for (int j = 0; j < N; j++) {
                uint32_t words[4];
                load_fragments_transposed(words, chunk_at(lane, first_column / 16 + j) + key * D);
#pragma unroll
                for (int i = 0; i < 4; i += 2) {
                    use(key / 16 + i / 2, j,
                        {widen_pair<T>(words[i], EVEN_BYTES, factors[i]),
                         widen_pair<T>(words[i], ODD_BYTES, factors[i]),
                         widen_pair<T>(words[i + 1], EVEN_BYTES, factors[i + 1]),
                         widen_pair<T>(words[i + 1], ODD_BYTES, factors[i + 1])});
                }
            }
        }
    }
};

#endif
