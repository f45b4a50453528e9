/* The product for few rows. It is bound by reading the matrix, so its aim is never to let memory
 * idle: one warp streams the matrix through a ring with the copy engine, starting while the kernel
 * before still runs, and lets the next kernel start as soon as its last copy is on the way.
 *
 * A block takes up to four units of 16 matrix rows at a time, one for each of its other warps, as
 * mma.sync's A operand; the tokens are B's columns. A small matrix is bound instead by the chain of
 * dependent sums along K. */
#include <algorithm>

#include "kernels/cuda/few_rows_endings.cuh"
#include "kernels/cuda/hopper.cuh"
#include "kernels/cuda/tensor_map.cuh"

constexpr int MAX_UNITS = NORM_THREADS / WARP_LANES;
constexpr int N_THREADS = NORM_THREADS + WARP_LANES;
constexpr int MAX_STAGES = 24;
constexpr int MAX_ROWS = 32;
constexpr int MAX_ROWS_NORMED = 2;
constexpr int MAX_INPUTS_NORMED = 16384;
constexpr int STAGE_PANELS = 4;
constexpr int STAGE_COLUMNS = STAGE_PANELS * PANEL_COLUMNS;
constexpr int RUN_BYTES = STAGE_PANELS * RUN_ROWS * PANEL_ROW_BYTES;

/* Shared memory holds every stage's matrix runs, and then the inputs as swizzled panels of n_rows
 * rows: every stage's, or under a fused norm all of them at once. */
struct stream_plan {
    CUtensorMap matrix_map;
    CUtensorMap input_map;
    few_rows_input input;
    int n_units;
    int block_units;
    int n_stages;
    int n_panels;
    int input_bytes; /* copied into a stage; 0 under a fused norm */
    /* How far the inputs move on, in rows of 128 bytes. One of the two is 0. */
    int stage_lines;
    int panel_lines;
};

#if HOPPER_CODE

struct stream_memory {
    uint32_t matrix;
    uint32_t inputs;
    uint32_t barriers;

    DEVICE uint32_t full(int stage) const {
        return barriers + stage * 2 * sizeof(uint64_t);
    }

    DEVICE uint32_t empty(int stage) const {
        return full(stage) + sizeof(uint64_t);
    }
};

/* A block's way through the matrix and round the ring. */
struct stream_cursor {
    int first_unit;
    int panel = 0;
    int stage = 0;
    unsigned parity = 0;

    DEVICE explicit stream_cursor(const stream_plan &p) : first_unit(blockIdx.x * p.block_units) {
    }

    DEVICE bool is_done(const stream_plan &p) const {
        return first_unit >= p.n_units;
    }

    DEVICE void advance(const stream_plan &p) {
        if ((panel += STAGE_PANELS) >= p.n_panels) {
            panel = 0;
            first_unit += gridDim.x * p.block_units;
        }
        if (++stage == p.n_stages) {
            stage = 0;
            parity ^= 1;
        }
    }
};

/* The warp's first lanes copy a run each. */
template <class Ending>
static DEVICE void copy_stream(const stream_plan &p, const stream_memory &memory,
                               const Ending &ending) {
    const int lane = threadIdx.x % WARP_LANES;
    auto copy_matrix = [&](const stream_cursor &at) {
        int n_runs = 2 * min(p.block_units, p.n_units - at.first_unit);
        if (lane == 0) {
            barrier_expect(memory.full(at.stage), n_runs * RUN_BYTES + p.input_bytes);
        }
        __syncwarp();
        if (lane < n_runs) {
            int row = ending.low_row(at.first_unit + lane / 2) + lane % 2 * ending.distance;
            copy_box(memory.matrix + (at.stage * 2 * p.block_units + lane) * RUN_BYTES,
                     p.matrix_map, row, at.panel, memory.full(at.stage), evict_first());
        }
    };
    auto copy_inputs = [&](const stream_cursor &at) {
        if (lane == 0 && p.input_bytes > 0) {
            copy_box(memory.inputs + at.stage * p.stage_lines * PANEL_ROW_BYTES, p.input_map, 0,
                     at.panel, memory.full(at.stage), evict_normally());
        }
    };

    stream_cursor at(p);
    int n_early = 0;
    for (; n_early < p.n_stages && !at.is_done(p); n_early++, at.advance(p)) {
        copy_matrix(at);
    }
    if (at.is_done(p)) {
        let_next_kernel_start();
    }
    if (p.input_bytes > 0) {
        prefetch_map(p.input_map);
        await_previous_kernel();
        for (stream_cursor early(p); n_early > 0; n_early--, early.advance(p)) {
            copy_inputs(early);
        }
    }
    for (; !at.is_done(p); at.advance(p)) {
        barrier_wait(memory.empty(at.stage), at.parity ^ 1);
        copy_matrix(at);
        copy_inputs(at);
    }
    let_next_kernel_start();
}

/* Where a chunk of the inputs lies; `line` counts rows of 128 bytes. */
static DEVICE uint32_t input_offset(unsigned line, unsigned chunk) {
    return line * PANEL_ROW_BYTES + (chunk ^ line) % PANEL_CHUNKS * CHUNK_BYTES;
}

/* One warp's operands for a slice of a stage. Past the end of K both are zeros, and past the last
 * token it repeats that one. */
template <class T, int N> struct stage_slice {
    static constexpr int PER_STAGE = N == 1 ? 2 : STAGE_PANELS;
    static constexpr int STEPS = STAGE_COLUMNS / 16 / PER_STAGE;
    uint32_t weights[STEPS][4];
    uint32_t tokens[STEPS / 2][N][4];

    DEVICE void load(const stream_plan &p, const stream_memory &memory, const stream_cursor &at,
                     int slice) {
        const int lane = threadIdx.x % WARP_LANES;
        const int n_rows = p.input.n_rows;
        const int run = 2 * (at.stage * p.block_units + threadIdx.x / WARP_LANES) + lane / 8 % 2;
        const int first_line = at.panel * p.panel_lines + at.stage * p.stage_lines;
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            int chunk = 2 * (slice * STEPS + step);
            load_fragments(weights[step], memory.matrix + run * RUN_BYTES +
                                              tile_offset<RUN_ROWS>(lane % 8, chunk + lane / 16));
#pragma unroll
            for (int j = 0; j < N && step % 2 == 0; j++) {
                int token = min(8 * j + lane % 8, n_rows - 1);
                int line = first_line + chunk / PANEL_CHUNKS * n_rows + token;
                load_fragments(tokens[step / 2][j],
                               memory.inputs + input_offset(line, chunk + lane / 8));
            }
        }
    }

    DEVICE void multiply(float (&sums)[N][4]) const {
#pragma unroll
        for (int i = 0; i < STEPS * N; i++) {
            const uint32_t *pair = tokens[i / N / 2][i % N] + i / N % 2 * 2;
            mma<T>(sums[i % N], weights[i / N], pair[0], pair[1]);
        }
    }
};

/* Sums one unit along all of K, reading each slice while the one before is multiplied. */
template <class T, int N>
static DEVICE void multiply_unit(float (&sums)[N][4], const stream_plan &p,
                                 const stream_memory &memory, stream_cursor &at) {
    stage_slice<T, N> slices[2];
    barrier_wait(memory.full(at.stage), at.parity);
    slices[0].load(p, memory, at, 0);
    for (;;) {
#pragma unroll
        for (int slice = 1; slice < stage_slice<T, N>::PER_STAGE; slice++) {
            slices[slice % 2].load(p, memory, at, slice);
            slices[1 - slice % 2].multiply(sums);
        }
        __syncwarp();
        if (threadIdx.x % WARP_LANES == 0) {
            barrier_arrive(memory.empty(at.stage));
        }
        at.advance(p);
        if (at.panel == 0) {
            slices[1].multiply(sums);
            return;
        }
        barrier_wait(memory.full(at.stage), at.parity);
        slices[0].load(p, memory, at, 0);
        slices[1].multiply(sums);
    }
}

template <class T, int N, class Ending>
static DEVICE void multiply_stream(const stream_plan &p, const stream_memory &memory,
                                   const Ending &ending) {
    const int lane = threadIdx.x % WARP_LANES;
    auto token_of = [&](int i) { return i / 2 * 8 + lane % 4 * 2 + i % 2; };
    for (stream_cursor at(p); !at.is_done(p);) {
        const int unit = at.first_unit + threadIdx.x / WARP_LANES;
        const int n_tokens = unit < p.n_units ? p.input.n_rows : 0;
        const int row = ending.low_row(unit) + lane / 4;
        typename Ending::operands operands[2 * N];
#pragma unroll
        for (int i = 0; i < 2 * N; i++) {
            if (token_of(i) < n_tokens) {
                operands[i] = ending.fetch(token_of(i), row);
            }
        }
        float sums[N][4] = {};
        multiply_unit<T>(sums, p, memory, at);
#pragma unroll
        for (int i = 0; i < 2 * N; i++) {
            if (token_of(i) < n_tokens) {
                float2 pair = {sums[i / 2][i % 2], sums[i / 2][2 + i % 2]};
                ending.store(token_of(i), row, pair, operands[i]);
            }
        }
    }
}

template <class T> static DEVICE void norm_inputs(const few_rows_input &input, char *normed) {
    const row_norm<T> norm(input.norm, input.n_inputs);
    await_previous_kernel();
    for (int token = 0; token < input.n_rows; token++) {
        auto place = [&](unsigned column) {
            unsigned line = column / PANEL_COLUMNS * input.n_rows + token;
            return (T *)(normed + input_offset(line, column / CHUNK_ELEMENTS));
        };
        size_t row = input.picks != nullptr ? input.picks[token] : token;
        norm.run((const T *)input.in + row * input.n_inputs, place);
        int padding = input.n_inputs + threadIdx.x * ROW_VECTOR;
        if (padding < round_up(input.n_inputs, STAGE_COLUMNS)) {
            store_floats(place(padding), row_floats{});
        }
        norm.sync();
    }
}

#endif

/* N is the number of runs of eight tokens. */
template <class T, int N, class Ending>
static __global__ void __launch_bounds__(N_THREADS, N < 4 ? 2 : 1)
    few_rows_kernel([[maybe_unused]] const __grid_constant__ stream_plan p,
                    [[maybe_unused]] const __grid_constant__ Ending ending) {
#if HOPPER_CODE
    __shared__ uint64_t barriers[2 * MAX_STAGES];
    extern __shared__ __align__(128) char shared[];
    const uint32_t start = round_up<uint32_t>(shared_address(shared), SWIZZLE_ALIGNMENT);
    const stream_memory memory = {start, start + p.n_stages * 2 * p.block_units * RUN_BYTES,
                                  shared_address(barriers)};
    if (threadIdx.x < MAX_STAGES) {
        barrier_init(memory.full(threadIdx.x), 1);
        barrier_init(memory.empty(threadIdx.x), p.block_units);
        fence_for_wgmma();
    }
    __syncthreads();
    const int warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP_LANES, 0);
    if (warp == MAX_UNITS) {
        copy_stream(p, memory, ending);
        return;
    }
    if (N == 1 && p.input_bytes == 0) {
        norm_inputs<T>(p.input, shared + (memory.inputs - shared_address(shared)));
    } else {
        await_previous_kernel();
    }
    if (warp < p.block_units) {
        multiply_stream<T, N>(p, memory, ending);
    }
#endif
}

bool few_rows_suits(const card &card, int n_rows, int n_outputs, int n_inputs) {
    /* Each block reads all the inputs, which L2 cannot keep up for long if its share of the matrix
     * is smaller than they are. */
    bool is_flat = n_inputs > 2 * n_outputs;
    int max_rows = is_flat ? MAX_ROWS / 2 : MAX_ROWS;
    return card.runs_hopper_code && n_rows <= max_rows && n_inputs % PANEL_COLUMNS == 0;
}

bool few_rows_fuses_norm(int n_rows, int n_inputs) {
    return n_rows <= MAX_ROWS_NORMED && n_rows * n_inputs <= MAX_INPUTS_NORMED;
}

/* The fewest that take the fewest rounds. */
static int choose_block_units(int n_units, int n_blocks) {
    int n_rounds = divide_up(n_units, MAX_UNITS * n_blocks);
    return divide_up(n_units, n_rounds * n_blocks);
}

template <class T, class Ending>
static void launch_stream(queue &q, const few_rows_input &input, const Ending &ending) {
    const bool is_normed = input.norm.scale != nullptr;
    stream_plan p = {};
    p.input = input;
    p.n_units = divide_up(input.n_outputs, UNIT_ROWS);
    p.block_units = choose_block_units(p.n_units, q.card.n_multiprocessors);
    p.n_panels = input.n_inputs / PANEL_COLUMNS;
    p.input_bytes = is_normed ? 0 : input.n_rows * STAGE_PANELS * PANEL_ROW_BYTES;
    p.stage_lines = round_up(p.input_bytes, SWIZZLE_ALIGNMENT) / PANEL_ROW_BYTES;
    p.panel_lines = is_normed ? input.n_rows : 0;
    const int n_groups = divide_up(p.n_units, p.block_units);
    const int n_rounds = divide_up(n_groups, q.card.n_multiprocessors);
    const int n_loads = n_rounds * divide_up(p.n_panels, STAGE_PANELS);
    const int stage_bytes = 2 * p.block_units * RUN_BYTES + p.stage_lines * PANEL_ROW_BYTES;
    const int normed_bytes =
        is_normed ? input.n_rows * round_up(input.n_inputs, STAGE_COLUMNS) * (int)sizeof(T) : 0;
    /* A deep ring keeps memory busy through the gaps between kernels. A small matrix gains more
     * from leaving the next kernel room to start beside it. */
    const int budget_bytes = p.block_units > 1 ? 210 * 1024 : 111 * 1024;
    p.n_stages = std::min({(budget_bytes - normed_bytes) / stage_bytes, MAX_STAGES, n_loads});
    p.matrix_map = panel_map(q, input.matrix, input.n_outputs, p.n_panels, RUN_ROWS, STAGE_PANELS);
    p.input_map = panel_map(q, input.in, input.n_rows, p.n_panels, input.n_rows, STAGE_PANELS);
    launch(q,
           input.n_rows <= 8    ? few_rows_kernel<T, 1, Ending>
           : input.n_rows <= 16 ? few_rows_kernel<T, 2, Ending>
                                : few_rows_kernel<T, 4, Ending>,
           {dim3(divide_up(n_groups, n_rounds)), N_THREADS,
            p.n_stages * stage_bytes + normed_bytes + SWIZZLE_ALIGNMENT},
           p, ending);
}

void few_rows_store(queue &q, const few_rows_input &input, const product_output &output) {
    with_16_bit_type(input.type, [&](auto element) {
        using T = decltype(element);
        launch_stream<T>(q, input, store_ending<T>{output, input.n_outputs});
    });
}

void few_rows_gate(queue &q, const few_rows_input &input, void *out) {
    with_16_bit_type(input.type, [&](auto element) {
        using T = decltype(element);
        launch_stream<T>(q, input, gate_ending<T>{(T *)out, input.n_outputs / 2});
    });
}

bool few_rows_fuses_qkv(const qkv_problem &problem) {
    return problem.query_scale == nullptr && problem.heads.size % UNIT_ROWS == 0;
}

void few_rows_qkv(queue &q, const few_rows_input &input, const qkv_problem &problem) {
    with_16_bit_type(input.type, [&](auto element) {
        using T = decltype(element);
        launch_stream<T>(q, input, qkv_ending<T>{problem, problem.heads.size / 2});
    });
}
