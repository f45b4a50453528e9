/* How fast a GEMM that is bound by its weights asks for them. Asking for a whole pipeline at once
 * gains no bandwidth, but queues megabytes ahead of every load of the small kernels that run
 * meanwhile, which then take microseconds each. */
#ifndef GANNET_KERNELS_CUDA_GEMM_PACING_CUH
#define GANNET_KERNELS_CUDA_GEMM_PACING_CUH

#include <algorithm>

#include "kernels/cuda/ptx/barriers.cuh"

/* Zeros set no limit. */
struct pacing {
    int n_burst;      /* stages that are asked for at once */
    int stage_clocks; /* between the others, in the first way round the pipeline */
    int n_in_flight;  /* the most stages that are on their way after that */

    /* For the load number `index` of those that began at `start`. It waits no longer once the
     * barrier says that the GEMM's inputs are there. */
    DEVICE void await_time(unsigned start, int index, uint32_t has_inputs) const {
        const unsigned due = max(index + 1 - n_burst, 0) * stage_clocks;
        while ((unsigned)clock() - start < due && !barrier_test(has_inputs, 0)) {
        }
    }

    /* Comes before a load into `stage`, and takes the first stage's "full" barrier. Each stage has
     * that and then its "empty" one. */
    DEVICE void await_window(uint32_t first, int n_stages, int stage, unsigned parity) const {
        if (n_in_flight > 0) {
            const bool wraps = stage < n_in_flight;
            const int earlier = stage - n_in_flight + (wraps ? n_stages : 0);
            barrier_wait(first + earlier * 2 * sizeof(uint64_t), parity ^ wraps);
        }
    }
};

inline pacing choose_pacing(const gpu_info &gpu, int n_blocks, int n_stages, int stage_bytes) {
    constexpr int BURST_CLOCKS = 1800; /* about memory's latency */
    constexpr int WINDOW_CLOCKS = 3 * BURST_CLOCKS;
    if (gpu.bytes_per_clock == 0) {
        return {};
    }
    const int stage_clocks = divide_up(n_blocks * stage_bytes, gpu.bytes_per_clock);
    const int n_in_flight = std::max(2, divide_up(WINDOW_CLOCKS, stage_clocks));
    return {std::max(1, BURST_CLOCKS / stage_clocks), stage_clocks,
            n_in_flight < n_stages ? n_in_flight : 0};
}

#endif
