/* The decode kernel's works, and the way of their keys and values through shared memory.
 *
 * A stage holds one slice of a tile's K or V. One producer warp fills the stages, with TMA or else
 * cp.async. It starts while the kernel before still runs, and claims and fetches the next work
 * while the consumers finish the last. */
#ifndef GANNET_KERNELS_CUDA_ATTENTION_DECODE_PIPELINE_CUH
#define GANNET_KERNELS_CUDA_ATTENTION_DECODE_PIPELINE_CUH

#include "kernels/cuda/attention/fp8_cache.cuh"
#include "kernels/cuda/attention/online_softmax.cuh"

constexpr int CONSUMER_WARPS = 4;
constexpr int CONSUMER_THREADS = CONSUMER_WARPS * WARP_LANES;
constexpr int N_THREADS = CONSUMER_THREADS + WARP_LANES;
constexpr int MAX_STAGES = 16;

enum named_barrier {
    CONSUMERS = 1,
    WORK_POSTED,
    WORK_TAKEN,
};

struct decode_launch {
    CUtensorMap page_map;
    int n_stages;
    int n_head_blocks;
    int max_split_items; /* up to here, each slice of V has a block */
};

/* A head of which a block takes N slices of V, and 8 * N_HALVES of a group's query heads. */
template <class Head, int N, int N_HALVES, bool FP8> struct decode_shape : Head {
    static constexpr int VALUE_SLICES = N;
    static constexpr int HALVES = N_HALVES;
    static constexpr bool IS_SPLIT = N < Head::SLICES;
    static constexpr bool IS_FP8 = FP8;
    static constexpr bool USES_TMA = HOPPER_CODE && !FP8;
};

__host__ __device__ constexpr int count_stage_bytes(int n_columns, bool is_fp8) {
    return TILE_KEYS * (is_fp8 ? n_columns + KEY_SCALE_BYTES : 2 * n_columns);
}

/* An item for one KV head, and for some of its query heads or one slice of V. */
struct decode_work {
    int span_index; /* negative after a block's last work */
    int row;
    int position;
    int kv_head;
    int first_head;
    int n_heads;
    int first_slice; /* of V */
    int part;        /* parts are numbered by their last segments */
    int first_part;
    int last_part;
    int n_shared;
    int first_key; /* at the start of a tile */
    int end;
    int first_page; /* where the span's page table starts */
};

/* The plan's lists are read past L1, which may still hold an earlier step's. */
template <class Shape>
static DEVICE decode_work work_at(const attention_problem &p, int index, int n_shares) {
    const int item_works = p.heads.n_kv * n_shares;
    const decode_item item = load_past_l1(p.plan.decode_items + index / item_works);
    const int group = p.heads.n_query / p.heads.n_kv;
    const int head_in_group = Shape::IS_SPLIT ? 0 : index % n_shares * 8 * Shape::HALVES;
    const int visible = first_visible_key(item.span.position, p.mask.window);
    decode_work w;
    w.span_index = item.span_index;
    w.row = item.span.first_row;
    w.position = item.span.position;
    w.kv_head = index % item_works / n_shares;
    w.first_head = w.kv_head * group + head_in_group;
    w.n_heads = min(8 * Shape::HALVES, group - head_in_group);
    w.first_slice = Shape::IS_SPLIT ? index % n_shares : 0;
    w.part = item.part;
    w.first_part = max(item.joined, segment_of(visible));
    w.last_part = segment_of(w.position);
    w.n_shared = item.n_shared;
    w.first_key =
        max(w.part == item.joined ? 0 : segment_start(w.part), visible / TILE_KEYS * TILE_KEYS);
    w.end = min(segment_start(w.part + 1), w.position + 1);
    w.first_page = item.span.first_page;
    return w;
}

/* The prefill kernel lets this one start only once their inputs are whole, and they write different
 * rows. So this one does not wait for it, and takes each SM that it leaves. */
static DEVICE bool runs_beside_prefill(const attention_problem &p) {
    return HOPPER_CODE && needs_prefill_kernel(p.batch);
}

static DEVICE void await_inputs(const attention_problem &p) {
    if (!runs_beside_prefill(p)) {
        await_previous_kernel();
    }
}

/* Each block starts with the work of its own number, and then claims the next in the list. Beside
 * the prefill kernel some blocks start late, so all claim their first too. */
struct work_list {
    int n_works;
    int n_shares; /* works for each KV head of an item */
    int n_given;

    DEVICE bool has_claims() const {
        return n_works > n_given;
    }

    /* By one thread. Each block's last claim fails, and the last of those wraps the count to 0. */
    DEVICE int claim(const attention_problem &p) const {
        return n_given + atomicInc(p.plan.n_decode_claims, n_works - n_given + gridDim.x - 1);
    }
};

/* Each stage has a barrier for "full" and one for "empty". Every thread goes its own way round. */
template <class Shape> struct stage_ring {
    uint32_t stages;
    uint32_t barriers;
    int n_stages;
    bool is_reused = true;
    int stage = 0;
    unsigned parity = 0;

    DEVICE uint32_t memory() const {
        return stages + stage * count_stage_bytes(Shape::D, Shape::IS_FP8);
    }

    DEVICE uint32_t full() const {
        return barriers + stage * 2 * sizeof(uint64_t);
    }

    DEVICE uint32_t empty() const {
        return full() + sizeof(uint64_t);
    }

    DEVICE void advance() {
        if (++stage == n_stages) {
            stage = 0;
            parity ^= 1;
        }
    }

    DEVICE uint32_t await_full() const {
        barrier_wait(full(), parity);
        return memory();
    }

    /* By every consumer. Under cp.async each thread arrives, since racecheck does not follow the
     * order from a lane through its warp's barrier to another's arrival. */
    DEVICE void release() {
        if constexpr (Shape::USES_TMA) {
            if (is_reused) {
                fence_async_proxy();
                __syncwarp();
            }
        }
        if (is_reused && (!Shape::USES_TMA || threadIdx.x % WARP_LANES == 0)) {
            barrier_arrive(empty());
        }
        advance();
    }
};

template <class T, class Shape>
static DEVICE void fill_stage(const attention_problem &p, const CUtensorMap &map,
                              stage_ring<Shape> &ring, const tile_pages &from, bool is_value,
                              int slice) {
    constexpr int D = Shape::D;
    barrier_wait(ring.empty(), ring.parity ^ 1);
    if constexpr (Shape::USES_TMA) {
        if (threadIdx.x % WARP_LANES == 0) {
            load_tile<D>(p, map, ring.memory(), from, is_value, slice * D, ring.full(),
                         evict_first());
        }
        __syncwarp();
    } else if constexpr (Shape::IS_FP8) {
#pragma unroll
        for (int page = 0; page < TILE_PAGES; page++) {
            fp8_page<D>{ring.memory() + page * fp8_page<D>::BYTES}.template copy<Shape::SIZE>(
                page_run<uint8_t>(p, from.pages[page], is_value, from.kv_head), from.n_keys[page],
                p.heads.size, slice * D);
        }
        barrier_arrive_after_copies(ring.full());
    } else {
        copy_tile<T, D, WARP_LANES>(p, ring.memory(), from, is_value, slice * D);
        barrier_arrive_after_copies(ring.full());
    }
    ring.advance();
}

/* For a tile that the kernel before may still be writing. */
template <class T, class Shape>
static DEVICE void prefetch_tile([[maybe_unused]] const attention_problem &p,
                                 [[maybe_unused]] const tile_pages &from) {
#if HOPPER_CODE
    using Stored = std::conditional_t<Shape::IS_FP8, uint8_t, T>;
    const int lane = threadIdx.x % WARP_LANES;
    const int n_keys = min(lane % 2 == 0 ? from.n_keys[0] : from.n_keys[1], PAGE_TOKENS);
    if (lane < 2 * TILE_PAGES && n_keys > 0) {
        const int page = lane % 2 == 0 ? from.pages[0] : from.pages[1];
        tma_prefetch_bytes(page_run<Stored>(p, page, lane / 2, from.kv_head),
                           n_keys * p.heads.size * sizeof(Stored));
    }
#endif
}

/* Brings four pages from `first` on into L2, by a table that may yet change: unlike TMA's, this
 * prefetch cannot fault. A quad of lanes takes the K or the V of one. */
template <class T, class Shape>
static DEVICE void guess_pages(const attention_problem &p, const decode_work &w, int first) {
    using Stored = std::conditional_t<Shape::IS_FP8, uint8_t, T>;
    constexpr int LINE_BYTES = 128;
    const int quad = threadIdx.x % WARP_LANES / QUAD_LANES;
    const int index = first + quad / 2;
    if (index * PAGE_TOKENS < w.end) {
        const int page = __ldcg(p.batch.pages + w.first_page + index);
        const char *run = (const char *)page_run<Stored>(p, page, quad % 2, w.kv_head);
        for (unsigned at = threadIdx.x % QUAD_LANES * LINE_BYTES;
             at < PAGE_TOKENS * p.heads.size * sizeof(Stored); at += QUAD_LANES * LINE_BYTES) {
            prefetch_to_l2(run + at);
        }
    }
}

/* Includes await_inputs(), as late as the pages allow. */
template <class T, class Shape>
static DEVICE void produce_work(const attention_problem &p, const CUtensorMap &map,
                                stage_ring<Shape> &ring, const decode_work &w, bool is_first) {
    /* The pages before this one lie behind the window, and may have been freed. */
    const int first_held = first_visible_key(w.position, p.mask.window) / PAGE_TOKENS;
    if (!p.has_settled_pages) {
        if (HOPPER_CODE && is_first) {
            guess_pages<T, Shape>(p, w, max(w.first_key / PAGE_TOKENS, first_held));
        }
        await_inputs(p);
    }
    int lane_page = 0; /* the lanes hold 32 page numbers at a time */
#pragma unroll 1
    for (int key = w.first_key, lane = 0; key < w.end;
         key += TILE_KEYS, lane = (lane + TILE_PAGES) % WARP_LANES) {
        if (lane == 0) {
            const int index = key / PAGE_TOKENS + threadIdx.x % WARP_LANES;
            const bool is_held = index >= first_held && index * PAGE_TOKENS < w.end;
            lane_page = is_held ? __ldcg(p.batch.pages + w.first_page + index) : 0;
        }
        const tile_pages from = {
            w.kv_head,
            {__shfl_sync(ALL_LANES, lane_page, lane), __shfl_sync(ALL_LANES, lane_page, lane + 1)},
            {key / PAGE_TOKENS < first_held ? 0 : w.end - key, w.end - key - PAGE_TOKENS}};
        if (is_first && p.has_settled_pages && key + TILE_KEYS > w.position - MAX_DRAFT_TOKENS) {
            prefetch_tile<T, Shape>(p, from);
            await_inputs(p);
        }
#pragma unroll 1
        for (int load = 0; load < Shape::SLICES + Shape::VALUE_SLICES; load++) {
            const bool is_value = load >= Shape::SLICES;
            fill_stage<T>(p, map, ring, from, is_value,
                          is_value ? w.first_slice + load - Shape::SLICES : load);
        }
    }
    await_inputs(p);
}

/* The producer posts each further work to the consumers, and is at most one ahead of them. */
template <class T, class Shape>
static DEVICE void produce(const attention_problem &p, const CUtensorMap &map,
                           stage_ring<Shape> ring, decode_work w, work_list list,
                           decode_work *posted) {
    for (bool is_first = true; w.span_index >= 0; is_first = false) {
        produce_work<T>(p, map, ring, w, is_first);
        if (!list.has_claims()) {
            break;
        }
        if (!is_first) {
            named_barrier_sync(WORK_TAKEN, N_THREADS);
        }
        int next = 0;
        if (threadIdx.x % WARP_LANES == 0) {
            next = list.claim(p);
        }
        next = __shfl_sync(ALL_LANES, next, 0);
        w.span_index = -1;
        if (next < list.n_works) {
            w = work_at<Shape>(p, next, list.n_shares);
        }
        if (threadIdx.x % WARP_LANES == 0) {
            *posted = w;
        }
        __syncwarp();
        named_barrier_arrive(WORK_POSTED, N_THREADS);
    }
    copies_commit();
    copies_wait<0>();
}

/* By all the consumers. False if there is none. */
static DEVICE bool take_next_work(decode_work &w, work_list list, const decode_work *posted) {
    if (!list.has_claims()) {
        return false;
    }
    named_barrier_sync(WORK_POSTED, N_THREADS);
    w = *posted;
    if (w.span_index >= 0) {
        named_barrier_arrive(WORK_TAKEN, N_THREADS);
    }
    return w.span_index >= 0;
}

#endif
