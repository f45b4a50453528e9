/* The product for few rows in 16 bits: a warp's unit is mma.sync's A operand, and the tokens are
 * B's columns. */
#include "kernels/cuda/gemm/small_m_pipeline.cuh"

constexpr int MAX_ROWS = 32;
constexpr int MAX_FUSED_BYTES = 32 * 1024;
constexpr int STAGE_COLUMNS = STAGE_PANELS * PANEL_COLUMNS;

#if HOPPER_CODE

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
static DEVICE void sum_unit(float (&sums)[N][4], const stream_plan &p, const stream_memory &memory,
                            stream_cursor &at) {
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

template <class T, int N> struct plain_math {
    static constexpr bool NEEDS_ALL_WARPS = false;

#if HOPPER_CODE
    static DEVICE void prepare_inputs(const few_rows_input &input, char *inputs) {
        norm_inputs<T>(input, inputs);
    }

    static DEVICE void multiply_unit(float (&sums)[N][4], const stream_plan &p,
                                     const stream_memory &memory, stream_cursor &at, int2) {
        sum_unit<T>(sums, p, memory, at);
    }
#endif
};

bool few_rows_suits(const card &card, const few_rows_input &input) {
    if (input.matrix_scales.data != nullptr) {
        return card.runs_hopper_code && input.n_rows <= MAX_ROWS;
    }
    /* Each block reads all the inputs, which L2 cannot keep up for long if its share of the matrix
     * is smaller than they are. */
    bool is_flat = input.n_inputs > 2 * input.n_outputs;
    int max_rows = is_flat ? MAX_ROWS / 2 : MAX_ROWS;
    return card.runs_hopper_code && input.n_rows <= max_rows && input.n_inputs % PANEL_COLUMNS == 0;
}

bool few_rows_fuses_inputs(const few_rows_input &input) {
    int item_bytes = input.matrix_scales.data != nullptr ? 1 : (int)dtype_bytes(input.type);
    return input.n_rows <= MAX_ROWS_FUSED && input.matrix_scales.stride == 0 &&
           input.n_rows * input.n_inputs * item_bytes <= MAX_FUSED_BYTES;
}

template <class T, class Ending>
static void run(queue &q, const few_rows_input &input, const Ending &ending) {
    if (input.matrix_scales.data != nullptr) {
        few_rows_fp8<T>(q, input, ending);
        return;
    }
    int normed_bytes = input.n_rows * round_up(input.n_inputs, STAGE_COLUMNS) * (int)sizeof(T);
    launch_stream<plain_math, T>(
        q, input, {input.n_inputs / PANEL_COLUMNS, input.n_rows, normed_bytes}, ending);
}

void few_rows_store(queue &q, const few_rows_input &input, const product_output &output) {
    with_16_bit_type(input.type, [&](auto element) {
        using T = decltype(element);
        run<T>(q, input, store_ending<T>{output, input.n_outputs});
    });
}

void few_rows_gate(queue &q, const few_rows_input &input, void *out) {
    with_16_bit_type(input.type, [&](auto element) {
        using T = decltype(element);
        run<T>(q, input, gate_ending<T>{(T *)out, input.n_outputs / 2});
    });
}

bool few_rows_fuses_qkv(const qkv_problem &problem) {
    return !problem.has_fp8_cache && problem.query_scale == nullptr &&
           problem.heads.size % UNIT_ROWS == 0;
}

void few_rows_qkv(queue &q, const few_rows_input &input, const qkv_problem &problem) {
    with_16_bit_type(input.type, [&](auto element) {
        using T = decltype(element);
        run<T>(q, input, qkv_ending<T>{problem, problem.heads.size / 2});
    });
}
