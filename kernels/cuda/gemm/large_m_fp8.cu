/* The large-M GEMM's mainloop in FP8. A panel is one FP8_BLOCK of K. A warpgroup sums it apart, and
 * adds that part to its sums in FP32. A wide tile does so 128 outputs or fewer at a time, while the
 * other warpgroup has the tensor cores. A narrow one is bound by the latency of its MMAs, and so
 * runs the chains of two panels together. */
#include "kernels/cuda/gemm/large_m_pipeline.cuh"
#include "kernels/cuda/rowwise/fp8_math.cuh"

template <int W, bool HAS_BLOCKS> struct wgmma_fp8_mainloop {
    static constexpr int WIDTH = W;
    static constexpr bool IS_WIDE = W > LARGE_M_NARROW_WIDTH_FP8;
    static constexpr int N_PARTS = W <= LARGE_M_PAIRED_WIDTH_FP8 ? 2 : 1;
    static constexpr int N_WAVES = W > 128 ? 2 : 1;
    static constexpr int WAVE_FRAGMENTS = W / 8 / N_WAVES;
    static constexpr int WARMED_BLOCKS = 8;
    static constexpr int N_WARMINGS = large_m_scale_prefetches(W);
    static constexpr int BLOCKS_AHEAD = N_WARMINGS * WARMED_BLOCKS;

#if HOPPER_CODE
    static DEVICE float2 input_scales(const large_m_plan &p, warp_tile own, int block) {
        const fp8_scales &all = p.input.input_scales;
        const float *first =
            all.data + block * all.stride + (own.first_row < p.input.n_rows ? own.row() : 0);
        return {first[0], first[8]};
    }

    /* Scales are fetched early, spread over the warp's lanes, since behind the producers' copies
     * they take a microsecond to come. Lane j holds the matrix's scale of fragment j. */
    struct block_scales {
        float matrix = 0.0F;
        float2 inputs = {};

        DEVICE void fetch(const large_m_plan &p, warp_tile own, int block) {
            if constexpr (HAS_BLOCKS) {
                const fp8_scales &all = p.input.matrix_scales;
                block = min(block, p.n_panels - 1);
                matrix = __ldg(all.data + block * all.stride + own.first_output / RUN_ROWS +
                               min(own.lane, W / 8 - 1));
                inputs = input_scales(p, own, block);
            }
        }
    };

    /* Even a panel ahead is too late for a scale that is not in L1, so the lanes bring
     * WARMED_BLOCKS blocks' there at once. A cp.async does that without a register to wait for. */
    static DEVICE void warm_scales(const large_m_plan &p, warp_tile own, const stage_cursor &at,
                                   int first_block) {
        constexpr int BLOCK_LANES = WARP_LANES / WARMED_BLOCKS;
        const int block = min(first_block + (int)own.lane / BLOCK_LANES, p.n_panels - 1);
        const int part = own.lane % BLOCK_LANES;
        const fp8_scales &matrix = p.input.matrix_scales;
        const fp8_scales &inputs = p.input.input_scales;
        const float *runs = matrix.data + block * matrix.stride + own.first_output / RUN_ROWS;
        const float *rows = inputs.data + block * inputs.stride +
                            (own.first_row < p.input.n_rows ? own.first_row : 0);
        const int slot = threadIdx.x * N_WARMINGS + first_block / WARMED_BLOCKS % N_WARMINGS;
        const uint32_t unread = at.stages + p.prefetch_offset + slot * sizeof(float2);
        copies_wait<N_WARMINGS - 1>();
        copy_word(unread, runs + part * (W / 8 - 1) / (BLOCK_LANES - 1));
        copy_word(unread + sizeof(float), rows + part % 2 * 8);
        copies_commit();
    }

    /* Blocks of 128 rows give a wave one scale or, where rows are interleaved, two by turns. Its
     * factors are then worked out once, while its MMAs run. */
    struct wave_factors {
        bool are_shared = !HAS_BLOCKS;
        float2 of_parity[2] = {};

        DEVICE void find(const block_scales &scales, warp_tile own, int wave) {
            if constexpr (HAS_BLOCKS) {
                const int first = wave * WAVE_FRAGMENTS;
                const float even = __shfl_sync(ALL_LANES, scales.matrix, first);
                const float odd = __shfl_sync(ALL_LANES, scales.matrix, first + 1);
                const bool agrees = scales.matrix == (own.lane % 2 == 0 ? even : odd);
                are_shared = __all_sync(ALL_LANES, agrees || own.lane - first >= WAVE_FRAGMENTS);
                of_parity[0] = {block_factor(even, scales.inputs.x),
                                block_factor(even, scales.inputs.y)};
                of_parity[1] = {block_factor(odd, scales.inputs.x),
                                block_factor(odd, scales.inputs.y)};
            }
        }
    };

    static DEVICE void add_fragment(float (&sums)[4], const float (&part)[4], float2 factors) {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            sums[i] = HAS_BLOCKS ? __fmaf_rn(part[i], i < 2 ? factors.x : factors.y, sums[i])
                                 : __fadd_rn(sums[i], part[i]);
        }
    }

    static DEVICE void add_part(float (&sums)[W / 8][4], const float (&part)[WAVE_FRAGMENTS][4],
                                const block_scales &scales, const wave_factors &factors, int wave) {
        const int first = wave * WAVE_FRAGMENTS;
        if (factors.are_shared) {
#pragma unroll
            for (int j = 0; j < WAVE_FRAGMENTS; j++) {
                add_fragment(sums[first + j], part[j], factors.of_parity[j % 2]);
            }
            return;
        }
#pragma unroll
        for (int j = 0; j < WAVE_FRAGMENTS; j++) {
            const float scale = __shfl_sync(ALL_LANES, scales.matrix, first + j);
            add_fragment(
                sums[first + j], part[j],
                {block_factor(scale, scales.inputs.x), block_factor(scale, scales.inputs.y)});
        }
    }

    struct panel_place {
        uint64_t rows;
        uint64_t weights;
        uint32_t empty;
        int index; /* in its stage */
    };

    static DEVICE panel_place await_stage(const large_m_plan &p, warp_tile own, stage_cursor &at) {
        const panel_place found = {at.rows(p, own.warpgroup), at.weights(p), at.empty(), 0};
        barrier_wait(at.full(), at.parity);
        at.advance(p);
        return found;
    }

    static DEVICE void start_parts(const large_m_plan &p,
                                   float (&parts)[N_PARTS][WAVE_FRAGMENTS][4],
                                   const panel_place &at, int wave) {
#pragma unroll
        for (auto &part : parts) {
            pin_registers(part);
        }
        wgmma_begin();
#pragma unroll
        for (int k = 0; k < N_PARTS * PANEL_CHUNKS / 2; k++) {
            const int panel = at.index + k % N_PARTS;
            const int step = k / N_PARTS;
            const uint64_t weights =
                at.weights + (unsigned)((panel * W + wave * W / N_WAVES) * PANEL_CHUNKS + 2 * step);
            const uint64_t rows =
                at.rows + (unsigned)(panel * p.rows_bytes / CHUNK_BYTES + 2 * step);
            if (step == 0) {
                wgmma_fp8<false>(parts[k % N_PARTS], rows, weights);
            } else {
                wgmma_fp8<true>(parts[k % N_PARTS], rows, weights);
            }
        }
        wgmma_commit();
    }

    /* The next panels and their scales are found while these ones' MMAs run. */
    static DEVICE void multiply(float (&sums)[W / 8][4], const large_m_plan &p, warp_tile own,
                                stage_cursor &at) {
        float parts[N_PARTS][WAVE_FRAGMENTS][4] = {};
        block_scales scales[N_PARTS];
#pragma unroll
        for (int i = 0; i < N_PARTS; i++) {
            scales[i].fetch(p, own, i);
        }
#pragma unroll
        for (int block = 0; HAS_BLOCKS && block < BLOCKS_AHEAD; block += WARMED_BLOCKS) {
            warm_scales(p, own, at, block);
        }
        panel_place next = await_stage(p, own, at);
#pragma unroll 1
        for (int block = 0; block < p.n_panels; block += N_PARTS) {
            const panel_place now = next;
            const bool is_last = block + N_PARTS >= p.n_panels;
            const bool ends_stage =
                IS_WIDE || is_last || now.index + N_PARTS == p.tile.stage_panels;
            block_scales next_scales[N_PARTS];
#pragma unroll
            for (int wave = 0; wave < N_WAVES; wave++) {
                start_parts(p, parts, now, wave);
                wave_factors factors[N_PARTS];
#pragma unroll
                for (int i = 0; i < N_PARTS; i++) {
                    factors[i].find(scales[i], own, wave);
                }
#pragma unroll
                for (int i = 0; i < N_PARTS && wave == 0; i++) {
                    next_scales[i].fetch(p, own, block + N_PARTS + i);
                }
                if (HAS_BLOCKS && wave == 0 && block % WARMED_BLOCKS == 0) {
                    warm_scales(p, own, at, block + BLOCKS_AHEAD);
                }
                if (wave == N_WAVES - 1 && !ends_stage) {
                    next.index += N_PARTS;
                } else if (wave == N_WAVES - 1 && !is_last) {
                    next = await_stage(p, own, at);
                }
                wgmma_wait<0>();
#pragma unroll
                for (auto &part : parts) {
                    pin_registers(part);
                }
                if (wave == N_WAVES - 1 && ends_stage) {
                    release_stage(now.empty);
                }
#pragma unroll
                for (int i = 0; i < N_PARTS; i++) {
                    add_part(sums, parts[i], scales[i], factors[i], wave);
                }
            }
            memcpy(scales, next_scales, sizeof scales);
        }
    }

    static DEVICE void run(float (&sums)[W / 8][4], const large_m_plan &p, warp_tile own,
                           stage_cursor &at) {
        if (HAS_BLOCKS) {
            multiply(sums, p, own, at);
            copies_wait<0>();
            return;
        }
        constexpr int N_HELD = divide_up(W / 2, WARP_LANES);
        const float2 *scales = (const float2 *)(p.input.matrix_scales.data + own.first_output);
        float2 held[N_HELD];
#pragma unroll
        for (int i = 0; i < N_HELD; i++) {
            held[i] = scales[min(i * WARP_LANES + (int)own.lane, W / 2 - 1)];
        }
        const float2 inputs = input_scales(p, own, 0);
        multiply(sums, p, own, at);
#pragma unroll
        for (int j = 0; j < W / 8; j++) {
            const int holder = j % 8 * 4 + own.lane % 4;
            const float even = __shfl_sync(ALL_LANES, held[j / 8].x, holder);
            const float odd = __shfl_sync(ALL_LANES, held[j / 8].y, holder);
#pragma unroll
            for (int i = 0; i < 4; i++) {
                sums[j][i] =
                    scale_sum(sums[j][i], i % 2 == 0 ? even : odd, i < 2 ? inputs.x : inputs.y);
            }
        }
    }
#endif
};

template <class T>
void gemm_large_m_fp8(queue &q, const gemm_operands &input, const gemm_epilogue &epilogue,
                      const large_m_tile &tile) {
    with_width(large_m_widths_fp8{}, tile.width, [&](auto width) {
        constexpr int W = decltype(width)::value;
        (input.matrix_scales.stride > 0
             ? launch_large_m<T, wgmma_fp8_mainloop<W, true>>
             : launch_large_m<T, wgmma_fp8_mainloop<W, false>>)(q, input, epilogue, tile,
                                                                fp8_row_bytes(input.n_inputs));
    });
}

template void gemm_large_m_fp8<__half>(queue &, const gemm_operands &, const gemm_epilogue &,
                                       const large_m_tile &);
template void gemm_large_m_fp8<__nv_bfloat16>(queue &, const gemm_operands &, const gemm_epilogue &,
                                              const large_m_tile &);
