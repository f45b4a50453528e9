/* Prefill attention with wgmma, warp-specialised as in FlashAttention-3, with one block per SM. Its
 * first warpgroup is the producer. Each of the others owns 64 query rows, or under a head of 512
 * half of their columns.
 *
 * The tensor cores and the softmax limit it about equally, so one warpgroup's softmax runs during
 * the others' MMAs. Under a head of 256 two warpgroups take turns to start theirs (ping-pong). */
#include <algorithm>

#include "kernels/cuda/attention/prefill_pipeline.cuh"
#include "kernels/cuda/ptx/wgmma.cuh"

#if HOPPER_CODE

/* A warpgroup's barrier holds it until the other has started its MMAs. Narrow heads gain nothing
 * by it, and under a head of 512 the ring is too short for one to run a turn ahead. */
template <class Head> struct mma_turns {
    using layout = prefill_layout<Head>;
    static constexpr bool ARE_TAKEN = layout::IS_WIDE && layout::BLOCK_ROWS == 2 * WARPGROUP_ROWS;
    int warpgroup;

    DEVICE void await() const {
        if constexpr (ARE_TAKEN) {
            named_barrier_sync(FIRST_TURN + warpgroup, 2 * WARPGROUP_THREADS);
        }
    }

    DEVICE void pass() const {
        if constexpr (ARE_TAKEN) {
            named_barrier_arrive(FIRST_TURN + 1 - warpgroup, 2 * WARPGROUP_THREADS);
        }
    }
};

/* One warpgroup's share of a block of query rows. */
template <class T, class Head> struct prefill_consumer {
    using layout = prefill_layout<Head>;
    static constexpr int D = Head::D;
    static constexpr bool SHARES_ROWS = layout::COLUMNS < Head::SIZE;
    const attention_problem &p;
    const query_block &block;
    tile_pipelines<Head> &pipelines;
    const int warpgroup;
    merged_segments<layout::COLUMNS> merged;
    const mma_turns<Head> turns = {warpgroup};
    const int first_row = SHARES_ROWS ? 0 : warpgroup * WARPGROUP_ROWS;
    const int own_row = first_row + threadIdx.x % WARPGROUP_THREADS / WARP_LANES * WARP_QUERY_ROWS +
                        threadIdx.x % WARP_LANES / QUAD_LANES;
    /* The shuffles tell the compiler that these are the same in all lanes. */
    const int first_tile = __shfl_sync(ALL_LANES, block.first_tile, 0);
    const int last_tile = __shfl_sync(ALL_LANES, block.last_tile, 0);
    row_state states[2] = {};
    float values[layout::COLUMNS / 8][4] = {};

    /* What a tile's softmax asks of the values before it. */
    struct correction {
        bool starts_segment;
        row_state closed[2];
        float factors[2];
    };

    /* The first slice of K has been awaited. It releases all but the last. */
    DEVICE void start_scores(float (&scores)[TILE_FRAGMENTS][4]) {
        auto chunks = [](int step, int n_rows) {
            return 2 * step / PANEL_CHUNKS * n_rows * PANEL_CHUNKS + 2 * step % PANEL_CHUNKS;
        };
        auto &ring = pipelines.ring;
        const uint64_t query =
            wgmma_tile<layout::BLOCK_ROWS>(pipelines.query.tile() + first_row * PANEL_ROW_BYTES);
#pragma unroll
        for (int slice = 0; slice < Head::SLICES; slice++) {
            const uint64_t keys =
                wgmma_tile<TILE_KEYS>(slice == 0 ? ring.tile() : ring.await_full(1));
            wgmma_begin();
#pragma unroll
            for (int step = 0; step < D / 16; step++) {
                const uint64_t a =
                    wgmma_moved(query, chunks(slice * D / 16 + step, layout::BLOCK_ROWS));
                if (slice + step == 0) {
                    wgmma_shared<T, false>(scores, a, keys);
                } else {
                    wgmma_shared<T, true>(scores, a, wgmma_moved(keys, chunks(step, TILE_KEYS)));
                }
            }
            wgmma_commit();
            if (slice > 0) {
                wgmma_wait<1>();
                ring.release();
            }
        }
    }

    /* Once the scores are whole. */
    DEVICE correction weigh(float (&scores)[TILE_FRAGMENTS][4], const tile_mask &mask, int tile) {
        pin_registers(scores);
        pipelines.ring.release();
        if (tile == last_tile) {
            pipelines.query.release();
        }
        correction next = {tile > first_tile && starts_segment(tile), {states[0], states[1]}, {}};
        if (next.starts_segment) {
            states[0] = states[1] = {};
        }
        mask.apply(p, scores, tile);
        const float scale = scale_after_mask(p.mask, score_scale(p));
#pragma unroll
        for (int half = 0; half < 2; half++) {
            next.factors[half] = softmax_tile(scores, half, scale, states[half]);
        }
        return next;
    }

    DEVICE void correct(const correction &c) {
        if (c.starts_segment) {
            merged.add(values, c.closed);
        } else if (__any_sync(ALL_LANES, c.factors[0] != 1.0F || c.factors[1] != 1.0F)) {
            scale_values(values, 0, c.factors[0]);
            scale_values(values, 1, c.factors[1]);
        }
    }

    /* The first slice of V is `ahead` stages on. It releases all but the last. */
    DEVICE void start_values(uint32_t (&weights)[TILE_STEPS][4], int ahead) {
        pin_registers(values);
        pin_registers(weights);
#pragma unroll
        for (int slice = 0; slice < layout::COLUMNS / D; slice++) {
            const uint64_t tile = wgmma_tile<TILE_KEYS>(pipelines.ring.await_full(ahead + slice));
            auto &sums = *(float(*)[D / 8][4]) values[slice * D / 8];
            wgmma_begin();
#pragma unroll
            for (int step = 0; step < TILE_STEPS; step++) {
                wgmma_registers<T, true>(sums, weights[step],
                                         wgmma_moved(tile, 16 * step * PANEL_CHUNKS));
            }
            wgmma_commit();
            if (slice > 0) {
                wgmma_wait<1>();
                pipelines.ring.release();
            }
        }
    }

    DEVICE void take_values(uint32_t (&weights)[TILE_STEPS][4]) {
        wgmma_wait<0>();
        pin_registers(values);
        pin_registers(weights);
        pipelines.ring.release();
    }

    /* The slices of V that belong to the other warpgroup, if that is number `owner`. */
    DEVICE void skip_values(int owner) {
        for (int slice = 0; SHARES_ROWS && owner != warpgroup && slice < layout::COLUMNS / D;
             slice++) {
            pipelines.ring.await_full();
            pipelines.ring.release();
        }
    }

    /* A tile's softmax also runs during P V of the one before. */
    DEVICE void run_looking_ahead() {
        float scores[TILE_FRAGMENTS][4];
        uint32_t weights[TILE_STEPS][4];
        pipelines.ring.await_full();
        start_scores(scores);
        const tile_mask mask(p, block, own_row);
        wgmma_wait<0>();
        correction pending = weigh(scores, mask, first_tile);
        if (first_tile < last_tile) {
            pipelines.ring.await_full();
        }
        pack_weights<T>(scores, weights);
#pragma unroll 1
        for (int tile = first_tile + 1; tile <= last_tile; tile++) {
            start_scores(scores);
            correct(pending);
            start_values(weights, 1);
            wgmma_wait<1>();
            pending = weigh(scores, mask, tile);
            pin_registers(scores);
            /* A branch on the sums, which are never negative, keeps ptxas from moving the wait for
             * P V up before the softmax. */
            if (tile < last_tile || states[0].sum + states[1].sum < 0.0F) {
                pipelines.ring.await_full(1);
            }
            take_values(weights);
            pack_weights<T>(scores, weights);
        }
        correct(pending);
        start_values(weights, 0);
        take_values(weights);
    }

    /* A turn is P V of one tile and Q K^T of the next. */
    DEVICE void run_in_order() {
        const tile_mask mask(p, block, own_row);
        turns.await();
#pragma unroll 1
        for (int tile = first_tile; tile <= last_tile; tile++) {
            float scores[TILE_FRAGMENTS][4];
            uint32_t weights[TILE_STEPS][4];
            pipelines.ring.await_full();
            start_scores(scores);
            turns.pass();
            wgmma_wait<0>();
            const correction pending = weigh(scores, mask, tile);
            pack_weights<T>(scores, weights);
            pin_registers(weights);
            correct(pending);
            turns.await();
            skip_values(0);
            start_values(weights, 0);
            take_values(weights);
            skip_values(1);
        }
        turns.pass();
    }

    DEVICE void run() {
        if constexpr (layout::LOOKS_AHEAD) {
            run_looking_ahead();
        } else {
            run_in_order();
        }
        merged.template finish<T>(p, block, own_row, SHARES_ROWS ? warpgroup * layout::COLUMNS : 0,
                                  values, states);
    }
};

template <class T, class Head>
static DEVICE void consume(const attention_problem &p, tile_pipelines<Head> pipelines,
                           const posted_works &posted, int warpgroup, char *merged_memory) {
    const mma_turns<Head> turns = {warpgroup};
    const int warp = (threadIdx.x - COPY_THREADS) / WARP_LANES;
    if (warpgroup == 1) {
        turns.pass();
    }
    for (;;) {
        pipelines.query.await_full();
        fence_async_proxy();
        const query_block &block = posted.blocks[pipelines.query.count % 2];
        if (__all_sync(ALL_LANES, block.n_rows == 0)) {
            break;
        }
        prefill_consumer<T, Head>{p, block, pipelines, warpgroup, {merged_memory, warp}}.run();
    }
    if (warpgroup == 0) {
        turns.await();
    }
}

#endif

template <class T, class Head, bool IS_FP8>
static __global__ void __launch_bounds__(prefill_layout<Head>::N_THREADS, 1)
    prefill_wgmma_kernel([[maybe_unused]] const __grid_constant__ attention_problem p,
                         [[maybe_unused]] const __grid_constant__ CUtensorMap map) {
#if HOPPER_CODE
    using layout = prefill_layout<Head>;
    /* FP8 tiles pass through the producer's registers. */
    constexpr int PRODUCER_REGISTERS = layout::LOOKS_AHEAD && IS_FP8        ? 72
                                       : layout::N_WARPGROUPS > 2 || IS_FP8 ? 56
                                                                            : 40;
    constexpr int ALL_REGISTERS = layout::N_WARPGROUPS > 2 ? 512 : 504;
    __shared__ posted_works posted;
    extern __shared__ __align__(128) char shared[];
    const uint32_t memory = round_up<uint32_t>(shared_address(shared), SWIZZLE_ALIGNMENT);
    if (threadIdx.x <= layout::N_STAGES) {
        const uint32_t full = memory + layout::BARRIERS + threadIdx.x * 2 * sizeof(uint64_t);
        barrier_init(full, threadIdx.x == 0 ? COPY_THREADS + 1 : IS_FP8 ? COPY_THREADS : 1);
        barrier_init(full + sizeof(uint64_t), layout::N_CONSUMER_WARPS);
        fence_async_proxy();
    }
    if (!IS_FP8 && threadIdx.x == WARP_LANES) {
        tma_prefetch_map(map);
    }
    __syncthreads();
    /* In this order, since the decode kernel comes next and does not wait for this one. */
    await_previous_kernel();
    let_next_kernel_start();
    /* The shuffle tells the compiler that this is the same in all lanes. */
    const int warpgroup = __shfl_sync(ALL_LANES, (int)threadIdx.x / WARPGROUP_THREADS - 1, 0);
    const tile_pipelines<Head> pipelines = {{memory}, {memory}};
    if (warpgroup < 0) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(PRODUCER_REGISTERS));
        prefill_producer<T, Head, IS_FP8>{p, map, pipelines, posted}.run();
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(
            (ALL_REGISTERS - PRODUCER_REGISTERS) / layout::N_WARPGROUPS));
        consume<T>(p, pipelines, posted, warpgroup,
                   layout::IS_WIDE ? p.plan.wide_merged + blockIdx.x * WIDE_MERGED_BYTES
                                   : shared + (memory - shared_address(shared)) + layout::MERGED);
    }
#endif
}

void attention_prefill_wgmma(queue &q, const attention_problem &problem) {
    with_attention_shape(problem, [&](auto element, auto head) {
        using T = decltype(element);
        using Head = decltype(head);
        using layout = prefill_layout<Head>;
        const int n_blocks = std::min(
            {count_prefill_blocks(q, problem, layout::BLOCK_ROWS), q.gpu.n_sms, MAX_WGMMA_BLOCKS});
        launch(q,
               problem.cache.is_fp8 ? prefill_wgmma_kernel<T, Head, true>
                                    : prefill_wgmma_kernel<T, Head, false>,
               {dim3(n_blocks), layout::N_THREADS, layout::BYTES + SWIZZLE_ALIGNMENT}, problem,
               page_map(q, problem));
    });
}
