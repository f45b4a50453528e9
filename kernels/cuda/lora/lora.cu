#include "kernels/cuda/lora/lora.cuh"

#include <algorithm>

#include "kernels/cuda/gemm/epilogues.cuh"

constexpr int N_THREADS = 128;
constexpr int TILE_ROWS = NARROW_TILE_ROWS;
constexpr int N_WARPS = N_THREADS / WARP_LANES;
constexpr int QUAD = 4;
constexpr int STEP_RANKS = 16;
constexpr int LANE_RANKS = STEP_RANKS / QUAD;

static int max_tiles(const lora_plan &plan, int n_rows) {
    return max_sorted_tiles(n_rows, plan.n_adapters + 1, TILE_ROWS);
}

lora_plan lora_place(const workload &w, enum dtype type, int max_outputs, arena &memory) {
    const size_t n_rows =
        w.n_adapters > 0 ? round_up<int>(std::max(w.max_rows, w.max_logit_rows), ROW_ALIGNMENT) : 0;
    lora_plan plan = {};
    plan.n_adapters = w.n_adapters;
    plan.rank = w.adapter_rank;
    memory.place(plan.sorted_rows, n_rows);
    memory.place(plan.tiles, n_rows);
    memory.place_bytes(plan.normed, n_rows * w.hidden * dtype_bytes(type));
    memory.place(plan.shrunk, n_rows * MAX_WEIGHT_PARTS * plan.rank);
    memory.place_bytes(plan.sums, n_rows * round_up(max_outputs, UNIT_ROWS) * dtype_bytes(type));
    return plan;
}

/* As attention's plan, it lets no kernel start early, so later ones read it without waiting. */
static __global__ void __launch_bounds__(SORT_THREADS)
    plan_kernel(lora_plan plan, int n_rows, const int32_t *adapters, int n_tiles) {
    await_previous_kernel();
    const sorted_bucket own = bucket_sort(
        n_rows, TILE_ROWS, [&](int row) { return adapters[row] - NO_ADAPTER; },
        [&](int row, int place) { plan.sorted_rows[place] = row; });
    for (int i = 0; i < own.n_items; i += TILE_ROWS) {
        plan.tiles[own.first_tile + i / TILE_ROWS] = {
            (int)threadIdx.x + NO_ADAPTER, own.first_item + i, min(TILE_ROWS, own.n_items - i)};
    }
    for (int i = own.n_all_tiles + threadIdx.x; i < n_tiles; i += SORT_THREADS) {
        plan.tiles[i] = {NO_ADAPTER, 0, 0};
    }
    __threadfence();
}

void lora_plan_fill(queue &q, const lora_plan &plan, int n_rows, const int32_t *adapters) {
    launch(q, plan_kernel, {dim3(1), SORT_THREADS}, plan, n_rows, adapters,
           max_tiles(plan, n_rows));
}

struct expand_problem {
    struct lora lora;
    gemm_stack stack;
    int rank;
    int n_outputs;
    int pair_distance; /* 0 if the loaded rows are in their stored order */
    const float *shrunk;
    const void *sums;
    int sums_stride;
};

/* Divides a quad's values by the power of two that brings them within FP16, and returns that. */
static DEVICE float fit_half(floats<LANE_RANKS> &values) {
    constexpr int MOST_EXPONENT = 14;
    float largest = 1.0F;
#pragma unroll
    for (float value : values.at) {
        largest = fmaxf(largest, fabsf(value));
    }
    constexpr int BIAS = 127;
    const int exponent = (__float_as_int(lanes_max(largest, QUAD)) >> 23) - BIAS;
    const int excess = max(exponent - MOST_EXPONENT, 0);
    scale_floats(values, __int_as_float((BIAS - excess) << 23));
    return __int_as_float((BIAS + excess) << 23);
}

/* A warp's runs of B, as the B operands of its MMAs. Both operands take a step's ranks in the order
 * in which the lanes read them. */
template <class T, int N_RUNS> struct expand_weights {
    const expand_problem &p;
    const T *lane_ranks;
    int rows[N_RUNS]; /* as stored */
    packed<T, LANE_RANKS> step[N_RUNS];

    DEVICE expand_weights(const expand_problem &problem, int adapter, int first_output)
        : p(problem) {
        lane_ranks = (const T *)p.lora.b + (size_t)adapter * p.n_outputs * p.rank +
                     threadIdx.x % QUAD * LANE_RANKS;
#pragma unroll
        for (int run = 0; run < N_RUNS; run++) {
            const int own =
                min(first_output + run * RUN_ROWS + (int)threadIdx.x % WARP_LANES / QUAD,
                    p.n_outputs - 1);
            rows[run] = p.pair_distance > 0 ? original_row(own, p.pair_distance) : own;
        }
    }

    DEVICE void fetch(int first_rank) {
#pragma unroll
        for (int run = 0; run < N_RUNS; run++) {
            step[run] = load_packed<LANE_RANKS>(lane_ranks + rows[run] * p.rank + first_rank);
        }
    }

    /* Adds the fetched ranks' share for the rows of one part. The inputs are FP32, and go in as two
     * 16-bit terms. */
    DEVICE void multiply(floats<2> (&terms)[N_RUNS], floats<LANE_RANKS> inputs, int part) const {
        const float restored = is_half<T> ? fit_half(inputs) : 1.0F;
        const packed<T, LANE_RANKS> high = narrow<T>(inputs);
#pragma unroll
        for (int i = 0; i < LANE_RANKS; i++) {
            inputs.at[i] = __fsub_rn(inputs.at[i], widen(high).at[i]);
        }
        const packed<T, LANE_RANKS> low = narrow<T>(inputs);
        const int first = part > 0 ? p.lora.part_ends[part - 1] : 0;
        const int end = part + 1 < p.lora.n_parts ? p.lora.part_ends[part] : INT32_MAX;
#pragma unroll
        for (int run = 0; run < N_RUNS; run++) {
            const bool is_own = rows[run] >= first && rows[run] < end;
            float both[4] = {};
            mma<T>(both, {high.words[0], low.words[0], high.words[1], low.words[1]},
                   is_own ? step[run].words[0] : 0, is_own ? step[run].words[1] : 0);
#pragma unroll
            for (int i = 0; i < 2; i++) {
                terms[run].at[i] =
                    __fmaf_rn(__fadd_rn(both[i], both[2 + i]), restored, terms[run].at[i]);
            }
        }
    }
};

/* A warp owns a tile's rows by UNITS units of outputs, and a quad of lanes one of the rows. With
 * few rows it is bound by latency, so B is read before the GEMMs have ended, and all else at once
 * after them. */
template <class T, class Epilogue, int UNITS>
static __global__ void __launch_bounds__(N_THREADS, 4)
    expand_kernel(const __grid_constant__ expand_problem p,
                  const __grid_constant__ gemm_epilogue e) {
    constexpr bool FETCHES_LATE = UNITS > 2; /* or the registers run out */
    let_next_kernel_start();
    const stack_tile tile = stack_tile::read(p.stack.tiles + blockIdx.y);
    if (tile.n_rows == 0) {
        return;
    }
    const int quad = threadIdx.x % WARP_LANES / QUAD;
    const int first_output = (blockIdx.x * N_WARPS + threadIdx.x / WARP_LANES) * UNITS * UNIT_ROWS;
    const int row = p.stack.row_of(tile, quad);
    expand_weights<T, 2 * UNITS> weights(p, max(tile.matrix, 0), first_output);
    weights.fetch(0);
    warm_parameter(e);
    await_previous_kernel();

    auto each_unit = [&](auto visit) {
#pragma unroll
        for (int unit = 0; unit < UNITS; unit++) {
            const int output = first_output + unit * UNIT_ROWS + threadIdx.x % QUAD * 2;
            if (quad < tile.n_rows && output < p.n_outputs) {
                visit(unit, output);
            }
        }
    };
    const Epilogue epilogue = {e, p.n_outputs};
    packed<T, 2> sums[UNITS][2];
    typename Epilogue::template operands<2> operands[UNITS];
    each_unit([&](int unit, int output) {
        const T *own = (const T *)p.sums + (size_t)row * p.sums_stride + output;
        sums[unit][0] = load_packed<2>(own);
        sums[unit][1] = load_packed<2>(own + RUN_ROWS);
        if (!FETCHES_LATE) {
            operands[unit] = epilogue.template fetch<2>(row, output);
        }
    });
    const bool adapts = tile.matrix != NO_ADAPTER;
    const float *shrunk =
        p.shrunk + (size_t)row * p.lora.n_parts * p.rank + threadIdx.x % QUAD * LANE_RANKS;
    floats<2> terms[2 * UNITS] = {};
#pragma unroll 1
    for (int first = 0; adapts && first < p.rank; first += STEP_RANKS) {
        if (first > 0) {
            weights.fetch(first);
        }
        floats<LANE_RANKS> next = load_floats<LANE_RANKS>(shrunk + first);
#pragma unroll 1
        for (int part = 0; part < p.lora.n_parts; part++) {
            const floats<LANE_RANKS> inputs = next;
            next = load_floats<LANE_RANKS>(shrunk + min(part + 1, p.lora.n_parts - 1) * p.rank +
                                           first);
            weights.multiply(terms, inputs, part);
        }
    }
    each_unit([&](int unit, int output) {
        floats<2> runs[2] = {widen(sums[unit][0]), widen(sums[unit][1])};
#pragma unroll
        for (int side = 0; side < 2 && adapts; side++) {
            add_floats(runs[side], terms[2 * unit + side]);
        }
        epilogue.store(row, output, runs[0], runs[1],
                       FETCHES_LATE ? epilogue.template fetch<2>(row, output) : operands[unit]);
    });
}

static void expand(queue &q, enum dtype type, const expand_problem &p, const gemm_epilogue &e) {
    with_16_bit_type(type, [&](auto element) {
        using T = decltype(element);
        with_epilogue<T>(e, p.n_outputs, [&](auto chosen) {
            using Epilogue = decltype(chosen);
            /* The gate's matrix is wide, and its epilogue short. */
            constexpr int UNITS = std::is_same_v<Epilogue, gate_epilogue<T>> ? 6 : 2;
            const dim3 grid(divide_up(p.sums_stride, N_WARPS * UNITS * UNIT_ROWS), p.stack.n_tiles);
            launch(q, expand_kernel<T, Epilogue, UNITS>, {grid, N_THREADS}, p, e);
        });
    });
}

void lora_run(queue &q, gemm_problem problem, const struct lora &lora, const lora_plan &plan,
              gemm_context &gemms) {
    const weight &matrix = *problem.matrix;
    if (problem.norm.scale != nullptr &&
        (problem.norm.shift != nullptr || matrix.n_columns > NARROW_MAX_INPUTS)) {
        rows_norm(q, {problem.type, problem.n_rows, matrix.n_columns}, problem.norm, nullptr,
                  problem.in, plan.normed);
        problem.in = plan.normed;
        problem.norm = {};
    }
    const expand_problem p = {lora,
                              {plan.tiles, plan.sorted_rows, max_tiles(plan, problem.n_rows)},
                              plan.rank,
                              matrix.n_rows,
                              interleaves(matrix.pair_distance) ? matrix.pair_distance : 0,
                              plan.shrunk,
                              plan.sums,
                              round_up(matrix.n_rows, UNIT_ROWS)};
    gemm_problem base = problem;
    base.epilogue = {EPILOGUE_STORE, plan.sums, p.sums_stride};
    base.settles_input = !problem.is_narrow;
    gemm_run(q, base, gemms);

    weight a = {};
    a.format = WEIGHT_PLAIN;
    a.parts[0].data = lora.a;
    a.n_parts = 1;
    a.n_rows = lora.n_parts * plan.rank;
    a.n_columns = matrix.n_columns;
    gemm_problem shrink = {problem.type,
                           problem.n_rows,
                           &a,
                           problem.in,
                           problem.norm,
                           nullptr,
                           {EPILOGUE_LOGITS, plan.shrunk, a.n_rows}};
    shrink.is_narrow = true;
    shrink.stack = p.stack;
    shrink.has_settled_input = base.settles_input;
    gemm_run(q, shrink, gemms);
    expand(q, problem.type, p, problem.epilogue);
}
