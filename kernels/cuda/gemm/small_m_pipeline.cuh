/* The small-M GEMM on Hopper, for up to 8 rows. It is bound by reading the weights, so its aim is
 * never to let memory idle: one warp streams them through the pipeline's stages with TMA, starting
 * while the kernel before still runs, and lets the next kernel start once its last copy is on the
 * way or its own inputs are there.
 *
 * A block takes up to four units of 16 weight rows at a time, one for each of its other warps.
 * Those issue a Mainloop's wgmma together, with the units as the A operand; a warp without one
 * multiplies whatever follows, and stores nothing. The tokens are B's columns, and the columns past
 * the last token are as harmless. A small matrix is bound instead by the chain of MMAs along K. */
#ifndef GANNET_KERNELS_CUDA_GEMM_SMALL_M_PIPELINE_CUH
#define GANNET_KERNELS_CUDA_GEMM_SMALL_M_PIPELINE_CUH

#include <algorithm>

#include "kernels/cuda/gemm/epilogues.cuh"
#include "kernels/cuda/gemm/kernels.cuh"
#include "kernels/cuda/gemm/pacing.cuh"
#include "kernels/cuda/ptx/tma.cuh"
#include "kernels/cuda/ptx/wgmma.cuh"

constexpr int MAX_UNITS = NORM_THREADS / WARP_LANES;
constexpr int N_THREADS = NORM_THREADS + WARP_LANES;
constexpr int MAX_STAGES = 24;
constexpr int STAGE_PANELS = 4;
constexpr int RUN_BYTES = STAGE_PANELS * RUN_ROWS * PANEL_ROW_BYTES;
constexpr int STAGE_INPUT_BYTES = STAGE_PANELS * SMALL_M_ROWS * PANEL_ROW_BYTES;
constexpr int PANEL_STEPS = PANEL_CHUNKS / 2;

/* Shared memory holds every stage's matrix runs, and then the inputs: every stage's as swizzled
 * panels, or if they are fused all of them at once, as [chunk, token, 16 bytes]. */
struct small_m_plan {
    CUtensorMap matrix_map;
    CUtensorMap input_map;
    gemm_operands input;
    int n_units;
    int block_units; /* the most in a round */
    int n_rounds;
    int n_stages;
    pacing pace;
    int n_panels;
    int input_bytes;   /* copied into a stage; 0 if they are fused */
    int scales_offset; /* from the inputs to where the Mainloop keeps their scales */
};

/* With room for what wgmma reads past the last token. */
static __host__ DEVICE int count_fused_bytes(const gemm_operands &input, int n_panels) {
    return (input.n_rows * round_up(n_panels, STAGE_PANELS) + 1) * PANEL_ROW_BYTES;
}

#if HOPPER_CODE

/* Of the byte `at` in a token's row. */
DEVICE unsigned fused_offset(const gemm_operands &input, int token, unsigned at) {
    return (at / CHUNK_BYTES * input.n_rows + token) * CHUNK_BYTES + at % CHUNK_BYTES;
}

struct small_m_memory {
    uint32_t matrix;
    uint32_t inputs;
    uint32_t barriers;
    float *scales;

    DEVICE uint32_t full(int stage) const {
        return barriers + stage * 2 * sizeof(uint64_t);
    }

    DEVICE uint32_t empty(int stage) const {
        return full(stage) + sizeof(uint64_t);
    }

    DEVICE uint32_t has_inputs() const {
        return full(MAX_STAGES);
    }
};

/* A block's way through the matrix and round the pipeline. Each block has an even share of the
 * units, and each round of that. */
struct small_m_cursor {
    int round = 0;
    int first_unit;
    int n_units;
    int n_longer; /* the first rounds, which have one unit more */
    int panel = 0;
    int stage = 0;
    unsigned parity = 0;

    DEVICE explicit small_m_cursor(const small_m_plan &p) {
        first_unit = blockIdx.x * p.n_units / gridDim.x;
        const unsigned share = (blockIdx.x + 1) * p.n_units / gridDim.x - first_unit;
        n_longer = share % p.n_rounds;
        n_units = share / p.n_rounds + (n_longer > 0);
    }

    DEVICE bool is_done(const small_m_plan &p) const {
        return round == p.n_rounds;
    }

    /* False at the end of a round. */
    DEVICE bool advance(const small_m_plan &p) {
        if (++stage == p.n_stages) {
            stage = 0;
            parity ^= 1;
        }
        if ((panel += STAGE_PANELS) < p.n_panels) {
            return true;
        }
        panel = 0;
        first_unit += n_units;
        n_units -= ++round == n_longer;
        return false;
    }
};

/* The descriptors of a stage's MMAs, by panel and by step of 32 bytes. */
struct stage_operands {
    uint64_t matrix;
    uint64_t tokens;
    unsigned panel_chunks;
    unsigned step_chunks;

    DEVICE stage_operands(const small_m_plan &p, const small_m_memory &memory,
                          const small_m_cursor &at) {
        const int n_rows = p.input.n_rows;
        const bool is_fused = p.input.is_fused;
        matrix = wgmma_tile<RUN_ROWS, RUN_BYTES / CHUNK_BYTES>(
            memory.matrix + at.stage * 2 * p.block_units * RUN_BYTES);
        tokens = is_fused
                     ? wgmma_plain_tile(memory.inputs + at.panel * n_rows * PANEL_ROW_BYTES, n_rows)
                     : wgmma_tile<SMALL_M_ROWS>(memory.inputs + at.stage * STAGE_INPUT_BYTES);
        panel_chunks = (is_fused ? n_rows : SMALL_M_ROWS) * PANEL_CHUNKS;
        step_chunks = is_fused ? 2 * n_rows : 2;
    }

    DEVICE uint64_t matrix_at(int panel, int step) const {
        return wgmma_moved(matrix, panel * RUN_ROWS * PANEL_CHUNKS + 2 * step);
    }

    DEVICE uint64_t tokens_at(int panel, int step) const {
        return wgmma_moved(tokens, panel * panel_chunks + step * step_chunks);
    }
};

/* By each consumer warp, once its MMAs on the stage have ended. */
DEVICE void release_runs(uint32_t empty) {
    if (threadIdx.x % WARP_LANES == 0) {
        barrier_arrive(empty);
    }
}

static DEVICE void copy_inputs(const small_m_plan &p, const small_m_memory &memory,
                               const small_m_cursor &at) {
    tma_load(memory.inputs + at.stage * STAGE_INPUT_BYTES, p.input_map, 0, at.panel,
             memory.full(at.stage), evict_normally());
}

/* For inputs that are not fused. The first way round is the consumers' job, since the producer may
 * still be pacing itself when the kernel before ends. */
static DEVICE void await_inputs(const small_m_plan &p, const small_m_memory &memory) {
    small_m_cursor at(p);
    tma_prefetch_map(p.input_map);
    await_previous_kernel();
    for (int i = 0; threadIdx.x == 0 && i < p.n_stages; i++, at.advance(p)) {
        copy_inputs(p, memory, at);
    }
    __syncwarp();
}

/* The warp's first lanes copy a run each. */
static DEVICE void produce(const small_m_plan &p, const small_m_memory &memory) {
    const int lane = threadIdx.x % WARP_LANES;
    auto copy_matrix = [&](const small_m_cursor &at) {
        int n_runs = 2 * at.n_units;
        if (lane == 0) {
            barrier_expect(memory.full(at.stage), n_runs * RUN_BYTES + p.input_bytes);
        }
        __syncwarp();
        if (lane < n_runs) {
            int row = at.first_unit * UNIT_ROWS + lane * RUN_ROWS;
            tma_load(memory.matrix + (at.stage * 2 * p.block_units + lane) * RUN_BYTES,
                     p.matrix_map, row, at.panel, memory.full(at.stage), evict_first());
        }
    };

    small_m_cursor at(p);
    const unsigned start = clock();
    for (int i = 0; i < p.n_stages; i++, at.advance(p)) {
        p.pace.await_time(start, i, memory.has_inputs());
        copy_matrix(at);
    }
    let_next_kernel_start_if(at.is_done(p) && !p.input.settles_input);
    if (p.input_bytes > 0) {
        await_previous_kernel();
    }
    for (; !at.is_done(p); at.advance(p)) {
        barrier_wait(memory.empty(at.stage), at.parity ^ 1);
        p.pace.await_window(memory.full(0), p.n_stages, at.stage, at.parity);
        copy_matrix(at);
        if (lane == 0 && p.input_bytes > 0) {
            copy_inputs(p, memory, at);
        }
    }
}

/* A thread has two tokens. */
DEVICE int own_token(int i) {
    return threadIdx.x % 4 * 2 + i;
}

template <class Mainloop, class Epilogue>
static DEVICE void consume(const small_m_plan &p, const small_m_memory &memory, small_m_cursor at,
                           const Epilogue &epilogue) {
    const int warp = threadIdx.x / WARP_LANES;
#pragma unroll 1
    while (!at.is_done(p)) {
        const int unit = at.first_unit + warp;
        const int n_tokens = warp < at.n_units ? p.input.n_rows : 0;
        const int row = min(unit, p.n_units - 1) * UNIT_ROWS + threadIdx.x % WARP_LANES / 4;
        typename Epilogue::template operands<1> operands[2];
#pragma unroll
        for (int i = 0; i < 2; i++) {
            if (own_token(i) < n_tokens) {
                operands[i] = epilogue.template fetch<1>(own_token(i), row);
            }
        }
        float sums[1][4] = {};
        Mainloop::multiply_unit(sums, p, memory, at, row);
#pragma unroll
        for (int i = 0; i < 2; i++) {
            if (own_token(i) < n_tokens) {
                epilogue.store(own_token(i), row, floats<1>{sums[0][i]}, floats<1>{sums[0][2 + i]},
                               operands[i]);
            }
        }
    }
}

#endif

/* A plain store and a plain add share a kernel, in which the other kinds' branches fold away. Most
 * of a layer's GEMMs then find their instructions in the cache. */
template <class T> struct plain_epilogue : elementwise_epilogue<T> {};
template <class Epilogue> constexpr bool is_plain_epilogue = false;
template <class T> constexpr bool is_plain_epilogue<plain_epilogue<T>> = true;

template <class Mainloop, class Epilogue>
static __global__ void __launch_bounds__(N_THREADS, 3)
    small_m_kernel([[maybe_unused]] const __grid_constant__ small_m_plan p,
                   [[maybe_unused]] const __grid_constant__ gemm_epilogue epilogue) {
#if HOPPER_CODE
    __shared__ uint64_t barriers[2 * (MAX_STAGES + 1)];
    extern __shared__ __align__(128) char shared[];
    const uint32_t start = round_up<uint32_t>(shared_address(shared), SWIZZLE_ALIGNMENT);
    const uint32_t inputs = start + p.n_stages * 2 * p.block_units * RUN_BYTES;
    char *inputs_pointer = shared + (inputs - shared_address(shared));
    const small_m_memory memory = {start, inputs, shared_address(barriers),
                                   (float *)(inputs_pointer + p.scales_offset)};
    if (threadIdx.x <= MAX_STAGES) {
        barrier_init(memory.full(threadIdx.x), 1);
        barrier_init(memory.empty(threadIdx.x), MAX_UNITS);
        fence_async_proxy();
    }
    __syncthreads();
    const int warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP_LANES, 0);
    if (warp == MAX_UNITS) {
        produce(p, memory);
        return;
    }
    warm_parameter(epilogue);
    const small_m_cursor at(p);
    keep_load(at.n_units); /* so that its divisions come before the wait */
    Mainloop::prepare_inputs(p, memory, inputs_pointer);
    let_next_kernel_start();
    if (threadIdx.x == 0) {
        barrier_arrive(memory.has_inputs());
    }
    if constexpr (is_plain_epilogue<Epilogue>) {
        const gemm_epilogue plain = {epilogue.kind == EPILOGUE_ADD ? EPILOGUE_ADD : EPILOGUE_STORE,
                                     epilogue.out, epilogue.stride};
        consume<Mainloop>(p, memory, at, Epilogue{{plain, p.input.n_outputs}});
    } else {
        consume<Mainloop>(p, memory, at, Epilogue{epilogue, p.input.n_outputs});
    }
#endif
}

struct small_m_operands {
    int n_panels;
    int fused_bytes; /* of shared memory, if the inputs are fused */
    int scales_bytes = 0;
};

/* A deep pipeline keeps memory busy through the gaps between kernels. */
static launch_shape plan_small_m(queue &q, const gemm_operands &input, small_m_operands operands,
                                 small_m_plan &p) {
    constexpr int BUDGET_BYTES = 210 * 1024;
    constexpr int SATURATING_PERCENT = 70; /* of the SMs */
    const int n_sms = q.gpu.n_sms;
    p.input = input;
    p.n_panels = operands.n_panels;
    p.n_units = divide_up(input.n_outputs, UNIT_ROWS);
    p.n_rounds = divide_up(p.n_units, MAX_UNITS * n_sms);
    p.input_bytes = input.is_fused ? 0 : STAGE_INPUT_BYTES;
    const int n_loads = p.n_rounds * divide_up(p.n_panels, STAGE_PANELS);
    const int fused_bytes = input.is_fused ? operands.fused_bytes : 0;
    auto stage_bytes = [&](int n_units) { return 2 * n_units * RUN_BYTES + p.input_bytes; };
    auto other_bytes = [&](int n_units) {
        return std::max(fused_bytes + operands.scales_bytes, 2 * (MAX_UNITS - n_units) * RUN_BYTES);
    };
    auto count_stages = [&](int n_units) {
        return std::min(
            {(BUDGET_BYTES - other_bytes(n_units)) / stage_bytes(n_units), MAX_STAGES, n_loads});
    };
    p.block_units = divide_up(p.n_units, p.n_rounds * n_sms);
    while (p.block_units < MAX_UNITS && count_stages(p.block_units + 1) == n_loads) {
        p.block_units++;
    }
    p.n_stages = count_stages(p.block_units);
    /* Full blocks leave SMs to the kernels before and after. Unless they hold the whole matrix,
     * they must be enough to take in all that memory delivers. */
    const int n_full_blocks = divide_up(p.n_units, p.n_rounds * p.block_units);
    const bool fills_blocks =
        p.n_stages == n_loads || p.block_units == 1 ||
        (p.n_rounds == 1 && n_full_blocks >= n_sms * SATURATING_PERCENT / 100);
    const int n_blocks = fills_blocks ? n_full_blocks : n_sms;
    p.pace = choose_pacing(q.gpu, n_blocks, p.n_stages, 2 * p.block_units * RUN_BYTES);
    p.scales_offset = p.n_stages * p.input_bytes + fused_bytes;
    p.matrix_map = panel_map(q, input.matrix, input.n_outputs, p.n_panels, RUN_ROWS, STAGE_PANELS);
    p.input_map = panel_map(q, input.in, SMALL_M_ROWS, p.n_panels, SMALL_M_ROWS, STAGE_PANELS);
    return {dim3(n_blocks), N_THREADS,
            p.n_stages * stage_bytes(p.block_units) + other_bytes(p.block_units) +
                SWIZZLE_ALIGNMENT};
}

template <template <class> class Mainloop>
static void launch_small_m(queue &q, const gemm_operands &input, small_m_operands operands,
                           const gemm_epilogue &epilogue) {
    small_m_plan p = {};
    const launch_shape shape = plan_small_m(q, input, operands, p);
    with_16_bit_type(input.type, [&](auto element) {
        using T = decltype(element);
        if ((epilogue.kind == EPILOGUE_STORE || epilogue.kind == EPILOGUE_ADD) &&
            is_plain(epilogue)) {
            launch(q, small_m_kernel<Mainloop<T>, plain_epilogue<T>>, shape, p, epilogue);
            return;
        }
        with_epilogue<T>(epilogue, input.n_outputs, [&](auto chosen) {
            launch(q, small_m_kernel<Mainloop<T>, decltype(chosen)>, shape, p, epilogue);
        });
    });
}

#endif
