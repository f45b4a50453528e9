/* The large-M GEMM's mainloop in FP8. A panel is one FP8_BLOCK of K. A warpgroup sums it apart, 128
 * outputs or fewer at a time, and adds that part to its sums in FP32 while the other warpgroup has
 * the tensor cores. */
#include "kernels/cuda/gemm/large_m_pipeline.cuh"
#include "kernels/cuda/rowwise/fp8_math.cuh"

template <int W, bool HAS_BLOCKS> struct wgmma_fp8_mainloop {
    static constexpr int WIDTH = W;
    static constexpr bool IS_WIDE = W > LARGE_M_NARROW_WIDTH_FP8;
    static constexpr int N_WAVES = W > 128 ? 2 : 1;
    static constexpr int WAVE_FRAGMENTS = W / 8 / N_WAVES;

#if HOPPER_CODE
    static DEVICE float2 input_scales(const large_m_plan &p, warp_tile own, int block) {
        const fp8_scales &all = p.input.input_scales;
        const float *first = all.data + block * all.stride + own.row();
        return {first[0], first[8]};
    }

    static DEVICE void add_part(float (&sums)[W / 8][4], const float (&part)[WAVE_FRAGMENTS][4],
                                const large_m_plan &p, warp_tile own, int wave, int block) {
        const fp8_scales &all = p.input.matrix_scales;
        const float2 inputs = HAS_BLOCKS ? input_scales(p, own, block) : float2{};
        const float *scales = all.data + block * all.stride + own.first_output / RUN_ROWS;
#pragma unroll
        for (int j = 0; j < WAVE_FRAGMENTS; j++) {
            const int fragment = wave * WAVE_FRAGMENTS + j;
            const float scale = HAS_BLOCKS ? __ldg(scales + fragment) : 0.0F;
#pragma unroll
            for (int i = 0; i < 4; i++) {
                float &sum = sums[fragment][i];
                sum = HAS_BLOCKS ? add_block(sum, part[j][i], scale, i < 2 ? inputs.x : inputs.y)
                                 : __fadd_rn(sum, part[j][i]);
            }
        }
    }

    struct panel_place {
        uint64_t rows;
        uint64_t weights;
        uint32_t empty;
        int n_after; /* in its stage */
    };

    static DEVICE panel_place await_stage(const large_m_plan &p, warp_tile own, stage_cursor &at) {
        barrier_wait(at.full(), at.parity);
        panel_place found = {at.rows(p, own.warpgroup), at.weights(p), at.empty(),
                             IS_WIDE ? 0 : p.tile.stage_panels - 1};
        at.advance(p);
        return found;
    }

    /* The next panel is found while this one's last MMAs run. */
    static DEVICE void multiply(float (&sums)[W / 8][4], const large_m_plan &p, warp_tile own,
                                stage_cursor &at) {
        float part[WAVE_FRAGMENTS][4] = {};
        panel_place next = await_stage(p, own, at);
#pragma unroll 1
        for (int block = 0; block < p.n_panels; block++) {
            const panel_place now = next;
            const bool ends_stage = IS_WIDE || now.n_after == 0;
#pragma unroll
            for (int wave = 0; wave < N_WAVES; wave++) {
                const uint64_t weights = now.weights + wave * W / N_WAVES * PANEL_CHUNKS;
                pin_registers(part);
                wgmma_begin();
                wgmma_fp8<false>(part, now.rows, weights);
#pragma unroll
                for (int chunk = 2; chunk < PANEL_CHUNKS; chunk += 2) {
                    wgmma_fp8<true>(part, now.rows + chunk, weights + chunk);
                }
                wgmma_commit();
                if (wave == N_WAVES - 1 && !ends_stage) {
                    next = {now.rows + p.rows_bytes / CHUNK_BYTES, now.weights + W * PANEL_CHUNKS,
                            now.empty, now.n_after - 1};
                } else if (wave == N_WAVES - 1 && block + 1 < p.n_panels) {
                    next = await_stage(p, own, at);
                }
                wgmma_wait<0>();
                pin_registers(part);
                if (wave == N_WAVES - 1 && ends_stage) {
                    release_stage(now.empty);
                }
                add_part(sums, part, p, own, wave, block);
            }
        }
    }

    /* Row scales are fetched first, spread over the warp's lanes, since behind the producers'
     * copies they take a microsecond to come. */
    static DEVICE void run(float (&sums)[W / 8][4], const large_m_plan &p, warp_tile own,
                           stage_cursor &at) {
        if (HAS_BLOCKS) {
            multiply(sums, p, own, at);
            return;
        }
        constexpr int N_HELD = divide_up(W / 2, WARP_LANES);
        const float2 *scales = (const float2 *)(p.input.matrix_scales.data + own.first_output);
        float2 held[N_HELD];
#pragma unroll
        for (int i = 0; i < N_HELD; i++) {
            held[i] = scales[min(i * WARP_LANES + (int)threadIdx.x % WARP_LANES, W / 2 - 1)];
        }
        const float2 inputs = input_scales(p, own, 0);
        multiply(sums, p, own, at);
#pragma unroll
        for (int j = 0; j < W / 8; j++) {
            const int holder = j % 8 * 4 + threadIdx.x % 4;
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
