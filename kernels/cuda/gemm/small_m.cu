/* The small-M GEMM's mainloop in 16 bits: one chain of wgmma along K. */
#include "kernels/cuda/gemm/small_m_pipeline.cuh"

template <class T> struct chain_mainloop {
#if HOPPER_CODE
    static DEVICE void prepare_inputs(const small_m_plan &p, const small_m_memory &memory,
                                      char *inputs) {
        constexpr int STAGE_COLUMNS = STAGE_PANELS * PANEL_COLUMNS;
        const gemm_operands &input = p.input;
        if (!input.is_fused) {
            await_inputs(p, memory);
            return;
        }
        const bool has_norm = input.norm.scale != nullptr;
        const row_norm<T> norm(input.norm, has_norm ? input.n_inputs : 0);
        auto place = [&](int token, unsigned column) {
            return (T *)(inputs + fused_offset(input, token, column * sizeof(T)));
        };
        const int padding = input.n_inputs + threadIdx.x * ROW_VECTOR;
        for (int token = 0;
             token < input.n_rows && padding < round_up(input.n_inputs, STAGE_COLUMNS); token++) {
            store_floats(place(token, padding), row_floats{});
        }
        await_previous_kernel();
        for (int token = 0; token < input.n_rows; token++) {
            const T *x = (const T *)input.in + token * input.n_inputs;
            if (has_norm) {
                norm.run(x, [&](int column) { return place(token, column); });
            } else {
                for (int column = threadIdx.x * ROW_VECTOR; column < input.n_inputs;
                     column += NORM_THREADS * ROW_VECTOR) {
                    copy_chunk(shared_address(place(token, column)), x + column, true);
                }
                copies_commit();
                copies_wait<0>();
            }
            fence_async_proxy();
            norm.sync();
        }
    }

    static DEVICE void multiply_unit(float (&sums)[1][4], const small_m_plan &p,
                                     const small_m_memory &memory, small_m_cursor &at, int) {
        pin_registers(sums);
        uint32_t previous = 0;
#pragma unroll 1
        do {
            const stage_operands stage(p, memory, at);
            barrier_wait(memory.full(at.stage), at.parity);
            wgmma_begin();
#pragma unroll
            for (int i = 0; i < STAGE_PANELS * PANEL_STEPS; i++) {
                wgmma_shared<T, true>(sums, stage.matrix_at(i / PANEL_STEPS, i % PANEL_STEPS),
                                      stage.tokens_at(i / PANEL_STEPS, i % PANEL_STEPS));
            }
            wgmma_commit();
            wgmma_wait<1>();
            if (at.panel > 0) {
                release_runs(previous);
            }
            previous = memory.empty(at.stage);
        } while (at.advance(p));
        wgmma_wait<0>();
        pin_registers(sums);
        release_runs(previous);
    }
#endif
};

void gemm_small_m(queue &q, const gemm_operands &input, const gemm_epilogue &epilogue) {
    const int n_panels = input.n_inputs / PANEL_COLUMNS;
    launch_small_m<chain_mainloop>(q, input, {n_panels, count_fused_bytes(input, n_panels)},
                                   epilogue);
}
