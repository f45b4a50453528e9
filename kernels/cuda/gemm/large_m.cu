/* The large-M GEMM's mainloop in 16 bits. A panel's MMAs run while the next panel is awaited. */
#include "kernels/cuda/gemm/large_m_pipeline.cuh"

template <class T, int W> struct wgmma_mainloop {
    static constexpr int WIDTH = W;
    static constexpr bool IS_WIDE = W > LARGE_M_NARROW_WIDTH;

#if HOPPER_CODE
    static DEVICE void start_panel(float (&sums)[W / 8][4], uint64_t rows, uint64_t weights) {
        wgmma_begin();
#pragma unroll
        for (int step = 0; step < PANEL_CHUNKS / 2; step++) {
            wgmma_shared<T, true>(sums, rows + 2 * step, weights + 2 * step);
        }
        wgmma_commit();
    }

    static DEVICE void run(float (&sums)[W / 8][4], const large_m_plan &p, warp_tile own,
                           stage_cursor &at) {
        pin_registers(sums);
        uint32_t previous = 0;
        int panel = 0;
#pragma unroll 1
        do {
            const uint64_t rows = at.rows(p, own.warpgroup);
            const uint64_t weights = at.weights(p);
            barrier_wait(at.full(), at.parity);
            start_panel(sums, rows, weights);
            wgmma_wait<1>();
            if (panel > 0) {
                release_stage(previous);
            }
#pragma unroll 1
            for (int i = 1; !IS_WIDE && i < p.tile.stage_panels; i++) {
                start_panel(sums, rows + (unsigned)(i * p.rows_bytes / CHUNK_BYTES),
                            weights + (unsigned)(i * W * PANEL_CHUNKS));
            }
            previous = at.empty();
            at.advance(p);
        } while ((panel += p.tile.stage_panels) < p.n_panels);
        wgmma_wait<0>();
        pin_registers(sums);
        release_stage(previous);
    }
#endif
};

template <class T>
void gemm_large_m(queue &q, const gemm_operands &input, const gemm_epilogue &epilogue,
                  const large_m_tile &tile) {
    with_width(large_m_widths{}, tile.width, [&](auto width) {
        launch_large_m<T, wgmma_mainloop<T, decltype(width)::value>>(q, input, epilogue, tile,
                                                                     input.n_inputs * sizeof(T));
    });
}

template void gemm_large_m<__half>(queue &, const gemm_operands &, const gemm_epilogue &,
                                   const large_m_tile &);
template void gemm_large_m<__nv_bfloat16>(queue &, const gemm_operands &, const gemm_epilogue &,
                                          const large_m_tile &);
