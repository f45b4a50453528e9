/* Everything that a token needs before the recurrence: the causal convolution, SiLU, the norms of q
 * and k, and the two gates. A warp owns one head, and a lane four of its channels.
 *
 * One block takes a run's replayed tokens and first rows, which are all that depend on its state,
 * and then writes the new state's inputs; so a lane alone reads and writes its part of a state.
 * Other blocks take the later rows of long runs. Bound by latency, or in prefill by memory. */
#include "kernels/cuda/ptx/mma.cuh"
#include "kernels/cuda/recurrent/recurrent.cuh"

constexpr int N_WARPS = 2;
constexpr int LANE_CHANNELS = RECURRENT_SIZE / WARP_LANES;

constexpr int BLOCK_TOKENS = 16;
static_assert(MAX_DRAFT_TOKENS + SHORT_RUN_ROWS <= BLOCK_TOKENS);

template <class T> struct head_convolver {
    using input = packed<T, LANE_CHANNELS>;
    using gate_pair = packed<T, 2>;
    const recurrent_problem &p;
    const int head;
    /* The block's inputs from -CONVOLUTION_HISTORY on. A lane has a column of its own. */
    input (*window)[WARP_LANES];
    const int lane = threadIdx.x % WARP_LANES;
    const int channel = head * RECURRENT_SIZE + lane * LANE_CHANNELS;
    const int column = p.projected_column(head) + lane * LANE_CHANNELS;
    const int value_head = head - 2 * p.shape.n_key_heads; /* negative for q and k */
    floats<CONVOLUTION_TAPS> taps[LANE_CHANNELS];
    float rate = 0.0F;
    float dt_bias = 0.0F;

    /* Reads only weights. */
    DEVICE head_convolver(const recurrent_problem &problem, int own_head,
                          input (*own_window)[WARP_LANES])
        : p(problem), head(own_head), window(own_window) {
#pragma unroll
        for (int i = 0; i < LANE_CHANNELS; i++) {
            taps[i] = load_floats<CONVOLUTION_TAPS>((const T *)p.convolution +
                                                    (channel + i) * CONVOLUTION_TAPS);
        }
        if (value_head >= 0) {
            rate = expf(p.a_log[value_head]);
            dt_bias = p.dt_bias[value_head];
        }
    }

    DEVICE const input *row_input(int row) const {
        return (const input *)((const T *)p.scratch.projected + (size_t)row * p.projected_width() +
                               column);
    }

    DEVICE gate_pair read_row_gates(int row) const {
        const int group = p.group();
        const int b =
            p.is_grouped ? value_head / group * 2 * group + value_head % group : value_head;
        const uint16_t *all = (const uint16_t *)p.scratch.raw_gates + (size_t)row * p.gates_stride;
        return {{all[b] | (uint32_t)all[b + (p.is_grouped ? group : p.shape.n_value_heads)] << 16}};
    }

    DEVICE input *state_input(int state, int index) const {
        return (input *)(p.inputs_of<T>(state) + index * p.n_channels() + channel);
    }

    DEVICE gate_pair *state_gates(int state, int index) const {
        return (gate_pair *)p.journal_gates_of<T>(state) + index * p.shape.n_value_heads +
               value_head;
    }

    DEVICE input &held(int t) const {
        return window[CONVOLUTION_HISTORY + t][lane];
    }

    DEVICE void fetch(int t, const input *from) const {
        copy_half_chunk(shared_address(&held(t)), from);
    }

    DEVICE void finish_token(int t, size_t token) const {
        constexpr float EPSILON = 1e-6F;
        constexpr float QUERY_SCALE = 0.08838834764831845F; /* 1 / sqrt(RECURRENT_SIZE) */
        floats<LANE_CHANNELS> values = {};
#pragma unroll
        for (int k = 0; k < CONVOLUTION_TAPS * LANE_CHANNELS; k++) {
            const int i = k % LANE_CHANNELS;
            const int tap = k / LANE_CHANNELS;
            values.at[i] = __fmaf_rn(
                taps[i].at[tap], widen(held(t - CONVOLUTION_HISTORY + tap)).at[i], values.at[i]);
        }
        float squares = 0.0F;
#pragma unroll
        for (float &value : values.at) {
            value = __fmul_rn(value, sigmoid(value));
            squares = __fmaf_rn(value, value, squares);
        }
        if (value_head < 0) {
            const float inverse = rsqrtf(__fadd_rn(lanes_sum(squares, WARP_LANES), EPSILON));
            scale_floats(values,
                         head < p.shape.n_key_heads ? __fmul_rn(inverse, QUERY_SCALE) : inverse);
        }
        store_floats(p.scratch.inputs + token * p.n_channels() + channel, values);
    }

    DEVICE void finish_tokens(const state_run &run, int index, int first, int end) const {
#pragma unroll 1
        for (int t = first; t < end; t++) {
            finish_token(t, p.token_of(run, index, t));
        }
    }

    DEVICE void finish_gates(gate_pair raw, size_t token) const {
        constexpr float LINEAR_FROM = 20.0F;
        const floats<2> b_and_a = widen(raw);
        const float step = __fadd_rn(b_and_a.at[1], dt_bias);
        const float softplus = step > LINEAR_FROM ? step : log1pf(expf(step));
        p.scratch.gates[token * p.shape.n_value_heads + value_head] = {
            expf(-__fmul_rn(rate, softplus)), sigmoid(b_and_a.at[0])};
    }

    /* Gives `state` the inputs from before token `first` on, unless it has them there. */
    DEVICE void keep_inputs(const state_run &run, int n_held, int state, int first,
                            int n_journalled) const {
        const bool appends = state == run.from && first == 0;
#pragma unroll 1
        for (int t = appends ? run.n_replayed : first - CONVOLUTION_HISTORY;
             t < first + n_journalled; t++) {
            *state_input(state, t - first + CONVOLUTION_HISTORY) =
                t < n_held ? held(t) : *row_input(run.first_row + t - run.n_replayed);
        }
    }

    /* Lane t has token t's gates. */
    DEVICE void start_run(const state_run &run, int index) const {
        const int n_tokens = run.n_replayed + min(run.n_rows, SHORT_RUN_ROWS);
        const int n_kept = run.n_replayed + run.n_rows - run.n_tentative;
        const bool has_gates = value_head >= 0 && lane < n_tokens;
#pragma unroll 1
        for (int t = -CONVOLUTION_HISTORY; t < run.n_replayed; t++) {
            if (run.from != NO_STATE) {
                fetch(t, state_input(run.from, CONVOLUTION_HISTORY + t));
            } else {
                held(t) = {};
            }
        }
        const int n_early = p.is_settled ? run.n_replayed : 0;
        if (n_early > 0) {
            copies_commit();
            copies_wait<0>();
            finish_tokens(run, index, 0, n_early);
        }
        await_previous_kernel();
#pragma unroll 1
        for (int t = run.n_replayed; t < n_tokens; t++) {
            fetch(t, row_input(run.first_row + t - run.n_replayed));
        }
        copies_commit();
        gate_pair raw = {};
        if (has_gates) {
            raw = lane < run.n_replayed ? *state_gates(run.from, lane)
                                        : read_row_gates(run.first_row + lane - run.n_replayed);
            finish_gates(raw, p.token_of(run, index, lane));
        }
        copies_wait<0>();
        __syncwarp();
        finish_tokens(run, index, n_early, n_tokens);
        if (has_gates && lane >= n_kept) {
            *state_gates(run.to, lane - n_kept) = raw;
        }
        keep_inputs(run, n_tokens, run.to, n_kept, run.n_tentative);
        if (run.saved != NO_STATE) {
            keep_inputs(run, n_tokens, run.saved, run.saved_after, 0);
        }
    }

    /* Those of BLOCK_TOKENS rows that come after their run's first. */
    DEVICE void continue_runs(int first_row) const {
        const row *rows = p.batch.rows;
        const int own = first_row + lane;
        const bool is_later = lane < BLOCK_TOKENS && own >= SHORT_RUN_ROWS &&
                              own < p.batch.n_rows && rows[own].slot != NO_SLOT &&
                              rows[own].slot == rows[own - SHORT_RUN_ROWS].slot;
        const unsigned later = __ballot_sync(ALL_LANES, is_later);
        await_previous_kernel();
        for (int t = -CONVOLUTION_HISTORY; t < BLOCK_TOKENS; t++) {
            fetch(t, row_input(min(max(first_row + t, 0), p.batch.n_rows - 1)));
        }
        copies_commit();
        if (is_later && value_head >= 0) {
            finish_gates(read_row_gates(own), own);
        }
        copies_wait<0>();
#pragma unroll 4
        for (int t = 0; t < BLOCK_TOKENS; t++) {
            if (later >> t & 1) {
                finish_token(t, first_row + t);
            }
        }
    }
};

template <class T>
static __global__ void __launch_bounds__(N_WARPS *WARP_LANES)
    convolve_kernel(const __grid_constant__ recurrent_problem p) {
    __shared__ packed<T, LANE_CHANNELS> windows[N_WARPS][CONVOLUTION_HISTORY + BLOCK_TOKENS]
                                               [WARP_LANES];
    let_next_kernel_start();
    const int head = blockIdx.y * N_WARPS + threadIdx.x / WARP_LANES;
    const int index = blockIdx.x;
    /* It is on its way beside the weights. */
    const state_run run = p.batch.runs[min(index, p.batch.n_runs - 1)];
    if (head < p.n_convolved_heads()) {
        const head_convolver<T> convolver(p, head, windows[threadIdx.x / WARP_LANES]);
        if (index >= p.batch.n_runs) {
            convolver.continue_runs((index - p.batch.n_runs) * BLOCK_TOKENS);
        } else if (run.n_rows > 0) {
            convolver.start_run(run, index);
        }
    }
    await_previous_kernel();
}

void recurrent_convolve(queue &q, const recurrent_problem &problem) {
    const batch &batch = problem.batch;
    const dim3 grid(batch.n_runs +
                        (batch.has_long_spans ? divide_up(batch.n_rows, BLOCK_TOKENS) : 0),
                    divide_up(problem.n_convolved_heads(), N_WARPS));
    with_16_bit_type(problem.type, [&](auto element) {
        launch(q, convolve_kernel<decltype(element)>, {grid, N_WARPS * WARP_LANES}, problem);
    });
}
