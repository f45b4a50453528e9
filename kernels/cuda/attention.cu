/* Attention's plan: the lists of work that every layer of a step runs from. */
#include "kernels/cuda/attention_math.cuh"

constexpr int PLAN_THREADS = 256;

attention_plan attention_plan_place(const attention_limits &limits, void *memory) {
    attention_plan plan = {};
    auto place = [&](auto *&array, size_t count) {
        constexpr size_t ALIGNMENT = 256;
        array = reinterpret_cast<decltype(+array)>((uintptr_t)memory + plan.n_bytes);
        plan.n_bytes += round_up(count * sizeof *array, ALIGNMENT);
    };
    size_t n_spans = limits.max_spans;
    size_t n_heads = n_spans * limits.heads.n_query;
    size_t group = limits.heads.n_query / limits.heads.n_kv;
    plan.max_segments = segment_of(limits.max_context - 1) + 1;
    place(plan.n_split_items, 1);
    place(plan.n_tiled_items, 1);
    place(plan.split_items, n_spans * plan.max_segments);
    place(plan.tiled_items, limits.max_rows * group / MMA_BLOCK_ROWS + n_spans);
    place(plan.arrivals, n_heads);
    place(plan.partial_norms, n_heads * plan.max_segments);
    place(plan.partial_values, n_heads * plan.max_segments * limits.heads.size);
    return plan;
}

/* Lists every part of every span, the highest parts first, as those are the longest. The order
 * among equals varies from run to run, and affects no result. */
template <class Count>
static DEVICE void list_items(const batch &batch, Count count_parts, attention_item *items,
                              int32_t *n_items) {
    __shared__ int n_listed;
    __shared__ int max_parts;
    if (threadIdx.x == 0) {
        n_listed = 0;
        max_parts = 0;
    }
    __syncthreads();
    for (int i = threadIdx.x; i < batch.n_spans; i += PLAN_THREADS) {
        atomicMax(&max_parts, count_parts(batch.spans[i]));
    }
    __syncthreads();
    for (int part = max_parts - 1; part >= 0; part--) {
        for (int i = threadIdx.x; i < batch.n_spans; i += PLAN_THREADS) {
            if (part < count_parts(batch.spans[i])) {
                items[atomicAdd(&n_listed, 1)] = {batch.spans[i], i, part};
            }
        }
        __syncthreads();
    }
    if (threadIdx.x == 0) {
        *n_items = n_listed;
    }
}

/* Block 0 plans for the split kernel and block 1 for the tiled one. */
static __global__ void plan_kernel(struct heads heads, batch batch, int block_rows,
                                   attention_plan plan) {
    await_previous_kernel();
    if (blockIdx.x == 0) {
        for (int i = threadIdx.x; i < batch.n_spans * heads.n_query; i += PLAN_THREADS) {
            plan.arrivals[i] = 0;
        }
        auto segments = [](span s) { return s.n_rows == 1 ? segment_of(s.position) + 1 : 0; };
        list_items(batch, segments, plan.split_items, plan.n_split_items);
    } else {
        int group = heads.n_query / heads.n_kv;
        auto blocks = [=](span s) {
            return s.n_rows > 1 ? divide_up(s.n_rows * group, block_rows) : 0;
        };
        list_items(batch, blocks, plan.tiled_items, plan.n_tiled_items);
    }
}

void attention_plan_fill(queue &q, struct heads heads, const batch &batch,
                         const attention_plan &plan) {
    int block_rows = q.card.runs_hopper_code ? HOPPER_BLOCK_ROWS : MMA_BLOCK_ROWS;
    launch(q, plan_kernel, {dim3(batch.has_long_spans ? 2 : 1), PLAN_THREADS}, heads, batch,
           block_rows, plan);
}

void attention_run(queue &q, const attention_problem &problem) {
    const batch &batch = problem.batch;
    if (batch.has_long_spans && q.card.runs_hopper_code) {
        attention_tiled_hopper(q, problem);
    } else if (batch.has_long_spans) {
        attention_tiled_mma(q, problem);
    }
    attention_split(q, problem);
}
