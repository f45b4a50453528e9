/* The small-M GEMM's mainloop in FP8. */
#include "kernels/cuda/gemm/small_m_pipeline.cuh"
#include "kernels/cuda/rowwise/fp8_math.cuh"

constexpr int STAGE_COLUMNS = STAGE_PANELS * FP8_BLOCK;

template <class T> struct fp8_mainloop {
#if HOPPER_CODE
    static DEVICE bool has_blocks(const gemm_operands &input) {
        return input.matrix_scales.stride > 0;
    }

    /* The scales of the runs of a thread's two rows, for a block. */
    static DEVICE const float *block_scales(const small_m_plan &p, int row, int block) {
        const fp8_scales &all = p.input.matrix_scales;
        return all.data + min(block, p.n_panels - 1) * all.stride + row / RUN_ROWS;
    }

    /* The inputs' scales go to shared memory, as [blocks, SMALL_M_ROWS]: from global memory, behind
     * the producer's copies, each would take a microsecond. */
    static DEVICE void prepare_inputs(const small_m_plan &p, const small_m_memory &memory,
                                      char *inputs) {
        float *scales = memory.scales;
        const gemm_operands &input = p.input;
        if (has_blocks(input)) {
            const int row = (small_m_cursor(p).first_unit + threadIdx.x / WARP_LANES) * UNIT_ROWS;
            for (int block = threadIdx.x % WARP_LANES; block < p.n_panels; block += WARP_LANES) {
                prefetch_to_l2(block_scales(p, row, block));
            }
        }
        if (input.is_fused) {
            quantize_inputs(p, inputs, scales);
            return;
        }
        await_inputs(p, memory);
        const int n_scales = (has_blocks(input) ? p.n_panels : 1) * SMALL_M_ROWS;
        for (int i = 4 * threadIdx.x; i < n_scales; i += 4 * NORM_THREADS) {
            const float *block =
                input.input_scales.data + i / SMALL_M_ROWS * input.input_scales.stride;
            *(float4 *)(scales + i) = *(const float4 *)(block + i % SMALL_M_ROWS);
        }
        row_norm<T>::sync();
    }

    /* A normed row lies after the rounded ones. */
    static DEVICE void quantize_inputs(const small_m_plan &p, char *inputs, float *scales) {
        const gemm_operands &input = p.input;
        T *normed = (T *)(inputs + count_fused_bytes(input, p.n_panels));
        const bool has_norm = input.norm.scale != nullptr;
        const row_norm<T> norm(input.norm, has_norm ? input.n_inputs : 0);
        await_previous_kernel();
        for (int token = 0; token < input.n_rows; token++) {
            const T *x = (const T *)input.in + token * input.n_inputs;
            if (has_norm) {
                norm.run(x, [&](int column) { return normed + column; });
            }
            const row_quantizer<T> quantizer = {has_norm ? normed : x, input.n_inputs,
                                                round_up(input.n_inputs, STAGE_COLUMNS)};
            auto place = [&](unsigned column) {
                return (uint2 *)(inputs + fused_offset(input, token, column));
            };
            if (has_blocks(input)) {
                quantizer.by_blocks(place, scales + token, SMALL_M_ROWS);
            } else if (float scale = quantizer.by_row(place); threadIdx.x == 0) {
                scales[token] = scale;
            }
            fence_async_proxy();
            norm.sync();
        }
    }

    /* Each of the stage's panels has a sum of its own, so their chains overlap. */
    static DEVICE void start_stage(float (&parts)[STAGE_PANELS][1][4], stage_operands stage) {
        wgmma_begin();
#pragma unroll
        for (int panel = 0; panel < STAGE_PANELS; panel++) {
            wgmma_fp8<false>(parts[panel], stage.matrix_at(panel, 0), stage.tokens_at(panel, 0));
        }
#pragma unroll
        for (int i = STAGE_PANELS; i < STAGE_PANELS * PANEL_STEPS; i++) {
            const int panel = i % STAGE_PANELS;
            const int step = i / STAGE_PANELS;
            wgmma_fp8<true>(parts[panel], stage.matrix_at(panel, step),
                            stage.tokens_at(panel, step));
        }
        wgmma_commit();
    }

    /* Under block scales, the warp's lanes hold the matrix's for 32 blocks at a time. */
    static DEVICE void multiply_unit(float (&sums)[1][4], const small_m_plan &p,
                                     const small_m_memory &memory, small_m_cursor &at, int row) {
        const bool by_blocks = has_blocks(p.input);
        const float *own_inputs = memory.scales + own_token(0);
        float matrix[2];
        do {
            if (by_blocks ? at.panel % WARP_LANES == 0 : at.panel == 0) {
                const float *first = by_blocks
                                         ? block_scales(p, row, at.panel + threadIdx.x % WARP_LANES)
                                         : p.input.matrix_scales.data + row;
                matrix[0] = __ldg(first);
                matrix[1] = __ldg(first + (by_blocks ? 1 : RUN_ROWS));
            }
            float parts[STAGE_PANELS][1][4] = {};
            const stage_operands stage(p, memory, at);
            barrier_wait(memory.full(at.stage), at.parity);
            start_stage(parts, stage);
            /* With one scale in a row these are 1, which adds the parts as they are. */
            float factors[STAGE_PANELS][4];
#pragma unroll
            for (int panel = 0; panel < STAGE_PANELS; panel++) {
                const int block = by_blocks ? min(at.panel + panel, p.n_panels - 1) : 0;
                const floats<2> inputs = load_floats<2>(own_inputs + block * SMALL_M_ROWS);
                const float runs[2] = {__shfl_sync(ALL_LANES, matrix[0], block),
                                       __shfl_sync(ALL_LANES, matrix[1], block)};
#pragma unroll
                for (int i = 0; i < 4; i++) {
                    factors[panel][i] = by_blocks ? block_factor(runs[i / 2], inputs.at[i % 2]) : 1;
                }
            }
            pin_registers(factors);
            wgmma_wait<0>();
            release_runs(memory.empty(at.stage));
#pragma unroll
            for (int panel = 0; panel < STAGE_PANELS; panel++) {
                pin_registers(parts[panel]);
#pragma unroll
                for (int i = 0; i < 4; i++) {
                    sums[0][i] = __fmaf_rn(parts[panel][0][i], factors[panel][i], sums[0][i]);
                }
            }
        } while (at.advance(p));
#pragma unroll
        for (int i = 0; i < 4 && !by_blocks; i++) {
            sums[0][i] = scale_sum(sums[0][i], matrix[i / 2], own_inputs[i % 2]);
        }
    }
#endif
};

void gemm_small_m_fp8(queue &q, const gemm_operands &input, const gemm_epilogue &epilogue) {
    int normed_bytes =
        input.norm.scale != nullptr ? input.n_inputs * (int)dtype_bytes(input.type) : 0;
    const int n_scales =
        input.matrix_scales.stride > 0 ? round_up(input.n_inputs, STAGE_COLUMNS) / FP8_BLOCK : 1;
    const int n_panels = fp8_row_bytes(input.n_inputs) / PANEL_ROW_BYTES;
    small_m_operands operands = {n_panels, count_fused_bytes(input, n_panels) + normed_bytes,
                                 n_scales * SMALL_M_ROWS * (int)sizeof(float)};
    launch_small_m<fp8_mainloop>(q, input, operands, epilogue);
}
