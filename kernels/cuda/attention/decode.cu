/* Decode attention, split-KV as in Flash-Decoding. A block takes one item of the plan for one KV
 * head at a time, with K and V as the MMAs' A operands and the group's query heads as B's columns,
 * so they are read once for the group. Bound by memory bandwidth, or with few sequences by latency.
 *
 * The four consumer warps share the keys of Q K^T and the columns of P V, and each repeats the
 * small softmax between; no sum is cut, so the bits are those of one warp working alone. While SMs
 * would idle, each slice of a wide head's V gets its own block. */
#include <algorithm>

#include "kernels/cuda/attention/decode_merge.cuh"

constexpr int WARP_KEYS = TILE_KEYS / CONSUMER_WARPS;
constexpr int SCORE_STRIDE = TILE_KEYS + 8; /* keeps a half-warp's rows in different banks */

using operand = const uint32_t (&)[4];

/* One page of a 16-bit tile in shared memory. */
template <int D> struct plain_page {
    static constexpr int BYTES = PAGE_TOKENS * PANEL_ROW_BYTES; /* to the tile's next */
    uint32_t memory;

    /* Calls use(step, operand) for the 16 keys from `first_key`, by 16 columns a step. */
    template <class T, class Use> DEVICE void each_key_operand(int first_key, Use use) const {
        const unsigned lane = threadIdx.x % WARP_LANES;
#pragma unroll
        for (int step = 0; step < D / 16; step++) {
            uint32_t words[4];
            load_fragments(words, memory + tile_offset<TILE_KEYS>(first_key + lane % 16,
                                                                  2 * step + lane / 16));
            use(step, words);
        }
    }

    /* Calls use(step, j, operand) for N times 16 columns of V, transposed, by 16 keys a step. */
    template <class T, int N, class Use>
    DEVICE void each_value_operand(int first_column, Use use) const {
        const unsigned lane = threadIdx.x % WARP_LANES;
#pragma unroll
        for (int k = 0; k < N * PAGE_TOKENS / 16; k++) {
            const int chunk = first_column / CHUNK_ELEMENTS + k % N * 2 + lane / 8 % 2;
            uint32_t words[4];
            load_fragments_transposed(words,
                                      memory + k / N * 16 * PANEL_ROW_BYTES +
                                          tile_offset<TILE_KEYS>(lane % 8 + lane / 16 * 8, chunk));
            use(k / N, k % N, words);
        }
    }
};

/* In the softmax a quad of lanes has one of a half's 8 heads. In an MMA's result a lane has two,
 * and its sum number i is of head i % 2 of those, and of row own_quad() + 8 * (i / 2). */
static DEVICE int own_quad() {
    return threadIdx.x % WARP_LANES / QUAD_LANES;
}

static DEVICE int summed_head(int i) {
    return threadIdx.x % QUAD_LANES * 2 + i % 2;
}

static DEVICE floats<2> of_summed_heads(float of_own_head) {
    return {__shfl_sync(ALL_LANES, of_own_head, summed_head(0) * QUAD_LANES),
            __shfl_sync(ALL_LANES, of_own_head, summed_head(1) * QUAD_LANES)};
}

/* One half's sums over keys, as a warp holds them: its share of each slice's columns. */
template <class Shape> struct segment_sums {
    static constexpr int FRAGMENTS = Shape::D / 16 / CONSUMER_WARPS; /* of a slice */
    static constexpr int COUNT = 4 * FRAGMENTS * Shape::VALUE_SLICES;
    row_state state;
    float values[COUNT / 4][4] = {};

    static DEVICE int column_of(const decode_work &w, int i) {
        const int fragment = threadIdx.x / WARP_LANES * FRAGMENTS + i / 4 % FRAGMENTS;
        return (w.first_slice + i / 4 / FRAGMENTS) * Shape::D + 16 * fragment + i / 2 % 2 * 8 +
               own_quad();
    }

    DEVICE void scale(float factor) {
        const floats<2> factors = of_summed_heads(factor);
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            values[i / 4][i % 4] = __fmul_rn(values[i / 4][i % 4], factors.at[i % 2]);
        }
    }

    DEVICE void merge(const segment_sums &segment) {
        const merge_factors factors = merge_segment(state, close_segment(segment.state));
        const floats<2> of_total = of_summed_heads(factors.of_total);
        const floats<2> of_segment = of_summed_heads(factors.of_segment);
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            values[i / 4][i % 4] = merge_factors{of_total.at[i % 2], of_segment.at[i % 2]}.apply(
                values[i / 4][i % 4], segment.values[i / 4][i % 4]);
        }
    }

    /* `first` is the half's first head among the work's. */
    DEVICE void store_partial(const attention_problem &p, const decode_work &w, int first) const {
        const size_t partial = first_partial(p, w.span_index, w.first_head + first) + w.part;
        if (threadIdx.x < WARP_LANES && threadIdx.x % QUAD_LANES == 0 &&
            first + own_quad() < w.n_heads) {
            p.plan.partial_norms[partial + own_quad() * p.plan.max_segments] = {state.max,
                                                                                state.sum};
        }
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            float *to = p.plan.partial_values +
                        (partial + summed_head(i) * p.plan.max_segments) * p.heads.size;
            if (first + summed_head(i) < w.n_heads && column_of(w, i) < p.heads.size) {
                to[column_of(w, i)] = values[i / 4][i % 4];
            }
        }
    }

    template <class T>
    DEVICE void store_whole(const attention_problem &p, const decode_work &w, int first) const {
        const size_t line = (size_t)w.row * p.heads.n_query + w.first_head + first;
        auto each_value = [&](auto visit) {
#pragma unroll
            for (int i = 0; i < COUNT; i++) {
                if (first + summed_head(i) < w.n_heads && column_of(w, i) < p.heads.size) {
                    visit(i, (line + summed_head(i)) * p.heads.size + column_of(w, i));
                }
            }
        };
        const floats<2> factors = of_summed_heads(
            output_factor(p, state, w.first_head + min(first + own_quad(), w.n_heads - 1)));
        auto store = [&](auto gate_of) {
            each_value([&](int i, size_t at) {
                store_output(p, at, floats<1>{values[i / 4][i % 4]}, factors.at[i % 2], gate_of(i));
            });
        };
        if (p.gate == nullptr) {
            store([](int) { return packed<T, 1>{}; });
        } else {
            packed<T, 1> gates[COUNT] = {};
            each_value([&](int i, size_t at) { gates[i] = fetch_gates<T, 1>(p, at); });
            store([&](int i) { return gates[i]; });
        }
    }
};

template <class T, class Shape> struct consumer {
    static constexpr int D = Shape::D;
    static constexpr int HALVES = Shape::HALVES;
    using page = std::conditional_t<Shape::IS_FP8, fp8_page<D>, plain_page<D>>;
    using sums = segment_sums<Shape>;
    using query_operands = uint32_t[HALVES][Shape::SIZE / 8];
    const attention_problem &p;
    stage_ring<Shape> ring;
    float *shared_scores; /* [2, 8 * HALVES, SCORE_STRIDE]: tiles take turns */
    int turn = 0;
    const int warp = threadIdx.x / WARP_LANES;

    DEVICE float *scores_of(int head) const {
        return shared_scores + (turn * 8 * HALVES + head) * SCORE_STRIDE;
    }

    /* Heads past the last repeat it. */
    static DEVICE int own_head(const decode_work &w, int half) {
        return w.first_head + min(8 * half + own_quad(), w.n_heads - 1);
    }

    DEVICE void score_tile(const query_operands &query) {
        const int warp_key = warp * WARP_KEYS;
        float scores[HALVES][WARP_KEYS / 16][4] = {};
#pragma unroll
        for (int slice = 0; slice < Shape::SLICES; slice++) {
            const page keys = {ring.await_full() + warp_key / PAGE_TOKENS * page::BYTES};
#pragma unroll
            for (int j = 0; j < WARP_KEYS / 16; j++) {
                keys.template each_key_operand<T>(
                    warp_key % PAGE_TOKENS + 16 * j, [&](int step, operand words) {
#pragma unroll
                        for (int half = 0; half < HALVES; half++) {
                            const uint32_t *pair = query[half] + slice * D / 8 + 2 * step;
                            mma<T>(scores[half][j], words, pair[0], pair[1]);
                        }
                    });
            }
            ring.release();
        }
#pragma unroll
        for (int half = 0; half < HALVES; half++) {
#pragma unroll
            for (int i = 0; i < WARP_KEYS / 4; i++) {
                scores_of(8 * half + summed_head(i))[warp_key + i / 2 * 8 + own_quad()] =
                    scores[half][i / 4][i % 4];
            }
        }
        named_barrier_sync(CONSUMERS, CONSUMER_THREADS);
    }

    DEVICE void weigh_tile(const decode_work &w, int key, sums (&segment)[HALVES],
                           uint32_t (&weights)[TILE_STEPS][4]) {
        const float scale = score_scale(p);
        float scores[TILE_FRAGMENTS][4] = {};
#pragma unroll
        for (int k = 0; k < HALVES * TILE_FRAGMENTS; k++) {
            const int half = k / TILE_FRAGMENTS;
            const int j = k % TILE_FRAGMENTS;
            const float2 pair =
                *(const float2 *)(scores_of(8 * half + own_quad()) + 8 * j + summed_head(0));
            scores[j][2 * half] = pair.x;
            scores[j][2 * half + 1] = pair.y;
        }
        if (key + TILE_KEYS > w.position + 1 || p.mask.bias != nullptr ||
            key < first_visible_key(w.position, p.mask.window)) {
#pragma unroll
            for (int half = 0; half < HALVES; half++) {
                mask_scores(scores, half, key,
                            view_of(p.mask, w.span_index, own_head(w, half), w.position), scale);
            }
        }
#pragma unroll
        for (int half = 0; half < HALVES; half++) {
            segment[half].scale(
                softmax_tile(scores, half, scale_after_mask(p.mask, scale), segment[half].state));
        }
        pack_weights<T>(scores, weights);
        turn ^= 1;
    }

    DEVICE void sum_tile(const decode_work &w, int key, sums (&segment)[HALVES]) {
        constexpr int PAGE_STEPS = TILE_STEPS / TILE_PAGES;
        uint32_t weights[TILE_STEPS][4];
        /* The wait comes first, so that the loads of V can start during the softmax. */
        ring.await_full();
        weigh_tile(w, key, segment, weights);
#pragma unroll
        for (int slice = 0; slice < Shape::VALUE_SLICES; slice++) {
            const uint32_t stage = slice == 0 ? ring.memory() : ring.await_full();
#pragma unroll
            for (int index = 0; index < TILE_PAGES; index++) {
                page{stage + index * page::BYTES}.template each_value_operand<T, sums::FRAGMENTS>(
                    warp * 16 * sums::FRAGMENTS, [&](int step, int j, operand words) {
                        const uint32_t *own = weights[index * PAGE_STEPS + step];
#pragma unroll
                        for (int half = 0; half < HALVES; half++) {
                            mma<T>(segment[half].values[slice * sums::FRAGMENTS + j], words,
                                   own[half], own[2 + half]);
                        }
                    });
            }
            ring.release();
        }
    }

    DEVICE void sum_part(const decode_work &w, sums (&total)[HALVES]) {
        query_operands query;
#pragma unroll
        for (int half = 0; half < HALVES; half++) {
            const size_t line = (size_t)w.row * p.heads.n_query + own_head(w, half);
            const T *from = (const T *)p.query + line * p.heads.size + summed_head(0);
#pragma unroll
            for (int j = 0; j < Shape::SIZE / 8; j++) {
                query[half][j] = 8 * j < p.heads.size ? *(const uint32_t *)(from + 8 * j) : 0;
            }
        }
        sums segment[HALVES];
#pragma unroll 1
        for (int key = w.first_key; key < w.end; key += TILE_KEYS) {
            score_tile(query);
            sum_tile(w, key, segment);
            if (key + TILE_KEYS >= w.end || starts_segment(key / TILE_KEYS + 1)) {
#pragma unroll
                for (int half = 0; half < HALVES; half++) {
                    total[half].merge(segment[half]);
                    segment[half] = {};
                }
            }
        }
    }

    DEVICE void run(const decode_work &w) {
        sums total[HALVES];
        sum_part(w, total);
        const bool is_whole = w.first_part == w.last_part;
#pragma unroll
        for (int half = 0; half < HALVES; half++) {
            if (is_whole) {
                total[half].template store_whole<T>(p, w, 8 * half);
            } else {
                total[half].store_partial(p, w, 8 * half);
            }
        }
        if (!is_whole && arrive<Shape>(p, w)) {
            merge_parts<T, Shape>(p, w);
        }
    }
};

template <class T, class Shape>
static DEVICE void run_works(const attention_problem &p, const decode_launch &launch, int n_items,
                             int n_shares, uint32_t barriers, char *shared) {
    __shared__ decode_work posted;
    const work_list list = {n_items * p.heads.n_kv * n_shares, n_shares,
                            runs_beside_prefill(p) ? 0 : (int)gridDim.x};
    int first = blockIdx.x;
    if (list.n_given == 0 && list.has_claims()) {
        __shared__ int claimed;
        if (threadIdx.x == 0) {
            claimed = list.claim(p);
        }
        __syncthreads();
        first = claimed;
        if (first >= list.n_works) {
            return;
        }
    }
    /* With one slice the grid is no larger than the list's room, so the first item is read beside
     * the count. */
    decode_work w =
        work_at<Shape>(p, Shape::SLICES == 1 || first < list.n_works ? first : 0, n_shares);
    if (first >= list.n_works) {
        return;
    }
    const int n_loads =
        divide_up(w.end - w.first_key, TILE_KEYS) * (Shape::SLICES + Shape::VALUE_SLICES);
    const uint32_t stages = round_up<uint32_t>(shared_address(shared), SWIZZLE_ALIGNMENT);
    const stage_ring<Shape> ring = {stages, barriers, launch.n_stages,
                                    list.has_claims() || n_loads > launch.n_stages};
    if (__shfl_sync(ALL_LANES, threadIdx.x, 0) == CONSUMER_THREADS) {
        produce<T>(p, launch.page_map, ring, w, list, &posted);
        return;
    }
    char *after_stages = shared + (stages - shared_address(shared)) +
                         launch.n_stages * count_stage_bytes(Shape::D, Shape::IS_FP8);
    consumer<T, Shape> own = {p, ring, (float *)after_stages};
    await_inputs(p);
    do {
        if (w.first_key < w.end) { /* or else the window hides it */
            own.run(w);
        }
    } while (take_next_work(w, list, &posted));
}

template <class T, class Head, int HALVES, bool IS_FP8>
static __global__ void __launch_bounds__(N_THREADS, most_decode_blocks(Head::SIZE, IS_FP8))
    decode_kernel(const __grid_constant__ attention_problem p,
                  const __grid_constant__ decode_launch launch) {
    using whole = decode_shape<Head, Head::SLICES, HALVES, IS_FP8>;
    __shared__ uint64_t barriers[2 * MAX_STAGES];
    extern __shared__ __align__(128) char shared[];
    let_next_kernel_start();
    if (threadIdx.x < MAX_STAGES) {
        barrier_init(shared_address(barriers + 2 * threadIdx.x), whole::USES_TMA ? 1 : WARP_LANES);
        barrier_init(shared_address(barriers + 2 * threadIdx.x + 1),
                     whole::USES_TMA ? CONSUMER_WARPS : CONSUMER_THREADS);
    }
    if constexpr (whole::USES_TMA) {
        if (threadIdx.x == CONSUMER_THREADS) {
            tma_prefetch_map(launch.page_map);
        }
        fence_async_proxy();
    }
    warm_parameter(p);
    if (runs_beside_prefill(p)) {
        __threadfence(); /* in place of the wait, so that no stale line of L1 is read */
    }
    __syncthreads();
    const int n_items = __ldcg(p.plan.n_decode_items);
    if (Head::SLICES > 1 && HALVES == 1 && n_items <= launch.max_split_items) {
        run_works<T, decode_shape<Head, 1, HALVES, IS_FP8>>(p, launch, n_items, Head::SLICES,
                                                            shared_address(barriers), shared);
    } else {
        run_works<T, whole>(p, launch, n_items, launch.n_head_blocks, shared_address(barriers),
                            shared);
    }
    if (blockIdx.x == gridDim.x - 1) {
        await_previous_kernel(); /* which keeps the next kernel behind the prefill kernel too */
    }
}

template <class T, class Head> static void launch_decode(queue &q, const attention_problem &p) {
    constexpr int STATIC_BYTES = 2048; /* with what the system keeps for a block */
    constexpr int MOST_HALVES = Head::SLICES <= 2 ? 2 : 1; /* or the registers run out */
    const bool is_fp8 = p.cache.is_fp8;
    const int group = p.heads.n_query / p.heads.n_kv;
    const int halves = group <= 8 ? 1 : MOST_HALVES;
    /* A slice counts its arrivals where one of the group's heads would. */
    const bool may_split =
        Head::SLICES > 1 && group <= 8 && group >= Head::SLICES && p.batch.prefixes == nullptr;
    decode_launch own = {};
    own.page_map = page_map(q, p);
    own.n_head_blocks = divide_up(group, 8 * halves);
    const int item_works = p.heads.n_kv * (may_split ? Head::SLICES : own.n_head_blocks);
    own.max_split_items = may_split ? q.gpu.n_sms / item_works : 0;

    const int n_segments =
        p.batch.max_context > 0
            ? std::min(segment_of(p.batch.max_context - 1) + 1, p.plan.max_segments)
            : p.plan.max_segments;
    const int64_t max_works = (int64_t)p.batch.n_spans * n_segments * item_works;
    const int sm_blocks = decode_blocks_per_sm(q.gpu, p.heads.size, is_fp8);
    const int stage_bytes = count_stage_bytes(Head::D, is_fp8);
    const int other_bytes = 2 * 8 * halves * SCORE_STRIDE * sizeof(float) + SWIZZLE_ALIGNMENT;
    own.n_stages =
        std::min((q.gpu.max_shared_bytes / sm_blocks - STATIC_BYTES - other_bytes) / stage_bytes,
                 MAX_STAGES);
    if (max_works <= q.gpu.n_sms) {
        /* A block has one segment at most, and leaves other kernels room to start beside it. */
        const int n_tiles = (segment_start(n_segments) - segment_start(n_segments - 1)) / TILE_KEYS;
        own.n_stages = std::min(own.n_stages, n_tiles * 2 * Head::SLICES);
    }
    auto kernel =
        halves == 1 ? decode_kernel<T, Head, 1, false> : decode_kernel<T, Head, MOST_HALVES, false>;
    if (is_fp8) {
        kernel = halves == 1 ? decode_kernel<T, Head, 1, true>
                             : decode_kernel<T, Head, MOST_HALVES, true>;
    }
    launch(q, kernel,
           {dim3(std::min<int64_t>(max_works, q.gpu.n_sms * sm_blocks)), N_THREADS,
            own.n_stages * stage_bytes + other_bytes},
           p, own);
}

void attention_decode(queue &q, const attention_problem &problem) {
    with_attention_shape(problem, [&](auto element, auto head) {
        launch_decode<decltype(element), decltype(head)>(q, problem);
    });
}
