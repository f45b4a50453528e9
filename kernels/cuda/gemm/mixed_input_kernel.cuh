/* The mixed-input GEMM's kernel, persistent and warp-specialised on every GPU. A block takes a tile
 * of rows by one to four slabs of its matrix at a time. On Hopper one producer warp streams the
 * slabs through the pipeline's stages with TMA, starting while the kernel before still runs, and
 * another the rows; elsewhere four copy both with cp.async. Each consumer warp widens its unit in
 * registers, where it is the A operand of wgmma or mma.sync, and the rows are B's columns.
 *
 * A matrix of few slabs is summed in two halves of K (see mixed_plan), so that twice as many SMs
 * can share it. With few rows it is bound by reading the weights or, in 4 bits, almost by widening
 * them. With many it is bound by the tensor cores, and by what L2 can give of the rows. */
#ifndef GANNET_KERNELS_CUDA_GEMM_MIXED_INPUT_KERNEL_CUH
#define GANNET_KERNELS_CUDA_GEMM_MIXED_INPUT_KERNEL_CUH

#include "kernels/cuda/gemm/epilogues.cuh"
#include "kernels/cuda/gemm/mixed_input.cuh"
#include "kernels/cuda/ptx/cluster.cuh"
#include "kernels/cuda/ptx/tma.cuh"
#include "kernels/cuda/ptx/wgmma.cuh"

/* Tiles that take the same slabs one after another, while those are in L2. */
constexpr int BAND_TILES = 8;
constexpr int PRODUCER_THREADS = mixed_producer_warps(HOPPER_CODE) * WARP_LANES;

template <class T, packed_format FORMAT, int ROWS> struct mixed_block {
    static constexpr int UNIT_BYTES = packed_block_bytes(FORMAT);
    static constexpr int SLAB_BYTES = SLAB_UNITS * UNIT_BYTES; /* these two for a block of K */
    static constexpr int ROWS_BYTES = ROWS * BLOCK_COLUMNS * sizeof(T);
    static constexpr int PIECE_STEPS = BLOCK_STEPS / 2;
    using piece = packed_piece<T, FORMAT, PIECE_STEPS>;

    const mixed_plan &p;
    /* The stages, each its blocks of the rows and then of every slab, then the warps' staging, and
     * then the exchange of a split K. */
    uint32_t stages;
    uint32_t barriers;
    int stage = 0;
    unsigned parity = 0;

    DEVICE uint32_t stage_rows() const {
        return stages + stage * p.stage_bytes;
    }

    DEVICE uint32_t slab_offset(int slab) const {
        return p.stage_blocks * (ROWS_BYTES + slab * SLAB_BYTES);
    }

    DEVICE uint32_t full() const {
        return barriers + stage * 2 * sizeof(uint64_t);
    }

    DEVICE uint32_t empty() const {
        return full() + sizeof(uint64_t);
    }

    DEVICE uint32_t exchanged() const {
        return barriers + 2 * MIXED_MAX_STAGES * sizeof(uint64_t);
    }

    DEVICE void advance() {
        if (++stage == p.n_stages) {
            stage = 0;
            parity ^= 1;
        }
    }

    /* Calls visit(tile, first slab) for each piece of this block's work. A grouped GEMM reads its
     * first tile beside their count, and reads both past L1, which may hold another layer's. */
    template <class Visit> DEVICE void each_tile(const gemm_epilogue &e, Visit visit) const {
        const gemm_groups &groups = p.input.groups;
        const bool is_grouped = groups.tiles != nullptr;
        const int n_tiles = is_grouped ? __ldcg(groups.n_tiles) : divide_up(p.input.n_rows, ROWS);
#pragma unroll 1
        for (int index = blockIdx.x >> p.splits_k;; index += gridDim.x) {
            gemm_tile tile;
            int across;
            if (is_grouped) {
                tile = load_past_l1(groups.tiles + min(index / p.n_across, groups.max_tiles - 1));
                across = index % p.n_across;
            } else {
                const int top = index / (BAND_TILES * p.n_across) * BAND_TILES;
                const int height = max(min(BAND_TILES, n_tiles - top), 1);
                const int within = index - top * p.n_across;
                const int row = (top + within % height) * ROWS;
                tile = {p.input.matrix, e.bias, row, min(ROWS, p.input.n_rows - row), row};
                across = within / height;
            }
            if (index >= n_tiles * p.n_across) {
                return;
            }
            visit(tile, across * p.n_warpgroups);
        }
    }

    /* Calls visit(first block, end) for the whole of K, or for each half that this block sums. */
    template <class Visit> DEVICE void each_part(Visit visit) const {
        const int n_blocks = p.input.shape.n_blocks;
        const bool takes_second = p.splits_k && blockIdx.x % 2 == 1;
        const int last_end = p.splits_k && !takes_second ? p.second_half : n_blocks;
#pragma unroll 1
        for (int first = takes_second ? p.second_half : 0; first < last_end;) {
            const int end = first < p.second_half ? p.second_half : n_blocks;
            visit(first, end);
            first = end;
        }
    }

    /* Calls visit(first block, blocks) for each of a tile's stages. */
    template <class Visit> DEVICE void each_stage(Visit visit) {
        each_part([&](int first, int end) {
#pragma unroll 1
            for (int block = first; block < end; block += p.stage_blocks, advance()) {
                visit(block, min(p.stage_blocks, end - block));
            }
        });
    }

    /* ---- Producers. Past the end of K the rows are zeros, and past the last row harmless. ---- */

    DEVICE int count_slabs(int first_slab) const {
        return min(p.n_warpgroups, p.input.shape.n_slabs - first_slab);
    }

    DEVICE const char *slab_at(const gemm_tile &tile, int slab, int block) const {
        return (const char *)tile.matrix +
               (size_t)(slab * p.input.shape.n_blocks + block) * SLAB_BYTES;
    }

    DEVICE uint64_t weights_policy() const {
        return ROWS == 8 || p.input.n_rows <= ROWS ? evict_first() : evict_normally();
    }

    /* Gathered rows lie as the outputs do. */
    DEVICE int first_input(const gemm_tile &tile) const {
        return p.input.shape.has_order ? tile.first_row : tile.first_input;
    }

#if HOPPER_CODE
    static constexpr int N_ARRIVALS = 2;

    DEVICE void produce(const gemm_epilogue &e, int thread) {
        if (thread == 0) {
            const uint64_t policy = weights_policy();
            const unsigned start = clock();
            int n_early = 0;
            each_tile(e, [&](const gemm_tile &tile, int first_slab) {
                each_stage([&](int block, int n_blocks) {
                    barrier_wait(empty(), parity ^ 1);
                    if (n_early < p.n_stages) {
                        p.pace.await_time(start, n_early++, barriers);
                    }
                    barrier_expect(full(), count_slabs(first_slab) * n_blocks * SLAB_BYTES);
#pragma unroll 1
                    for (int i = 0; i < count_slabs(first_slab); i++) {
                        tma_load_bytes(stage_rows() + slab_offset(i),
                                       slab_at(tile, first_slab + i, block), n_blocks * SLAB_BYTES,
                                       full(), policy);
                    }
                });
            });
        } else if (thread == WARP_LANES) {
            tma_prefetch_map(p.input_map);
            each_tile(e, [&](const gemm_tile &tile, int) {
                await_previous_kernel();
                each_stage([&](int block, int n_blocks) {
                    barrier_wait(empty(), parity ^ 1);
                    barrier_expect(full(), n_blocks * ROWS_BYTES);
#pragma unroll 2
                    for (int i = 0; i < n_blocks * BLOCK_COLUMNS / PANEL_COLUMNS; i++) {
                        tma_load_ragged(stage_rows() + i * ROWS * PANEL_ROW_BYTES, p.input_map,
                                        first_input(tile),
                                        block * BLOCK_COLUMNS + i * PANEL_COLUMNS, full());
                    }
                });
            });
        }
    }
#else
    static constexpr int N_ARRIVALS = PRODUCER_THREADS;

    DEVICE void produce(const gemm_epilogue &e, int thread) {
        constexpr int ROW_CHUNKS = BLOCK_COLUMNS / CHUNK_ELEMENTS;
        const uint64_t policy = weights_policy();
        const int chunk = thread % ROW_CHUNKS;
        each_tile(e, [&](const gemm_tile &tile, int first_slab) {
            const T *rows = (const T *)p.input.in + (size_t)first_input(tile) * p.input.n_inputs;
            each_stage([&](int block, int n_blocks) {
                barrier_wait(empty(), parity ^ 1);
                for (int i = 0; i < count_slabs(first_slab); i++) {
                    const char *from = slab_at(tile, first_slab + i, block);
                    for (int at = thread * CHUNK_BYTES; at < n_blocks * SLAB_BYTES;
                         at += PRODUCER_THREADS * CHUNK_BYTES) {
                        copy_chunk_hinted(stage_rows() + slab_offset(i) + at, from + at, policy);
                    }
                }
                for (int i = 0; i < n_blocks; i++) {
                    const int column = (block + i) * BLOCK_COLUMNS + chunk * CHUNK_ELEMENTS;
                    const bool is_real = column < p.input.n_inputs;
                    for (int row = thread / ROW_CHUNKS; row < tile.n_rows;
                         row += PRODUCER_THREADS / ROW_CHUNKS) {
                        copy_chunk(stage_rows() + i * ROWS_BYTES + tile_offset<ROWS>(row, chunk),
                                   rows + row * p.input.n_inputs + (is_real ? column : 0), is_real);
                    }
                }
                barrier_arrive_after_copies(full());
            });
        });
        copies_commit();
        copies_wait<0>();
    }
#endif

    /* ---- Consumers ---- */

    static DEVICE void release(uint32_t barrier) {
#if HOPPER_CODE
        fence_async_proxy(); /* or TMA could overwrite what a load has yet to read */
#endif
        __syncwarp();
        if (threadIdx.x % WARP_LANES == 0) {
            barrier_arrive(barrier);
        }
    }

    /* With wgmma it returns once the piece before this one has been multiplied. A piece takes one
     * panel of the rows. */
    static DEVICE void multiply(float (&sums)[ROWS / 8][4], uint32_t (&weights)[PIECE_STEPS][4],
                                uint32_t panel) {
#if HOPPER_CODE
        const uint64_t rows = wgmma_tile<1>(panel);
        pin_registers(weights);
        wgmma_begin();
#pragma unroll
        for (int step = 0; step < PIECE_STEPS; step++) {
            wgmma_registers<T, false>(sums, weights[step], rows + 2 * step);
        }
        wgmma_commit();
        wgmma_wait<1>();
#else
        const unsigned lane = threadIdx.x % WARP_LANES;
#pragma unroll
        for (int k = 0; k < PIECE_STEPS / 2 * ROWS / 8; k++) {
            const int step = k / (ROWS / 8) * 2;
            const int run = k % (ROWS / 8);
            uint32_t b[4];
            load_fragments(b, panel + 8 * run * PANEL_ROW_BYTES +
                                  tile_offset<ROWS>(lane % 8, 2 * step + lane / 8));
            mma<T>(sums[run], weights[step], b[0], b[1]);
            mma<T>(sums[run], weights[step + 1], b[2], b[3]);
        }
#endif
    }

    /* A piece is read from shared memory while the one before is multiplied. Two sets of fragments
     * take turns, since wgmma reads its own until it ends. */
    DEVICE void sum_part(float (&sums)[ROWS / 8][4], const typename piece::lane_offsets &own,
                         int warp, int n_blocks) {
        const uint32_t unit_offset =
            slab_offset(warp / SLAB_UNITS) + warp % SLAB_UNITS * UNIT_BYTES;
        piece codes;
        uint32_t weights[2][PIECE_STEPS][4];
        uint32_t rows = stage_rows();
        uint32_t unit = rows + unit_offset;
        uint32_t finished = 0;
        int n_in_stage = p.stage_blocks;
        barrier_wait(full(), parity);
        codes.load(unit, own, 0);
#pragma unroll 1
        for (int n_left = n_blocks - 1; n_left >= 0; n_left--) {
            codes.widen(weights[0], 0);
            codes.load(unit, own, PIECE_STEPS);
            multiply(sums, weights[0], rows);
            codes.widen(weights[1], PIECE_STEPS);
            if (finished != 0) {
                release(finished);
                finished = 0;
            }
            const uint32_t second_panel = rows + ROWS * PANEL_ROW_BYTES;
            rows += ROWS_BYTES;
            unit += SLAB_BYTES;
            if (--n_in_stage == 0 || n_left == 0) {
                finished = empty();
                advance();
                n_in_stage = p.stage_blocks;
                rows = stage_rows();
                unit = rows + unit_offset;
                if (n_left > 0) {
                    barrier_wait(full(), parity);
                }
            }
            if (n_left > 0) {
                codes.load(unit, own, 0);
            }
            multiply(sums, weights[1], second_panel);
        }
#if HOPPER_CODE
        wgmma_wait<0>();
        pin_registers(sums);
#endif
        release(finished);
    }

    /* Of many rows, the first half's sums wait in local memory. */
    DEVICE void sum_tile(float (&sums)[ROWS / 8][4], const typename piece::lane_offsets &own,
                         int warp) {
        std::conditional_t<(ROWS > 8), volatile float, float> kept[ROWS / 2];
        each_part([&](int first, int end) {
#pragma unroll
            for (int k = 0; k < ROWS / 2; k++) {
                sums[k / 4][k % 4] = 0.0F;
            }
#if HOPPER_CODE
            pin_registers(sums);
#endif
            sum_part(sums, own, warp, end - first);
            if (p.second_half == 0 || p.splits_k) {
                return;
            }
            if (first == 0) {
#pragma unroll
                for (int k = 0; k < ROWS / 2; k++) {
                    kept[k] = sums[k / 4][k % 4];
                }
            } else {
#pragma unroll
                for (int k = 0; k < ROWS / 2; k++) {
                    sums[k / 4][k % 4] = __fadd_rn(kept[k], sums[k / 4][k % 4]);
                }
            }
        });
    }

    DEVICE float *staging_of(int warp) const {
        return (float *)__cvta_shared_to_generic(stages + p.n_stages * p.stage_bytes) +
               warp * mixed_staged_rows(ROWS) * MIXED_STAGING_PITCH;
    }

    /* The second block of the cluster hands its sums to the first, which alone returns true. */
    DEVICE bool join_halves([[maybe_unused]] float (&sums)[ROWS / 8][4]) const {
#if HOPPER_CODE
        float *exchange = staging_of(SLAB_UNITS) + 4 * threadIdx.x;
        cluster::await_all();
        if (cluster::rank() == 1) {
#pragma unroll
            for (int j = 0; j < ROWS / 8; j++) {
                send_to_block(shared_address(exchange + 4 * j * WARPGROUP_THREADS), sums[j],
                              exchanged(), 0);
            }
            return false;
        }
        if (threadIdx.x == 0) {
            barrier_expect(exchanged(), mixed_exchange_bytes(ROWS));
        }
        barrier_wait(exchanged(), 0);
#pragma unroll
        for (int j = 0; j < ROWS / 8; j++) {
            const floats<4> other = load_floats<4>(exchange + 4 * j * WARPGROUP_THREADS);
#pragma unroll
            for (int i = 0; i < 4; i++) {
                sums[j][i] = __fadd_rn(sums[j][i], other.at[i]);
            }
        }
#endif
        return true;
    }

    /* One row's sums for a unit. */
    DEVICE void finish_row(const gemm_epilogue &shared, const gemm_tile &tile, int row, int output,
                           const float *sums) const {
        const int n_outputs = p.input.n_outputs;
        gemm_epilogue e = {shared.kind, shared.out, shared.stride, tile.bias, shared.scale};
        e.activation = shared.activation;
        floats<RUN_ROWS> runs[2];
#pragma unroll
        for (int i = 0; i < UNIT_ROWS; i += 4) {
            const floats<4> part = load_floats<4>(sums + i);
            memcpy(runs[i / RUN_ROWS].at + i % RUN_ROWS, &part, sizeof part);
        }
        auto finish = [&](auto epilogue) {
            epilogue.store(row, output, runs[0], runs[1],
                           epilogue.template fetch<RUN_ROWS>(row, output));
        };
        if (e.kind == EPILOGUE_LOGITS) {
#pragma unroll 1
            for (int i = 0; i < min(UNIT_ROWS, n_outputs - output); i++) {
                store_logit(e, row, output + i, sums[i]);
            }
        } else if (e.kind == EPILOGUE_GATE) {
            const gate_epilogue<T> gate = {e, n_outputs};
            gate.store(row, output, runs[0], runs[1],
                       p.input.bias_alternates ? gate.fetch_alternating(output)
                                               : gate.template fetch<RUN_ROWS>(row, output));
        } else if (ROWS == 8 && e.kind == EPILOGUE_QKV) {
            finish(qkv_epilogue<T>{shared, n_outputs});
        } else {
            finish(elementwise_epilogue<T>{e, n_outputs});
        }
    }

    /* The sums are transposed through shared memory, some rows at a time, so that a lane moves 16
     * bytes at once. The loop keeps one copy of the epilogues' code. */
    DEVICE void finish_tile(const gemm_epilogue &e, const gemm_tile &tile, int output,
                            const float (&sums)[ROWS / 8][4], float2 row_scales, int warp) const {
        constexpr int STAGED = mixed_staged_rows(ROWS);
        const int lane = threadIdx.x % WARP_LANES;
        float *staging = staging_of(warp);
#pragma unroll 1
        for (int first = 0; first < tile.n_rows; first += STAGED) {
            __syncwarp();
#pragma unroll
            for (int k = 0; k < ROWS / 2; k++) {
                const int run_row = k / 4 * 8;
                const int i = k % 4;
                if (ROWS == STAGED || run_row / STAGED * STAGED == first) {
                    const float sum = __fmul_rn(sums[k / 4][i], packed_sum_gain<T>(FORMAT));
                    staging[(run_row % STAGED + lane % 4 * 2 + i % 2) * MIXED_STAGING_PITCH +
                            lane / 4 + i / 2 * RUN_ROWS] =
                        packed_is_fp4(FORMAT) ? __fmul_rn(sum, i < 2 ? row_scales.x : row_scales.y)
                                              : sum;
                }
            }
            __syncwarp();
            if (lane < min(STAGED, tile.n_rows - first)) {
                finish_row(e, tile, tile.first_row + first + lane, output,
                           staging + lane * MIXED_STAGING_PITCH);
            }
        }
    }

    DEVICE void consume(const gemm_epilogue &e, int warp) {
        const typename piece::lane_offsets own;
        warm_parameter(e);
        each_tile(e, [&](const gemm_tile &tile, int first_slab) {
            const int output = first_slab * SLAB_ROWS + warp * UNIT_ROWS;
            if (warp / SLAB_UNITS >= count_slabs(first_slab)) {
                each_stage([&](int, int) {
                    barrier_wait(full(), parity);
                    release(empty());
                });
                return;
            }
            float2 row_scales = {};
            if constexpr (packed_is_fp4(FORMAT)) {
                const float *all =
                    (const float *)((const char *)tile.matrix + p.input.shape.row_scales_offset());
                row_scales = {all[output + own.lane / 4], all[output + own.lane / 4 + RUN_ROWS]};
            }
            float sums[ROWS / 8][4];
            await_previous_kernel();
            let_next_kernel_start_if(p.input.settles_input);
            sum_tile(sums, own, warp);
            if ((!p.splits_k || join_halves(sums)) && output < p.input.n_outputs) {
                finish_tile(e, tile, output, sums, row_scales, warp);
            }
        });
        await_previous_kernel();
    }
};

template <class T, packed_format FORMAT, int ROWS>
static __global__ void
__launch_bounds__(mixed_max_warpgroups(ROWS, HOPPER_CODE) * WARPGROUP_THREADS + PRODUCER_THREADS, 1)
    mixed_input_kernel([[maybe_unused]] const __grid_constant__ mixed_plan p,
                       [[maybe_unused]] const __grid_constant__ gemm_epilogue epilogue) {
    if constexpr (HOPPER_CODE || ROWS < 128) {
        __shared__ uint64_t barriers[2 * MIXED_MAX_STAGES + 1];
        extern __shared__ __align__(128) char shared[];
        /* The shuffles keep the compiler from working these out anew in every stage. */
        mixed_block<T, FORMAT, ROWS> block = {
            p,
            __shfl_sync(ALL_LANES, round_up<uint32_t>(shared_address(shared), SWIZZLE_ALIGNMENT),
                        0),
            __shfl_sync(ALL_LANES, shared_address(barriers), 0)};
        const int n_consumers = p.n_warpgroups * SLAB_UNITS;
        if (threadIdx.x < MIXED_MAX_STAGES) {
            const uint32_t full = block.barriers + threadIdx.x * 2 * sizeof(uint64_t);
            barrier_init(full, block.N_ARRIVALS);
            barrier_init(full + sizeof(uint64_t), n_consumers);
#if HOPPER_CODE
            fence_async_proxy();
#endif
        }
#if HOPPER_CODE
        if (p.splits_k && threadIdx.x == WARP_LANES) {
            barrier_init(block.exchanged(), 1);
            publish_barriers();
        }
#endif
        warm_parameter(p.input);
        __syncthreads();
        cluster::announce();
        if (p.input.groups.awaits_tiles) {
            await_previous_kernel();
        }
        let_next_kernel_start_if(!p.input.settles_input);
        const int warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP_LANES, 0);
        if (warp >= n_consumers) {
            block.produce(epilogue, threadIdx.x - n_consumers * WARP_LANES);
        } else {
            block.consume(epilogue, warp);
        }
    }
}

template <class T>
void mixed_launch(queue &q, const mixed_plan &plan, const gemm_epilogue &epilogue,
                  launch_shape shape) {
    with_packed_format(plan.input.shape.format, [&](auto format) {
        constexpr packed_format FORMAT = format;
        launch(q,
               plan.tile_rows == 8    ? mixed_input_kernel<T, FORMAT, 8>
               : plan.tile_rows == 32 ? mixed_input_kernel<T, FORMAT, 32>
               : plan.tile_rows == 64 ? mixed_input_kernel<T, FORMAT, 64>
                                      : mixed_input_kernel<T, FORMAT, 128>,
               shape, plan, epilogue);
    });
}

#endif
