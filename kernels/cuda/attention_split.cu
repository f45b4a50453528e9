/* Decode attention. A block takes one segment of one KV head of one sequence at a time, with the
 * group's query heads as the rows of a tensor-core tile, so K and V are read once for the group.
 * Bound by memory bandwidth, or with few sequences by latency.
 *
 * Pages stream through a ring: a tile's two of K, then its two of V. The four warps share the keys
 * of Q K^T and the columns of the product with V, and each repeats the small softmax between; no
 * sum is cut, so the bits are those of one warp working alone. The last block to finish a segment
 * of a head merges all of them. */
#include <algorithm>

#include "kernels/cuda/attention_math.cuh"
#include "kernels/cuda/tiles.cuh"

constexpr int N_THREADS = COPY_THREADS;
constexpr int N_WARPS = N_THREADS / WARP_LANES;
constexpr int WARP_KEYS = PAGE_TOKENS / N_WARPS;
constexpr int SCORE_STRIDE = TILE_KEYS + 8; /* keeps a half-warp's rows in different banks */
static_assert(MAX_SEGMENT_KEYS / PAGE_TOKENS <= WARP_LANES, "a lane holds each page number");

#ifndef SPLIT_STAGES
#define SPLIT_STAGES 4
#endif
#ifndef SPLIT_BLOCKS
#define SPLIT_BLOCKS 3
#endif
template <int D> constexpr int N_STAGES = SPLIT_STAGES *MAX_HEAD_SIZE / D;
constexpr int BLOCKS_PER_MULTIPROCESSOR = SPLIT_BLOCKS;
template <int D> constexpr int STAGE_BYTES = PAGE_TOKENS *D * 2;

struct split_work {
    int span_index;
    int row;
    int position;
    int kv_head;
    int first_head;
    int n_heads;
    int segment;
    int first_segment; /* the first that the window reaches */
    int last_segment;
    int first_key; /* at the start of a tile */
    int n_keys;
    const int32_t *pages; /* from first_key's */
};

static DEVICE split_work work_of(const attention_problem &p, const attention_item &item,
                                 int kv_head, int head_block, int block_heads) {
    int group = p.heads.n_query / p.heads.n_kv;
    int visible = first_visible_key(item.span.position, p.mask.window);
    split_work w;
    w.span_index = item.span_index;
    w.row = item.span.first_row;
    w.position = item.span.position;
    w.kv_head = kv_head;
    w.first_head = kv_head * group + head_block * block_heads;
    w.n_heads = min(block_heads, group - head_block * block_heads);
    w.segment = item.part;
    w.first_segment = segment_of(visible);
    w.last_segment = segment_of(w.position);
    w.first_key = max(segment_start(w.segment), visible / TILE_KEYS * TILE_KEYS);
    w.n_keys = min(segment_start(w.segment + 1), w.position + 1) - w.first_key;
    w.pages = p.batch.pages + item.span.first_page + w.first_key / PAGE_TOKENS;
    return w;
}

template <class T, int D> struct page_ring {
    static constexpr int TILE_LOADS = 2 * TILE_PAGES;
    const attention_problem &p;
    const split_work &w;
    uint32_t memory;
    int lane_page;
    int n_taken = 0;

    DEVICE page_ring(const attention_problem &problem, const split_work &work, uint32_t stages)
        : p(problem), w(work), memory(stages) {
        int lane = threadIdx.x % WARP_LANES;
        lane_page = lane * PAGE_TOKENS < w.n_keys ? w.pages[lane] : 0;
#pragma unroll
        for (int load = 0; load < N_STAGES<D> - 1; load++) {
            fetch(load);
        }
    }

    DEVICE uint32_t stage_of(unsigned load) const {
        return memory + load % N_STAGES<D> * STAGE_BYTES<D>;
    }

    DEVICE void fetch(unsigned load) const {
        int tile = load / TILE_LOADS;
        if (tile * TILE_KEYS < w.n_keys) {
            int index = tile * TILE_PAGES + load % TILE_PAGES;
            int page = __shfl_sync(ALL_LANES, lane_page, index);
            bool is_value = load % TILE_LOADS >= TILE_PAGES;
            copy_page<PAGE_TOKENS, D>(stage_of(load),
                                      page_run<T>(p.cache, p.heads, page, is_value, w.kv_head),
                                      w.n_keys - index * PAGE_TOKENS, p.heads.size);
        }
        copies_commit();
    }

    /* Waits for the next page and refills the stage of the one before. A block-wide barrier. */
    DEVICE uint32_t take() {
        copies_wait<N_STAGES<D> - 2>();
        __syncthreads();
        fetch(n_taken + N_STAGES<D> - 1);
        return stage_of(n_taken++);
    }
};

/* A segment's sums, as one warp holds them. HALVES of the tile's rows hold 8 heads each. */
template <int D, int HALVES> struct segment_sums {
    static constexpr int FRAGMENTS = D / 8 / N_WARPS;
    row_state states[HALVES];
    float values[FRAGMENTS][4] = {};
};

static DEVICE int own_head(int half) {
    return threadIdx.x % WARP_LANES / QUAD_LANES + 8 * half;
}

static DEVICE float2 *own_scores(float *shared_scores, int half, int key) {
    return (float2 *)(shared_scores + own_head(half) * SCORE_STRIDE + key) +
           threadIdx.x % QUAD_LANES;
}

template <class T, int D, int HALVES>
static DEVICE void score_tile(page_ring<T, D> &ring, const uint32_t (&query)[D / 16][4],
                              const row_view (&views)[HALVES], int tile_key, float scale,
                              float *shared_scores) {
    int warp_key = threadIdx.x / WARP_LANES * WARP_KEYS;
#pragma unroll
    for (int page = 0; page < TILE_PAGES; page++) {
        float scores[WARP_KEYS / 8][4];
        multiply_keys<T, PAGE_TOKENS>(scores, query, ring.take(), warp_key);
        int key = page * PAGE_TOKENS + warp_key;
#pragma unroll
        for (int half = 0; half < HALVES; half++) {
            mask_scores(scores, half, tile_key + key, views[half], scale);
#pragma unroll
            for (int j = 0; j < WARP_KEYS / 8; j++) {
                *own_scores(shared_scores, half, key + 8 * j) = {scores[j][2 * half],
                                                                 scores[j][2 * half + 1]};
            }
        }
    }
}

template <class T, int D, int HALVES>
static DEVICE void sum_tile(page_ring<T, D> &ring, float *shared_scores, float scale,
                            segment_sums<D, HALVES> &sums) {
    uint32_t stage = ring.take(); /* its barrier also publishes the scores */
    float scores[TILE_FRAGMENTS][4] = {};
#pragma unroll
    for (int half = 0; half < HALVES; half++) {
#pragma unroll
        for (int j = 0; j < TILE_FRAGMENTS; j++) {
            float2 pair = *own_scores(shared_scores, half, 8 * j);
            scores[j][2 * half] = pair.x;
            scores[j][2 * half + 1] = pair.y;
        }
        scale_values(sums.values, half, softmax_tile(scores, half, scale, sums.states[half]));
    }
    uint32_t weights[TILE_STEPS][4];
    pack_weights<T>(scores, weights);
    constexpr int PAGE_STEPS = TILE_STEPS / TILE_PAGES;
#pragma unroll
    for (int step = 0; step < TILE_STEPS; step++) {
        if (step > 0 && step % PAGE_STEPS == 0) {
            stage = ring.take();
        }
        multiply_values<T, PAGE_TOKENS>(sums.values, weights[step], stage, step % PAGE_STEPS,
                                        threadIdx.x / WARP_LANES * sums.FRAGMENTS);
    }
}

template <class T, int D, int HALVES>
static DEVICE segment_sums<D, HALVES> sum_segment(const attention_problem &p, const split_work &w,
                                                  char *shared) {
    page_ring<T, D> ring(p, w, shared_address(shared));
    float *shared_scores = (float *)(shared + N_STAGES<D> * STAGE_BYTES<D>);
    uint32_t query[D / 16][4] = {};
    row_view views[HALVES];
#pragma unroll
    for (int half = 0; half < HALVES; half++) {
        int head = w.first_head + min(own_head(half), w.n_heads - 1);
        size_t line = (size_t)w.row * p.heads.n_query + head;
        load_query(query, half, (const T *)p.query + line * p.heads.size, p.heads.size);
        views[half] = view_of(p.mask, w.span_index, head, w.position);
    }
    float scale = score_scale(p.heads.size);
    segment_sums<D, HALVES> sums;
    for (int key = 0; key < w.n_keys; key += TILE_KEYS) {
        score_tile(ring, query, views, w.first_key + key, scale, shared_scores);
        sum_tile(ring, shared_scores, scale_after_mask(p.mask, scale), sums);
    }
    return sums;
}

static DEVICE size_t first_partial(const attention_problem &p, const split_work &w, int head) {
    return ((size_t)w.span_index * p.heads.n_query + w.first_head + head) * p.plan.max_segments;
}

/* Writes the segment's sums for the merge or, where it is the only one, the output itself. */
template <class T, int D, int HALVES>
static DEVICE void store_segment(const attention_problem &p, const split_work &w,
                                 const segment_sums<D, HALVES> &sums) {
    const int size = p.heads.size;
    int first_column = threadIdx.x / WARP_LANES * 8 * sums.FRAGMENTS + threadIdx.x % QUAD_LANES * 2;
#pragma unroll
    for (int half = 0; half < HALVES; half++) {
        row_state state = close_segment(sums.states[half]);
        int head = own_head(half);
        size_t partial = first_partial(p, w, head) + w.segment;
        T *out = (T *)p.out + ((size_t)w.row * p.heads.n_query + w.first_head + head) * size;
        if (head < w.n_heads && first_column == 0) {
            p.plan.partial_norms[partial] = {state.max, state.sum};
        }
#pragma unroll
        for (int j = 0; j < sums.FRAGMENTS; j++) {
            int column = first_column + 8 * j;
            float2 pair = {sums.values[j][2 * half], sums.values[j][2 * half + 1]};
            if (head >= w.n_heads || column >= size) {
                continue;
            }
            if (w.first_segment == w.last_segment) {
                float factor = output_factor(state);
                *(uint32_t *)(out + column) = pack_pair<T>(pair.x * factor, pair.y * factor);
            } else {
                *(float2 *)(p.plan.partial_values + partial * size + column) = pair;
            }
        }
    }
}

/* True in the block that stored the last of these heads' segments, which may then read them all. */
static DEVICE bool arrives_last(const attention_problem &p, const split_work &w) {
    __syncthreads();
    bool is_last = false;
    if (threadIdx.x == 0 && w.first_segment != w.last_segment) {
        int32_t *arrivals = p.plan.arrivals + w.span_index * p.heads.n_query + w.first_head;
        int n_before;
        asm volatile("atom.acq_rel.gpu.global.add.s32 %0, [%1], 1;"
                     : "=r"(n_before)
                     : "l"(arrivals)
                     : "memory");
        is_last = n_before == w.last_segment - w.first_segment;
        if (is_last) {
            *arrivals = 0;
        }
    }
    return __syncthreads_or(is_last);
}

/* One thread merges eight columns of one head, with several segments' loads in flight. */
template <class T>
static DEVICE void merge_columns(const attention_problem &p, const split_work &w, int head,
                                 int column) {
    constexpr int IN_FLIGHT = 8;
    const int size = p.heads.size;
    const size_t first = first_partial(p, w, head);
    row_state total;
    floats<8> values = {};
    for (int segment = w.first_segment; segment <= w.last_segment; segment += IN_FLIGHT) {
        float2 norms[IN_FLIGHT];
        float4 parts[IN_FLIGHT][2];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++) {
            size_t partial = first + min(segment + i, w.last_segment);
            const float4 *from = (const float4 *)(p.plan.partial_values + partial * size + column);
            norms[i] = __ldcg(p.plan.partial_norms + partial);
            parts[i][0] = __ldcg(from);
            parts[i][1] = __ldcg(from + 1);
        }
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++) {
            /* Past the end, the last segment comes again as one that is wholly masked. */
            float maximum = segment + i <= w.last_segment ? norms[i].x : -INFINITY;
            merge_factors factors = merge_segment(total, {maximum, norms[i].y});
#pragma unroll
            for (int j = 0; j < 8; j++) {
                values.at[j] = factors.apply(values.at[j], (&parts[i][j / 4].x)[j % 4]);
            }
        }
    }
    float factor = output_factor(total);
#pragma unroll
    for (int j = 0; j < 8; j++) {
        values.at[j] *= factor;
    }
    size_t line = (size_t)w.row * p.heads.n_query + w.first_head + head;
    store_floats((T *)p.out + line * size + column, values);
}

template <class T, int D, int HALVES>
static __global__ void __launch_bounds__(N_THREADS, BLOCKS_PER_MULTIPROCESSOR)
    split_kernel(const __grid_constant__ attention_problem p, int n_head_blocks) {
    extern __shared__ __align__(128) char shared[];
    await_previous_kernel();
    const int item_works = p.heads.n_kv * n_head_blocks;
    /* The grid is no larger than the list's room, so the first item is read beside the count. */
    attention_item item = p.plan.split_items[blockIdx.x / item_works];
    const int n_works = *p.plan.n_split_items * item_works;
    for (int index = blockIdx.x; index < n_works; index += gridDim.x) {
        int within = index % item_works;
        split_work w = work_of(p, item, within / n_head_blocks, within % n_head_blocks, 8 * HALVES);
        item = p.plan.split_items[min(index + (int)gridDim.x, n_works - 1) / item_works];
        if (w.segment < w.first_segment) {
            continue;
        }
        store_segment<T>(p, w, sum_segment<T, D, HALVES>(p, w, shared));
        if (arrives_last(p, w)) {
            constexpr int HEAD_THREADS = D / 8;
            int column = threadIdx.x % HEAD_THREADS * 8;
            for (int head = threadIdx.x / HEAD_THREADS; head < w.n_heads && column < p.heads.size;
                 head += N_THREADS / HEAD_THREADS) {
                merge_columns<T>(p, w, head, column);
            }
        }
    }
}

void attention_split(queue &q, const attention_problem &problem) {
    int group = problem.heads.n_query / problem.heads.n_kv;
    int halves = group <= 8 ? 1 : 2;
    int n_head_blocks = divide_up(group, 8 * halves);
    int64_t max_works = (int64_t)problem.batch.n_spans * problem.plan.max_segments *
                        problem.heads.n_kv * n_head_blocks;
    int n_blocks =
        std::min<int64_t>(max_works, q.card.n_multiprocessors * BLOCKS_PER_MULTIPROCESSOR);
    with_attention_shape(problem, [&](auto element, auto padded_size) {
        using T = decltype(element);
        constexpr int D = padded_size;
        int shared_bytes = N_STAGES<D> * STAGE_BYTES<D> + 8 * halves * SCORE_STRIDE * sizeof(float);
        launch(q, halves == 1 ? split_kernel<T, D, 1> : split_kernel<T, D, 2>,
               {dim3(n_blocks), N_THREADS, shared_bytes}, problem, n_head_blocks);
    });
}
