/* Prefill attention with wgmma, warp-specialised as in FlashAttention-3. One block per SM takes
 * blocks of 128 query rows in turn. Its first warpgroup copies Q, K and V into shared memory; the
 * other two own 64 rows each.
 *
 * The tensor cores and exp limit it about equally, so they are overlapped twice: a warpgroup's
 * softmax of one tile runs during P V of the one before, and the two warpgroups take turns
 * to start their MMAs (ping-pong). */
#include <algorithm>

#include "kernels/cuda/attention/prefill.cuh"
#include "kernels/cuda/ptx/wgmma.cuh"

constexpr int N_COMPUTE_THREADS = 2 * WARPGROUP_THREADS;
constexpr int N_THREADS = COPY_THREADS + N_COMPUTE_THREADS;
constexpr int N_KV_STAGES = 2;

template <int D> struct shared_layout {
    static constexpr int TILE_BYTES = TILE_KEYS * D * 2;
    static constexpr int N_TILES = 1 + 2 * N_KV_STAGES;
    static constexpr int MERGED = N_TILES * TILE_BYTES;
    static constexpr int BARRIERS = MERGED + merged_segments<D, N_COMPUTE_THREADS>::SHARED_BYTES;
    static constexpr int BYTES = BARRIERS + 2 * N_TILES * sizeof(uint64_t);
    static_assert(WGMMA_BLOCK_ROWS == TILE_KEYS, "Q takes the room of one tile");
};

#if HOPPER_CODE

/* STAGES tiles from number FIRST on, each with a barrier for "full" and one for "empty". Every
 * thread counts its own way round. */
template <int D, int FIRST, int STAGES> struct tile_pipeline {
    uint32_t memory;
    unsigned count = 0;

    DEVICE uint32_t tile() const {
        return memory + (FIRST + count % STAGES) * shared_layout<D>::TILE_BYTES;
    }

    DEVICE uint32_t full() const {
        return memory + shared_layout<D>::BARRIERS +
               (FIRST + count % STAGES) * 2 * sizeof(uint64_t);
    }

    DEVICE uint32_t await_empty() const {
        barrier_wait(full() + sizeof(uint64_t), (count / STAGES + 1) % 2);
        return tile();
    }

    DEVICE void publish() {
        barrier_arrive_after_copies(full());
        count++;
    }

    DEVICE void publish_stores() {
        fence_async_proxy();
        barrier_arrive(full());
        count++;
    }

    DEVICE uint32_t await_full() const {
        barrier_wait(full(), count / STAGES % 2);
        fence_async_proxy();
        return tile();
    }

    DEVICE void release() {
        if (threadIdx.x % WARP_LANES == 0) {
            barrier_arrive(full() + sizeof(uint64_t));
        }
        count++;
    }
};

template <int D> struct tile_pipelines {
    tile_pipeline<D, 0, 1> query;
    tile_pipeline<D, 1, N_KV_STAGES> keys;
    tile_pipeline<D, 1 + N_KV_STAGES, N_KV_STAGES> values;
};

/* The plan lists work from longest to shortest, so odd rounds deal it out backwards. */
static DEVICE int work_index(int round) {
    return round * gridDim.x + (round % 2 == 0 ? blockIdx.x : gridDim.x - 1 - blockIdx.x);
}

template <class T, int D>
static DEVICE void copy_query(const attention_problem &p, const query_block &block, uint32_t tile) {
    constexpr int ROW_THREADS = 4;
#pragma unroll 1
    for (int row = threadIdx.x / ROW_THREADS; row < WGMMA_BLOCK_ROWS;
         row += COPY_THREADS / ROW_THREADS) {
        const T *head = (const T *)p.query + block.offset_of(p, row);
#pragma unroll
        for (int first = 0; first < D / CHUNK_ELEMENTS; first += ROW_THREADS) {
            int chunk = first + threadIdx.x % ROW_THREADS;
            bool is_real = chunk * CHUNK_ELEMENTS < p.heads.size;
            copy_chunk(tile + tile_offset<WGMMA_BLOCK_ROWS>(row, chunk),
                       is_real ? head + chunk * CHUNK_ELEMENTS : head, is_real);
        }
    }
}

/* Copies in the order of use: each K one tile ahead of the V. */
template <class T, int D, bool IS_FP8>
static DEVICE void copy_block(const attention_problem &p, const query_block &block,
                              tile_pipelines<D> &pipelines) {
    auto fill = [&](auto &pipeline, int tile, int2 tile_pages, bool is_value) {
        if constexpr (IS_FP8) {
            const fp8_tile_share<D> share = block.load_fp8_tile<D>(p, tile, tile_pages, is_value);
            share.template store<T>(pipeline.await_empty());
            pipeline.publish_stores();
        } else {
            block.copy_tile<T, D>(p, pipeline.await_empty(), tile, tile_pages, is_value);
            pipeline.publish();
        }
    };
    int2 pages = block.pages_of(p, block.first_tile);
    fill(pipelines.keys, block.first_tile, pages, false);
    copy_query<T, D>(p, block, pipelines.query.await_empty());
    pipelines.query.publish();
    int2 next_pages = block.pages_of(p, block.first_tile + 1);
#pragma unroll 1
    for (int tile = block.first_tile; tile <= block.last_tile; tile++) {
        int2 later_pages = block.pages_of(p, tile + 2);
        if (tile < block.last_tile) {
            fill(pipelines.keys, tile + 1, next_pages, false);
        }
        fill(pipelines.values, tile, pages, true);
        pages = next_pages;
        next_pages = later_pages;
    }
}

template <class T, int D>
static DEVICE void start_scores(float (&scores)[TILE_FRAGMENTS][4], uint32_t query_tile,
                                uint32_t key_tile) {
    uint64_t query = wgmma_tile<WGMMA_BLOCK_ROWS>(query_tile);
    uint64_t keys = wgmma_tile<TILE_KEYS>(key_tile);
    wgmma_begin();
    wgmma_shared<T, false>(scores, query, keys);
#pragma unroll
    for (int step = 1; step < D / 16; step++) {
        int chunks = 2 * step / PANEL_CHUNKS * TILE_KEYS * PANEL_CHUNKS + 2 * step % PANEL_CHUNKS;
        wgmma_shared<T, true>(scores, query + chunks, keys + chunks);
    }
    wgmma_commit();
}

template <class T, int N>
static DEVICE void start_values(float (&values)[N][4], uint32_t (&weights)[TILE_STEPS][4],
                                uint32_t value_tile) {
    uint64_t tile = wgmma_tile<TILE_KEYS>(value_tile);
    pin_registers(values);
    pin_registers(weights);
    wgmma_begin();
#pragma unroll
    for (int step = 0; step < TILE_STEPS; step++) {
        wgmma_registers<T>(values, weights[step], tile + 16 * step * PANEL_CHUNKS);
    }
    wgmma_commit();
}

/* Named barrier 1 + g holds warpgroup g until the other has started its MMAs. */
static DEVICE void await_turn(int warpgroup) {
    named_barrier_sync(1 + warpgroup, N_COMPUTE_THREADS);
}

static DEVICE void pass_turn(int warpgroup) {
    named_barrier_arrive(2 - warpgroup, N_COMPUTE_THREADS);
}

template <class T, int D>
static DEVICE void compute_block(const attention_problem &p, const query_block &block,
                                 tile_pipelines<D> &pipelines, int warpgroup,
                                 float4 *merged_values) {
    const int thread = threadIdx.x - COPY_THREADS;
    const int own_row = thread / WARP_LANES * 16 + thread % WARP_LANES / QUAD_LANES;
    const float mask_scale = score_scale(p);
    const float scale = scale_after_mask(p.mask, mask_scale);
    merged_segments<D, N_COMPUTE_THREADS> merged = {merged_values + thread};
    row_state states[2];
    float scores[TILE_FRAGMENTS][4];
    uint32_t weights[TILE_STEPS][4];
    float values[D / 8][4] = {};

    const uint32_t query = pipelines.query.await_full() + warpgroup * 64 * PANEL_ROW_BYTES;
    auto take_scores = [&](int tile) {
        pin_registers(scores);
        pipelines.keys.release();
        if (tile == block.last_tile) {
            pipelines.query.release();
        }
        block.mask_tile(p, scores, tile, own_row, mask_scale);
        return float2{softmax_tile(scores, 0, scale, states[0]),
                      softmax_tile(scores, 1, scale, states[1])};
    };
    auto take_values = [&]() {
        wgmma_wait<0>();
        pin_registers(values);
        pin_registers(weights);
        pipelines.values.release();
    };

    start_scores<T, D>(scores, query, pipelines.keys.await_full());
    wgmma_wait<0>();
    take_scores(block.first_tile);
    pack_weights<T>(scores, weights);
#pragma unroll 1
    for (int tile = block.first_tile + 1; tile <= block.last_tile; tile++) {
        uint32_t key_tile = pipelines.keys.await_full();
        await_turn(warpgroup);
        start_scores<T, D>(scores, query, key_tile);
        start_values<T>(values, weights, pipelines.values.await_full());
        pass_turn(warpgroup);

        const row_state earlier[2] = {states[0], states[1]};
        const bool is_new_segment = starts_segment(tile);
        if (is_new_segment) {
            states[0] = states[1] = {};
        }
        wgmma_wait<1>();
        float2 factors = take_scores(tile);
        pin_registers(scores);
        take_values();
        pack_weights<T>(scores, weights);
        if (is_new_segment) {
            merged.add(values, earlier);
        } else if (__any_sync(ALL_LANES, factors.x != 1.0F || factors.y != 1.0F)) {
            scale_values(values, 0, factors.x);
            scale_values(values, 1, factors.y);
        }
    }
    start_values<T>(values, weights, pipelines.values.await_full());
    take_values();
    merged.template finish<T>(p, block, own_row, values, states);
}

#endif

template <class T, int D, bool IS_FP8>
static __global__ void __launch_bounds__(N_THREADS, 1)
    prefill_wgmma_kernel([[maybe_unused]] const __grid_constant__ attention_problem p) {
#if HOPPER_CODE
    using layout = shared_layout<D>;
    extern __shared__ __align__(128) char shared[];
    const uint32_t memory = round_up<uint32_t>(shared_address(shared), SWIZZLE_ALIGNMENT);
    if (threadIdx.x < layout::N_TILES) {
        uint32_t full = memory + layout::BARRIERS + threadIdx.x * 2 * sizeof(uint64_t);
        barrier_init(full, COPY_THREADS);
        barrier_init(full + sizeof(uint64_t), N_COMPUTE_THREADS / WARP_LANES);
    }
    __syncthreads();
    /* In this order, since the decode kernel comes next and does not wait for this one. */
    await_previous_kernel();
    let_next_kernel_start();
    const int n_works = *p.plan.n_prefill_items * p.heads.n_kv;
    /* The shuffle tells the compiler that this is the same in all lanes. */
    const int warpgroup = __shfl_sync(ALL_LANES, (int)threadIdx.x / WARPGROUP_THREADS - 1, 0);
    tile_pipelines<D> pipelines = {{memory}, {memory}, {memory}};
    /* FP8 tiles pass through the copying threads' registers. */
    if (warpgroup < 0) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(IS_FP8 ? 72 : 56));
        for (int round = 0; work_index(round) < n_works; round++) {
            copy_block<T, D, IS_FP8>(p, query_block(p, work_index(round), WGMMA_BLOCK_ROWS),
                                     pipelines);
        }
        copies_commit();
        copies_wait<0>();
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(IS_FP8 ? 216 : 224));
        auto *merged = (float4 *)(shared + (memory - shared_address(shared)) + layout::MERGED);
        if (warpgroup == 1) {
            pass_turn(warpgroup);
        }
        for (int round = 0; work_index(round) < n_works; round++) {
            query_block block(p, work_index(round), WGMMA_BLOCK_ROWS);
            compute_block<T, D>(p, block, pipelines, warpgroup, merged);
        }
        if (warpgroup == 0) {
            await_turn(warpgroup);
        }
    }
#endif
}

void attention_prefill_wgmma(queue &q, const attention_problem &problem) {
    int n_blocks = std::min(max_query_blocks(problem, WGMMA_BLOCK_ROWS), q.gpu.n_sms);
    with_attention_shape(problem, [&](auto element, auto padded_size) {
        using T = decltype(element);
        constexpr int D = padded_size;
        launch(q,
               problem.cache.is_fp8 ? prefill_wgmma_kernel<T, D, true>
                                    : prefill_wgmma_kernel<T, D, false>,
               {dim3(n_blocks), N_THREADS, shared_layout<D>::BYTES + SWIZZLE_ALIGNMENT}, problem);
    });
}
