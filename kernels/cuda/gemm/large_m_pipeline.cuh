/* The large-M GEMM on Hopper: persistent and warp-specialised, with TMA and wgmma. A block takes
 * tiles in turn. Two producer warps fill the pipeline's stages, one with input rows and one, which
 * does not wait for the kernel before, with weights. One to three consumer warpgroups multiply 64
 * rows each with a Mainloop, and each of their warps then runs the epilogue for its own 16.
 *
 * Up to about 200 rows it is bound by reading the weights, or for a narrow matrix by what an SM can
 * take in from L2; beyond, by the tensor cores. The blocks of a cluster have neighbouring tiles,
 * and take turns to multicast the operand that they share. */
#ifndef GANNET_KERNELS_CUDA_GEMM_LARGE_M_PIPELINE_CUH
#define GANNET_KERNELS_CUDA_GEMM_LARGE_M_PIPELINE_CUH

#include <algorithm>

#include "kernels/cuda/gemm/epilogues.cuh"
#include "kernels/cuda/gemm/kernels.cuh"
#include "kernels/cuda/gemm/pacing.cuh"
#include "kernels/cuda/gemm/staging.cuh"
#include "kernels/cuda/gemm/tiles.cuh"
#include "kernels/cuda/ptx/cluster.cuh"
#include "kernels/cuda/ptx/wgmma.cuh"

constexpr int WARPGROUP_WARPS = WARPGROUP_THREADS / WARP_LANES;
constexpr int WIDE_THREADS = 3 * WARPGROUP_THREADS;
/* These rows are finished across the whole matrix first, and so stay in L2. */
constexpr int BAND_ROWS = 2048;

template <int W> constexpr int SLICE_WIDTH = large_m_slice_width(W);

/* Shared memory is as large_m_memory says. The counts are of whole clusters' tiles. */
struct large_m_plan {
    CUtensorMap matrix_map;
    CUtensorMap input_map;
    CUtensorMap output_map;
    gemm_operands input;
    large_m_tile tile;
    int n_panels;
    int n_down;
    int n_across;
    int band;
    int n_stages;
    int stage_bytes;
    int prefetch_offset;
    pacing pace;
    /* Of a panel of rows. wgmma may read further, and what that gives is never stored. */
    int rows_bytes;
};

#if HOPPER_CODE

/* One thread's way round the stages. */
struct stage_cursor {
    uint32_t stages;
    uint32_t barriers;
    int stage = 0;
    unsigned parity = 0;

    DEVICE uint32_t memory(const large_m_plan &p) const {
        return stages + stage * p.stage_bytes;
    }

    DEVICE uint32_t full() const {
        return barriers + stage * 2 * sizeof(uint64_t);
    }

    DEVICE uint32_t empty() const {
        return full() + sizeof(uint64_t);
    }

    DEVICE void advance(const large_m_plan &p) {
        if (++stage == p.n_stages) {
            stage = 0;
            parity ^= 1;
        }
    }

    /* The operands' descriptors, at the stage's first panel. */
    DEVICE uint64_t rows(const large_m_plan &p, int warpgroup) const {
        return wgmma_tile<1>(memory(p) + warpgroup * WARPGROUP_ROWS * PANEL_ROW_BYTES);
    }

    DEVICE uint64_t weights(const large_m_plan &p) const {
        return wgmma_tile<1>(memory(p) + p.tile.stage_panels * p.rows_bytes);
    }
};

/* By each consumer warp, once its MMAs on the stage have ended. */
DEVICE void release_stage(uint32_t empty) {
    if (const int lane = threadIdx.x % WARP_LANES; lane < cluster::n_blocks()) {
        barrier_arrive_in_block(empty, lane);
    }
}

/* Calls visit(first row, first output) for each of this block's tiles. */
template <class Visit> static DEVICE void each_tile(const large_m_plan &p, Visit visit) {
    const int n_clusters = gridDim.x / cluster::n_blocks();
#pragma unroll 1
    for (int index = cluster::index(); index < p.n_down * p.n_across; index += n_clusters) {
        const int top = index / (p.band * p.n_across) * p.band;
        const int height = min(p.band, p.n_down - top);
        const int within = index - top * p.n_across;
        const int down = (top + within % height) * p.tile.down + cluster::rank() % p.tile.down;
        const int across = within / height * p.tile.across + cluster::rank() / p.tile.down;
        visit(down * p.tile.n_warpgroups * WARPGROUP_ROWS, across * p.tile.width);
    }
}

/* The blocks that need the same box of an operand, and whose turn it is to fetch it. */
struct sharers {
    int count;
    int turn; /* 0 for this block's */
    uint16_t mask = 0;

    DEVICE sharers(int n_blocks, int rank_distance) : count(n_blocks) {
        turn = cluster::rank() / rank_distance % count;
        const int first = cluster::rank() - turn * rank_distance;
        for (int i = 0; i < count; i++) {
            mask |= 1 << (first + i * rank_distance);
        }
    }

    DEVICE bool takes_turn() {
        const bool is_own = turn == 0;
        turn = is_own ? count - 1 : turn - 1;
        return is_own;
    }

    DEVICE void load(uint32_t to, const CUtensorMap &map, int row, int panel, uint32_t full,
                     uint64_t policy) const {
        if (count > 1) {
            tma_load_multicast(to, map, row, panel, full, policy, mask);
        } else {
            tma_load(to, map, row, panel, full, policy);
        }
    }
};

static DEVICE void produce_rows(const large_m_plan &p, stage_cursor at) {
    sharers blocks(p.tile.across, p.tile.down);
    const uint64_t policy = evict_normally();
    await_previous_kernel();
    each_tile(p, [&](int first_row, int) {
#pragma unroll 1
        for (int panel = 0; panel < p.n_panels; panel += p.tile.stage_panels, at.advance(p)) {
            barrier_wait(at.empty(), at.parity ^ 1);
            barrier_expect(at.full(), p.stage_bytes);
            if (blocks.takes_turn()) {
                blocks.load(at.memory(p), p.input_map, first_row, panel, at.full(), policy);
            }
        }
    });
    /* A block must last until the others have made their last arrivals in it. */
    for (int i = 0; i < p.n_stages && cluster::n_blocks() > 1; i++, at.advance(p)) {
        barrier_wait(at.empty(), at.parity ^ 1);
    }
}

/* It waits only in its own turns: nothing holds the other stages back for it, so it could miss a
 * phase there. */
static DEVICE void produce_weights(const large_m_plan &p, stage_cursor at) {
    sharers blocks(p.tile.down, 1);
    const uint64_t policy = p.n_down == 1 ? evict_first() : evict_normally();
    const unsigned start = clock();
    int n_early = 0;
    each_tile(p, [&](int, int first_output) {
#pragma unroll 1
        for (int panel = 0; panel < p.n_panels; panel += p.tile.stage_panels, at.advance(p)) {
            if (blocks.takes_turn()) {
                barrier_wait(at.empty(), at.parity ^ 1);
                if (n_early < p.n_stages) {
                    /* The first stage is full once its rows have come. */
                    p.pace.await_time(start, n_early++, at.barriers);
                } else {
                    p.pace.await_window(at.barriers, p.n_stages, at.stage, at.parity);
                }
                blocks.load(at.memory(p) + p.tile.stage_panels * p.rows_bytes, p.matrix_map,
                            first_output, panel, at.full(), policy);
            }
        }
    });
}

/* A warp's 16 rows of a tile. A thread has row() and the one 8 below. */
struct warp_tile {
    int warpgroup;
    int first_row;
    int first_output;
    unsigned lane;

    DEVICE int row() const {
        return first_row + lane / 4;
    }

    /* After the mainloop. Or else the compiler works out the epilogue's addresses before it, and
     * they crowd its registers. */
    DEVICE void forget() {
        asm volatile("" : "+r"(lane), "+r"(first_row), "+r"(first_output));
    }

    /* The first of a thread's two outputs in fragment j. */
    DEVICE int output_of(int j) const {
        return first_output + 8 * j + lane % 4 * 2;
    }
};

/* Fragment j of row() or of the row 8 below. */
template <int N> DEVICE floats<2> pair_of(const float (&sums)[N][4], int j, int half) {
    return {sums[j][2 * half], sums[j][2 * half + 1]};
}

template <int N>
static DEVICE void finish_logits(const large_m_plan &p, const gemm_epilogue &e, warp_tile at,
                                 const float (&sums)[N][4], uint32_t memory) {
    constexpr int FRAGMENTS = SLICE_WIDTH<8 * N> / 16;
    const staging<SLICE_WIDTH<8 *N>> staged = {memory, at.lane};
#pragma unroll
    for (int first = 0; first < N; first += FRAGMENTS) {
        staged.begin();
#pragma unroll
        for (int i = 0; i < 2 * FRAGMENTS; i++) {
            const floats<2> pair = pair_of(sums, first + i / 2, i % 2);
            staged.write(i / 2, i % 2, float2{logit_of(e, pair.at[0]), logit_of(e, pair.at[1])});
        }
        staged.send(p.output_map, at.first_row, 2 * (at.first_output + 8 * first),
                    2 * p.input.n_outputs, false);
    }
}

template <class T, int N>
static DEVICE void finish_gate(const large_m_plan &p, const gemm_epilogue &e, warp_tile at,
                               const float (&sums)[N][4], uint32_t memory) {
    const staging<4 *N> staged = {memory, at.lane};
    auto write = [&](const gate_epilogue<T> &epilogue) {
#pragma unroll
        for (int j = 0; j < N; j += 2) {
            const auto bias = epilogue.template fetch<2>(at.row(), at.output_of(j));
            auto result = [&](int half) {
                return epilogue.result(pair_of(sums, j, half), pair_of(sums, j + 1, half), bias)
                    .words[0];
            };
            staged.write(j / 2, result(0), result(1));
        }
    };
    staged.begin();
    /* In the usual case every branch folds away. */
    if (is_plain(e)) {
        const gemm_epilogue plain = {EPILOGUE_GATE, e.out, e.stride};
        write({plain, p.input.n_outputs});
    } else {
        write({e, p.input.n_outputs});
    }
    staged.send(p.output_map, at.first_row, at.first_output / 2, p.input.n_outputs / 2, false);
}

template <class T, int N>
static DEVICE void finish_elementwise(const large_m_plan &p, const gemm_epilogue &e, warp_tile at,
                                      const float (&sums)[N][4], uint32_t memory) {
    constexpr int FRAGMENTS = SLICE_WIDTH<8 * N> / 8;
    const elementwise_epilogue<T> epilogue = {e, p.input.n_outputs};
    const staging<8 *FRAGMENTS> staged = {memory, at.lane};
#pragma unroll
    for (int first = 0; first < N; first += FRAGMENTS) {
        staged.begin();
#pragma unroll
        for (int j = 0; j < FRAGMENTS; j++) {
            staged.write(j, narrow<T>(pair_of(sums, first + j, 0)).words[0],
                         narrow<T>(pair_of(sums, first + j, 1)).words[0]);
        }
        /* The rare kinds are finished in place, by a loop that costs little code. */
        __syncwarp();
#pragma unroll 2
        for (int j = at.lane / WARP_ROWS; !is_plain(e) && j < FRAGMENTS;
             j += WARP_LANES / WARP_ROWS) {
            auto *run = (packed<T, RUN_ROWS> *)__cvta_shared_to_generic(
                staged.address(at.lane % WARP_ROWS, j));
            bias_pair<T, RUN_ROWS> bias;
            bias.fetch(e, 0, at.first_output + 8 * (first + j));
            *run = epilogue.result(bias.apply(e, 0, widen(*run)));
        }
        staged.send(p.output_map, at.first_row, at.first_output + 8 * first, p.input.n_outputs,
                    e.kind == EPILOGUE_ADD);
    }
}

template <class T, class Mainloop>
static DEVICE void consume(const large_m_plan &p, const gemm_epilogue &e, stage_cursor at,
                           int warp) {
    constexpr int W = Mainloop::WIDTH;
    const uint32_t memory =
        at.stages + p.n_stages * p.stage_bytes + warp * staging<SLICE_WIDTH<W>>::BYTES;
    warm_parameter(p.input);
    warm_parameter(e.kind);
    await_previous_kernel();
    let_next_kernel_start_if(p.input.settles_input);
    each_tile(p, [&](int first_row, int first_output) {
        warp_tile own = {warp / WARPGROUP_WARPS, first_row + warp * WARP_ROWS, first_output,
                         threadIdx.x % WARP_LANES};
        float sums[W / 8][4] = {};
        Mainloop::run(sums, p, own, at);
        own.forget();
        if (own.first_row >= p.input.n_rows) {
            return;
        }
        if (e.kind == EPILOGUE_LOGITS) {
            finish_logits(p, e, own, sums, memory);
        } else if (e.kind == EPILOGUE_GATE) {
            finish_gate<T>(p, e, own, sums, memory);
        } else {
            finish_elementwise<T>(p, e, own, sums, memory);
        }
    });
    tma_await_store_reads();
}

#endif

/* A narrow tile keeps to 128 registers. That leaves an SM room for a third warpgroup, or for a
 * block of the narrow GEMM. */
template <class T, class Mainloop>
static __global__ void __maxnreg__(Mainloop::IS_WIDE ? 168 : 128)
    large_m_kernel([[maybe_unused]] const __grid_constant__ large_m_plan p,
                   [[maybe_unused]] const __grid_constant__ gemm_epilogue epilogue) {
#if HOPPER_CODE
    __shared__ uint64_t barriers[LARGE_M_BARRIER_BYTES / sizeof(uint64_t)];
    extern __shared__ __align__(LARGE_M_BARRIER_BYTES) char shared[];
    const int n_consumers = p.tile.n_warpgroups * WARPGROUP_WARPS;
    /* The shuffles keep the compiler from working these out anew in every stage. */
    const uint32_t stages = round_up<uint32_t>(shared_address(shared), SWIZZLE_ALIGNMENT);
    const stage_cursor start = {__shfl_sync(ALL_LANES, stages, 0),
                                __shfl_sync(ALL_LANES, shared_address(barriers), 0)};
    const int warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP_LANES, 0);
    if (threadIdx.x == WARP_LANES) {
        tma_prefetch_map(p.matrix_map);
        tma_prefetch_map(p.input_map);
        tma_prefetch_map(p.output_map);
    }
    if (threadIdx.x < LARGE_M_MAX_STAGES) {
        const stage_cursor own = {start.stages, start.barriers, (int)threadIdx.x};
        barrier_init(own.full(), 1);
        barrier_init(own.empty(), n_consumers * cluster::n_blocks());
        fence_async_proxy();
        publish_barriers();
    }
    __syncthreads();
    cluster::announce();
    cluster::await_all();
    let_next_kernel_start_if(!p.input.settles_input);
    if (warp >= n_consumers) {
        if constexpr (Mainloop::IS_WIDE) {
            asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
        }
        if (threadIdx.x % WARP_LANES == 0 && warp == n_consumers) {
            produce_weights(p, start);
        } else if (threadIdx.x % WARP_LANES == 0 && warp == n_consumers + 1) {
            produce_rows(p, start);
        }
    } else {
        if constexpr (Mainloop::IS_WIDE) {
            asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
        }
        consume<T, Mainloop>(p, epilogue, start, warp);
    }
#endif
}

template <class T, class Mainloop>
static void launch_large_m(queue &q, const gemm_operands &input, const gemm_epilogue &epilogue,
                           const large_m_tile &tile, int row_bytes) {
    constexpr int W = Mainloop::WIDTH;
    const int tile_rows = tile.n_warpgroups * WARPGROUP_ROWS;
    const int n_consumers = tile.n_warpgroups * WARPGROUP_WARPS;
    const large_m_memory memory = lay_out_large_m(q.gpu, input, tile);
    large_m_plan p = {};
    p.input = input;
    p.tile = tile;
    p.n_panels = row_bytes / PANEL_ROW_BYTES;
    p.n_down = divide_up(input.n_rows, tile_rows * tile.down);
    p.n_across = divide_up(input.n_outputs, W * tile.across);
    p.band = BAND_ROWS / tile_rows / tile.down;
    p.rows_bytes = memory.staged_rows * PANEL_ROW_BYTES;
    p.stage_bytes = memory.stage_bytes;
    const int cluster_blocks = tile.down * tile.across;
    const int n_rounds = divide_up(p.n_down * p.n_across, q.gpu.n_clusters[cluster_blocks]);
    /* A small matrix leaves the next kernel room to start beside it. */
    p.n_stages = std::clamp(n_rounds * divide_up(p.n_panels, tile.stage_panels),
                            memory.least_stages, memory.most_stages);
    p.prefetch_offset = p.n_stages * p.stage_bytes + memory.staging_bytes;
    const int n_clusters = divide_up(p.n_down * p.n_across, n_rounds);
    if (p.n_down == 1 && tile.down == 1) {
        p.pace = choose_pacing(q.gpu, n_clusters * cluster_blocks, p.n_stages,
                               tile.stage_panels * W * PANEL_ROW_BYTES);
    }
    p.matrix_map =
        panel_map(q, input.matrix, p.n_across * tile.across * W, p.n_panels, W, tile.stage_panels);
    p.input_map = panel_map(q, input.in, round_up<int>(input.n_rows, ROW_ALIGNMENT), p.n_panels,
                            memory.staged_rows, tile.stage_panels);
    if (epilogue.kind == EPILOGUE_GATE) {
        p.output_map =
            staging_map(q, input.type, epilogue, input.n_rows, input.n_outputs / 2, W / 2);
    } else {
        const int width = input.n_outputs * (epilogue.kind == EPILOGUE_LOGITS ? 2 : 1);
        p.output_map = staging_map(q, input.type, epilogue, input.n_rows, width, SLICE_WIDTH<W>);
    }
    const int n_threads = Mainloop::IS_WIDE ? WIDE_THREADS : (n_consumers + 2) * WARP_LANES;
    launch(q, large_m_kernel<T, Mainloop>,
           {dim3(n_clusters * cluster_blocks), n_threads,
            p.n_stages * p.stage_bytes + memory.other_bytes, cluster_blocks},
           p, epilogue);
}

/* Calls `body` with the listed width that equals `width`, as a constant. */
template <int... WIDTHS, class Body> void with_width(width_list<WIDTHS...>, int width, Body body) {
    ((width == WIDTHS ? body(std::integral_constant<int, WIDTHS>{}) : void()), ...);
}

#endif
