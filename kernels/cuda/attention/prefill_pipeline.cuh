/* The producer of the wgmma prefill kernel: a warpgroup that claims blocks of query rows, and
 * brings their Q, K and V into shared memory. K and V pass through one ring of stages, a slice of a
 * tile at a time, by TMA unless they have to be widened. */
#ifndef GANNET_KERNELS_CUDA_ATTENTION_PREFILL_PIPELINE_CUH
#define GANNET_KERNELS_CUDA_ATTENTION_PREFILL_PIPELINE_CUH

#include "kernels/cuda/attention/prefill.cuh"

/* Shared memory holds Q, the stages, the merged segments unless the head is wide, and barriers. */
template <class Head> struct prefill_layout {
    static constexpr bool IS_WIDE = Head::SLICES > 1;
    static constexpr int BLOCK_ROWS = wgmma_block_rows(Head::SIZE);
    static constexpr int COLUMNS = IS_WIDE ? 2 * Head::D : Head::D; /* of V, for a warpgroup */
    static constexpr int N_WARPGROUPS = BLOCK_ROWS / WARPGROUP_ROWS * Head::SIZE / COLUMNS;
    static constexpr int N_CONSUMER_WARPS = N_WARPGROUPS * WARPGROUP_THREADS / WARP_LANES;
    static constexpr int N_THREADS = COPY_THREADS + N_WARPGROUPS * WARPGROUP_THREADS;
    /* Q K^T runs one tile ahead of P V where the registers hold two tiles' scores. */
    static constexpr bool LOOKS_AHEAD = !IS_WIDE && N_WARPGROUPS == 2;
    static constexpr int N_STAGES = IS_WIDE ? 5 : Head::D < HEAD_SLICE ? 8 : 4;
    static constexpr int STAGE_BYTES = TILE_KEYS * Head::D * 2;
    static constexpr int STAGES = BLOCK_ROWS * Head::SIZE * 2;
    static constexpr int MERGED = STAGES + N_STAGES * STAGE_BYTES;
    static constexpr int MERGED_BYTES = N_CONSUMER_WARPS * merged_segments<COLUMNS>::WARP_BYTES;
    static constexpr int BARRIERS = MERGED + (IS_WIDE ? 0 : MERGED_BYTES);
    static constexpr int BYTES = BARRIERS + 2 * (1 + N_STAGES) * sizeof(uint64_t);
    static_assert(MERGED_BYTES <= WIDE_MERGED_BYTES);
};

#if HOPPER_CODE

enum named_barrier {
    WORK_CLAIMED = 1,
    FIRST_TURN, /* one for each consumer warpgroup */
};

/* STAGES tiles from byte START on, each with a barrier for "full" and one for "empty", of which
 * FIRST pairs come before. Every thread counts its own way round. */
template <class Layout, int START, int FIRST, int STAGES> struct tile_pipeline {
    uint32_t memory;
    unsigned count = 0;

    DEVICE uint32_t tile(unsigned ahead = 0) const {
        return memory + START + (count + ahead) % STAGES * Layout::STAGE_BYTES;
    }

    DEVICE uint32_t full(unsigned ahead = 0) const {
        return memory + Layout::BARRIERS +
               (FIRST + (count + ahead) % STAGES) * 2 * sizeof(uint64_t);
    }

    DEVICE uint32_t await_empty() const {
        barrier_wait(full() + sizeof(uint64_t), (count / STAGES + 1) % 2);
        return tile();
    }

    DEVICE uint32_t await_full(unsigned ahead = 0) const {
        barrier_wait(full(ahead), (count + ahead) / STAGES % 2);
        return tile(ahead);
    }

    DEVICE void release() {
        if (threadIdx.x % WARP_LANES == 0) {
            barrier_arrive(full() + sizeof(uint64_t));
        }
        count++;
    }
};

template <class Head, class L = prefill_layout<Head>> struct tile_pipelines {
    tile_pipeline<L, 0, 0, 1> query;
    tile_pipeline<L, L::STAGES, 1, L::N_STAGES> ring;
};

/* The producer's news, in two places that works take in turn. */
struct posted_works {
    int indices[2];
    query_block blocks[2]; /* published with Q; one without rows ends the list */
};

template <class T, class Head, bool IS_FP8> struct prefill_producer {
    using layout = prefill_layout<Head>;
    const attention_problem &p;
    const CUtensorMap &map;
    tile_pipelines<Head> pipelines;
    posted_works &posted;

    DEVICE void copy_query(const query_block &block, uint32_t tile) const {
        constexpr int ROW_THREADS = 4;
#pragma unroll 1
        for (int row = threadIdx.x / ROW_THREADS; row < layout::BLOCK_ROWS;
             row += COPY_THREADS / ROW_THREADS) {
            const T *head = (const T *)p.query + block.line_of(p, row) * p.heads.size;
#pragma unroll
            for (int first = 0; first < Head::SIZE / CHUNK_ELEMENTS; first += ROW_THREADS) {
                const int chunk = first + threadIdx.x % ROW_THREADS;
                const bool is_real = chunk * CHUNK_ELEMENTS < p.heads.size;
                copy_chunk(tile + tile_offset<layout::BLOCK_ROWS>(row, chunk),
                           is_real ? head + chunk * CHUNK_ELEMENTS : head, is_real);
            }
        }
    }

    DEVICE void publish_query(const query_block &block) {
        auto &query = pipelines.query;
        const uint32_t tile = query.await_empty();
        if (block.n_rows > 0) {
            copy_query(block, tile);
        }
        barrier_arrive_after_copies(query.full());
        if (threadIdx.x == 0) {
            posted.blocks[query.count % 2] = block;
            barrier_arrive(query.full());
        }
        query.count++;
    }

    DEVICE void fill(const tile_pages &from, bool is_value) {
        auto &ring = pipelines.ring;
#pragma unroll 1
        for (int column = 0; column < Head::SIZE; column += Head::D, ring.count++) {
            if constexpr (IS_FP8) {
                /* The consumers of a wide head leave registers for one panel only. */
                constexpr int SHARE = layout::IS_WIDE ? PANEL_COLUMNS : Head::D;
#pragma unroll 1
                for (int first = 0; first < Head::D; first += SHARE) {
                    const fp8_tile_share<SHARE> share(p, from, is_value, column + first);
                    share.template store<T>(ring.await_empty() + first * TILE_KEYS * sizeof(T));
                }
                fence_async_proxy();
                barrier_arrive(ring.full());
            } else if (threadIdx.x == 0) {
                load_tile<Head::D>(p, map, ring.await_empty(), from, is_value, column, ring.full(),
                                   evict_normally());
            }
        }
    }

    /* No other block has brought a shared segment into L2, and the decode kernel's queue makes
     * memory slow to answer. */
    DEVICE void prefetch_segment(const query_block &block) const {
        using Stored = std::conditional_t<IS_FP8, uint8_t, T>;
        const int index = block.first_page + threadIdx.x / 2;
        if (index <= block.last_position / PAGE_TOKENS) {
            const int page = p.batch.pages[block.item.span.first_page + index];
            tma_prefetch_bytes(page_run<Stored>(p, page, threadIdx.x % 2, block.kv_head),
                               PAGE_TOKENS * p.heads.size * sizeof(Stored));
        }
    }

    /* Every work claims one more, so the count wraps to zero with the last claim. */
    DEVICE int claim(int n_works) {
        int &claimed = posted.indices[pipelines.query.count % 2];
        if (threadIdx.x == 0) {
            claimed = gridDim.x + atomicInc(p.plan.n_prefill_claims, n_works - 1);
        }
        __syncwarp();
        named_barrier_sync(WORK_CLAIMED, COPY_THREADS);
        return claimed;
    }

    DEVICE void copy_block(const query_block &block) {
        tile_pages pages = block.pages_of(p, block.first_tile);
        tile_pages next_pages = block.pages_of(p, block.first_tile + 1);
        if (block.is_shared()) {
            prefetch_segment(block);
        }
        fill(pages, false);
        __syncwarp();
        publish_query(block);
        if (!IS_FP8 && threadIdx.x > 0) {
            return;
        }
#pragma unroll 1
        for (int tile = block.first_tile; tile <= block.last_tile; tile++) {
            const tile_pages later_pages = block.pages_of(p, tile + 2);
            if (!layout::LOOKS_AHEAD) {
                fill(pages, true);
            }
            if (tile < block.last_tile) {
                fill(next_pages, false);
            }
            if (layout::LOOKS_AHEAD) {
                fill(pages, true);
            }
            pages = next_pages;
            next_pages = later_pages;
        }
    }

    DEVICE void run() {
        const int n_works = *p.plan.n_prefill_items * p.heads.n_kv;
        for (int index = blockIdx.x; index < n_works; index = claim(n_works)) {
            copy_block(query_block_at(p, index, layout::BLOCK_ROWS));
        }
        publish_query({});
        copies_commit();
        copies_wait<0>();
    }
};

#endif

#endif
