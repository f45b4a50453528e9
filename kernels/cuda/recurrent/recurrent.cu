/* The delta rule, token by token in FP32, and the gated norm after it.
 *
 * The columns of S are independent, so a block owns 32 of one head's for one run and keeps them in
 * registers: eight lanes share two columns, with 16 keys each. Tokens stream through shared memory.
 * In decoding it is bound by reading and writing S; in prefill by each warp's issue rate. */
#include "kernels/cuda/recurrent/recurrent.cuh"

#include "kernels/cuda/ptx/mma.cuh"

constexpr int N_THREADS = 128;
constexpr int KEY_LANES = 8;
constexpr int WARP_PAIRS = WARP_LANES / KEY_LANES; /* of columns */
constexpr int LANE_VECTORS = RECURRENT_SIZE / KEY_LANES / 4;
constexpr int BLOCK_COLUMNS = 2 * N_THREADS / KEY_LANES;
constexpr int HEAD_BLOCKS = RECURRENT_SIZE / BLOCK_COLUMNS;
constexpr int STAGE_TOKENS = 8;

struct token_stage {
    float4 query[STAGE_TOKENS][RECURRENT_SIZE / 4];
    float4 key[STAGE_TOKENS][RECURRENT_SIZE / 4];
    float2 value[STAGE_TOKENS][BLOCK_COLUMNS / 2];
    float2 gates[STAGE_TOKENS];
};

/* Neighbouring lanes have the same keys, which halves the passes of a load from shared memory. */
static DEVICE int key_lane() {
    return threadIdx.x % WARP_LANES / WARP_PAIRS;
}

static DEVICE int column_pair() {
    return threadIdx.x / WARP_LANES * WARP_PAIRS + threadIdx.x % WARP_PAIRS;
}

/* Over the key lanes that are a multiple of `first` apart. */
static DEVICE float sum_key_lanes(float term, int first) {
#pragma unroll
    for (int distance = first; distance < KEY_LANES; distance *= 2) {
        term = __fadd_rn(term, __shfl_xor_sync(ALL_LANES, term, distance * WARP_PAIRS));
    }
    return term;
}

static DEVICE void read_keys(floats<4> (&to)[LANE_VECTORS], const float4 *vector) {
#pragma unroll
    for (int j = 0; j < LANE_VECTORS; j++) {
        to[j] = load_floats<4>(&vector[j * KEY_LANES + key_lane()].x);
    }
}

/* A thread's part of S. */
struct state_share {
    floats<4> columns[2][LANE_VECTORS] = {};

    template <class Visit> DEVICE void each_vector(float *block, Visit visit) {
#pragma unroll
        for (int k = 0; k < 2 * LANE_VECTORS; k++) {
            visit(columns[k / LANE_VECTORS][k % LANE_VECTORS],
                  block + 4 * (k * N_THREADS + threadIdx.x));
        }
    }

    DEVICE void load(float *block) {
        each_vector(block, [](floats<4> &own, const float *stored) {
            const float4 loaded = __ldcs((const float4 *)stored);
            own = {loaded.x, loaded.y, loaded.z, loaded.w};
        });
    }

    DEVICE void store(float *block) {
        each_vector(block, [](const floats<4> &own, float *stored) { store_floats(stored, own); });
    }

    /* This lane's terms of vector . column */
    DEVICE float dot(const floats<4> (&vector)[LANE_VECTORS], int column) const {
        float sums[2] = {};
#pragma unroll
        for (int k = 0; k < 4 * LANE_VECTORS; k++) {
            sums[k % 2] =
                __fmaf_rn(vector[k / 4].at[k % 4], columns[column][k / 4].at[k % 4], sums[k % 2]);
        }
        return __fadd_rn(sums[0], sums[1]);
    }

    DEVICE void advance(const token_stage &stage, int t) {
        floats<4> key[LANE_VECTORS];
        read_keys(key, stage.key[t]);
        const float2 value = stage.value[t][column_pair()];
        const auto [decay, beta] = stage.gates[t];
        const float2 recalled = {sum_key_lanes(dot(key, 0), 1), sum_key_lanes(dot(key, 1), 1)};
        const float deltas[2] = {__fmul_rn(beta, __fmaf_rn(-decay, recalled.x, value.x)),
                                 __fmul_rn(beta, __fmaf_rn(-decay, recalled.y, value.y))};
#pragma unroll
        for (int k = 0; k < 2 * 4 * LANE_VECTORS; k++) {
            const int j = k / 8;
            const int i = k / 2 % 4;
            float &element = columns[k % 2][j].at[i];
            element = __fmaf_rn(key[j].at[i], deltas[k % 2], __fmul_rn(element, decay));
        }
    }

    /* Of column key_lane() % 2. */
    DEVICE float output(const token_stage &stage, int t) const {
        floats<4> query[LANE_VECTORS];
        read_keys(query, stage.query[t]);
        const float terms[2] = {dot(query, 0), dot(query, 1)};
        const bool is_odd = key_lane() % 2;
        const float other = __shfl_xor_sync(ALL_LANES, is_odd ? terms[0] : terms[1], WARP_PAIRS);
        return sum_key_lanes(__fadd_rn(is_odd ? terms[1] : terms[0], other), 2);
    }
};

/* Sixteen threads copy each token. Past the run's end they copy nothing. */
static DEVICE void fetch_tokens(const recurrent_problem &p, const state_run &run, int index,
                                int first, token_stage &stage) {
    constexpr int TOKEN_THREADS = N_THREADS / STAGE_TOKENS;
    const int t = threadIdx.x / TOKEN_THREADS;
    const int part = threadIdx.x % TOKEN_THREADS;
    if (first + t < run.n_replayed + run.n_rows) {
        const int head = blockIdx.x / HEAD_BLOCKS;
        const size_t token = p.token_of(run, index, first + t);
        const int keys_start = p.shape.n_key_heads * RECURRENT_SIZE;
        const float *inputs = p.scratch.inputs + token * p.n_channels() + 4 * part;
        const float *query = inputs + head / p.group() * RECURRENT_SIZE;
#pragma unroll
        for (int i = 0; i < RECURRENT_SIZE / 4; i += TOKEN_THREADS) {
            if (first + t >= run.n_replayed) {
                copy_chunk(shared_address(&stage.query[t][i + part]), query + 4 * i, true);
            }
            copy_chunk(shared_address(&stage.key[t][i + part]), query + keys_start + 4 * i, true);
        }
        if (part < BLOCK_COLUMNS / 4) {
            copy_chunk(shared_address(&stage.value[t][2 * part]),
                       inputs + 2 * keys_start + blockIdx.x * BLOCK_COLUMNS, true);
        }
        if (part == TOKEN_THREADS - 1) {
            copy_half_chunk(shared_address(&stage.gates[t]),
                            p.scratch.gates + token * p.shape.n_value_heads + head);
        }
    }
    copies_commit();
}

/* With one stage it takes tokens one at a time, in little code. */
template <class T, int N_STAGES>
static DEVICE void advance_run(const recurrent_problem &p, const state_run &run, int index) {
    __shared__ token_stage stages[N_STAGES];
    state_share share;
    auto block_of = [&](int state) {
        return p.matrices_of(state) + blockIdx.x * BLOCK_COLUMNS * RECURRENT_SIZE;
    };
    if (run.from != NO_STATE) {
        share.load(block_of(run.from));
    }
    await_previous_kernel();
    const int n_tokens = run.n_replayed + run.n_rows;
    const int n_kept = n_tokens - run.n_tentative;
    const int n_saved = run.saved != NO_STATE ? run.saved_after : 0;
    const int width = p.shape.n_value_heads * RECURRENT_SIZE;
    const bool writes = key_lane() < 2;
    T *out = (T *)p.out + (ptrdiff_t)(run.first_row - run.n_replayed) * width +
             blockIdx.x * BLOCK_COLUMNS + column_pair() * 2 + key_lane() % 2;
    if (n_kept == 0 && run.to != run.from) {
        share.store(block_of(run.to));
    }
    for (int i = 0; i < N_STAGES - 1; i++) {
        fetch_tokens(p, run, index, i * STAGE_TOKENS, stages[i]);
    }
#pragma unroll 1
    for (int first = 0, turn = 0; first < n_tokens; first += STAGE_TOKENS, turn++) {
        __syncthreads();
        fetch_tokens(p, run, index, first + (N_STAGES - 1) * STAGE_TOKENS,
                     stages[(turn + N_STAGES - 1) % N_STAGES]);
        copies_wait<N_STAGES - 1>();
        __syncthreads();
        const token_stage &stage = stages[turn % N_STAGES];
        const int end = first + STAGE_TOKENS;
        /* Without branches, one token's output overlaps the next one's update. */
        if (N_STAGES > 1 && first >= run.n_replayed && end < n_kept &&
            (n_saved <= first || n_saved > end)) {
            float outputs[STAGE_TOKENS];
#pragma unroll
            for (int t = 0; t < STAGE_TOKENS; t++) {
                share.advance(stage, t);
                outputs[t] = share.output(stage, t);
            }
            if (writes) {
                T *row = out + (ptrdiff_t)first * width;
#pragma unroll
                for (float output : outputs) {
                    *row = (T)output;
                    row += width;
                }
            }
            continue;
        }
#pragma unroll 1
        for (int t = first; t < min(end, n_tokens); t++) {
            share.advance(stage, t - first);
            if (t >= run.n_replayed) {
                const float output = share.output(stage, t - first);
                if (writes) {
                    out[(ptrdiff_t)t * width] = (T)output;
                }
            }
            if (t + 1 == n_saved) {
                share.store(block_of(run.saved));
            }
            if (t + 1 == n_kept) {
                share.store(block_of(run.to));
            }
        }
    }
    __syncthreads();
}

template <class T>
static __global__ void __launch_bounds__(N_THREADS, 7)
    short_runs_kernel(const __grid_constant__ recurrent_problem p) {
    let_next_kernel_start();
    const state_run run = p.batch.runs[blockIdx.y];
    if (run.n_rows > 0 && run.n_rows <= SHORT_RUN_ROWS) {
        advance_run<T, 1>(p, run, blockIdx.y);
    }
    await_previous_kernel();
}

/* A block takes its columns of every long run in turn, so that the SMs have even shares. */
template <class T>
static __global__ void __launch_bounds__(N_THREADS, 2)
    long_runs_kernel(const __grid_constant__ recurrent_problem p) {
    take_turn();
    for (int first = 0; first < p.batch.n_runs; first += WARP_LANES) {
        const int own = first + threadIdx.x % WARP_LANES;
        unsigned are_long = __ballot_sync(ALL_LANES, own < p.batch.n_runs &&
                                                         p.batch.runs[own].n_rows > SHORT_RUN_ROWS);
        for (; are_long != 0; are_long &= are_long - 1) {
            const int index = first + __ffs(are_long) - 1;
            advance_run<T, 4>(p, state_run(p.batch.runs[index]), index);
        }
    }
}

constexpr int HEAD_LANES = RECURRENT_SIZE / ROW_VECTOR;

/* Sixteen lanes own one head of a row, in place. */
template <class T>
static __global__ void __launch_bounds__(N_THREADS)
    gated_norm_kernel(const __grid_constant__ recurrent_problem p) {
    let_next_kernel_start();
    const int own_head = (blockIdx.y * N_THREADS + threadIdx.x) / HEAD_LANES;
    const int head = min(own_head, p.shape.n_value_heads - 1);
    const int column = threadIdx.x % HEAD_LANES * ROW_VECTOR;
    const auto scales = load_floats<ROW_VECTOR>((const T *)p.output_norm.scale + column);
    const T *z = (const T *)p.scratch.projected + (size_t)blockIdx.x * p.projected_width() +
                 p.projected_column(p.n_convolved_heads() + head) + column;
    T *out =
        (T *)p.out + ((size_t)blockIdx.x * p.shape.n_value_heads + head) * RECURRENT_SIZE + column;
    await_previous_kernel();
    const auto gates = load_floats<ROW_VECTOR>(z);
    auto values = load_floats<ROW_VECTOR>(out);
    float squares = 0.0F;
#pragma unroll
    for (float value : values.at) {
        squares += value * value;
    }
    const float inverse =
        rsqrtf(lanes_sum(squares, HEAD_LANES) / RECURRENT_SIZE + p.output_norm.epsilon);
#pragma unroll
    for (int i = 0; i < ROW_VECTOR; i++) {
        values.at[i] *=
            inverse * (scales.at[i] + p.output_norm.offset) * gates.at[i] * sigmoid(gates.at[i]);
    }
    if (own_head == head) {
        store_floats(out, values);
    }
}

recurrent_scratch recurrent_place(const workload &w, enum dtype type, arena &memory) {
    const recurrent_shape shape = w.recurrent;
    const size_t n_channels = recurrent_channels(shape);
    const size_t n_rows = w.max_rows;
    const size_t n_tokens = n_rows + (size_t)w.max_spans * MAX_DRAFT_TOKENS;
    recurrent_scratch s = {};
    s.first_replayed = w.max_rows;
    memory.place_bytes(s.projected, n_rows * (n_channels + shape.n_value_heads * shape.value_size) *
                                        dtype_bytes(type));
    memory.place_bytes(s.raw_gates, n_rows * recurrent_gates_stride(shape) * dtype_bytes(type));
    memory.place(s.inputs, n_tokens * n_channels);
    memory.place(s.gates, n_tokens * shape.n_value_heads);
    return s;
}

void recurrent_run(queue &q, const recurrent_problem &problem) {
    const int n_heads = problem.shape.n_value_heads;
    recurrent_convolve(q, problem);
    with_16_bit_type(problem.type, [&](auto element) {
        using T = decltype(element);
        launch(q, short_runs_kernel<T>,
               {dim3(n_heads * HEAD_BLOCKS, problem.batch.n_runs), N_THREADS}, problem);
        if (problem.batch.has_long_spans) {
            launch_shape shape = {dim3(n_heads * HEAD_BLOCKS), N_THREADS};
            shape.starts_early = false;
            launch(q, long_runs_kernel<T>, shape, problem);
        }
        launch(q, gated_norm_kernel<T>,
               {dim3(problem.batch.n_rows, divide_up(n_heads * HEAD_LANES, N_THREADS)), N_THREADS},
               problem);
    });
}
