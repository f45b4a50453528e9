/* Attention's plan: the lists of work that every layer of a step runs from. */
#include "kernels/cuda/attention/online_softmax.cuh"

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
    place(plan.n_claimed, 1);
    place(plan.split_items, n_spans * plan.max_segments);
    place(plan.tiled_items, limits.max_rows * group / MMA_BLOCK_ROWS + n_spans);
    place(plan.arrivals, n_heads);
    place(plan.partial_norms, n_heads * plan.max_segments);
    place(plan.partial_values, n_heads * plan.max_segments * limits.heads.size);
    return plan;
}

/* Lists the items that each(span, index, add) adds, the longest first, by a counting sort on their
 * tiles. The order among equals varies from run to run, and affects no result. */
template <class Each>
static DEVICE void list_items(const batch &batch, Each each, attention_item *items,
                              int32_t *n_items) {
    __shared__ int places[PLAN_THREADS];
    __shared__ int warp_totals[PLAN_THREADS / WARP_LANES];
    auto each_item = [&](auto visit) {
        for (int i = threadIdx.x; i < batch.n_spans; i += PLAN_THREADS) {
            each(batch.spans[i], i, [&](const attention_item &item, int n_tiles) {
                visit(item, atomicAdd(&places[max(0, PLAN_THREADS - n_tiles)], 1));
            });
        }
        __syncthreads();
    };
    places[threadIdx.x] = 0;
    __syncthreads();
    each_item([](const attention_item &, int) {});
    int through = lanes_running_sum(places[threadIdx.x]);
    if (threadIdx.x % WARP_LANES == WARP_LANES - 1) {
        warp_totals[threadIdx.x / WARP_LANES] = through;
    }
    __syncthreads();
    for (unsigned warp = 0; warp < threadIdx.x / WARP_LANES; warp++) {
        through += warp_totals[warp];
    }
    places[threadIdx.x] = through - places[threadIdx.x];
    if (threadIdx.x == PLAN_THREADS - 1) {
        *n_items = through;
    }
    __syncthreads();
    each_item([&](const attention_item &item, int place) { items[place] = item; });
}

/* A span's first segments are joined as far as one block's fair share of all the tiles: a large
 * batch then needs few merges, and a small one still spreads over the card. */
static DEVICE void plan_split(struct heads heads, const batch &batch, int n_blocks,
                              const attention_plan &plan) {
    __shared__ unsigned n_tiles;
    if (threadIdx.x == 0) {
        n_tiles = 0;
        *plan.n_claimed = 0;
    }
    __syncthreads();
    for (int i = threadIdx.x; i < batch.n_spans; i += PLAN_THREADS) {
        span s = batch.spans[i];
        atomicAdd(&n_tiles, s.n_rows == 1 ? s.position / TILE_KEYS + 1 : 0);
    }
    for (int i = threadIdx.x; i < batch.n_spans * heads.n_query; i += PLAN_THREADS) {
        plan.arrivals[i] = 0;
    }
    __syncthreads();
    const float share = ceilf((float)n_tiles * (float)heads.n_kv / (float)n_blocks);
    const int share_keys = (int)fminf(share, INT32_MAX / TILE_KEYS) * TILE_KEYS;
    auto each = [=](span s, int index, auto add) {
        int last = s.n_rows == 1 ? segment_of(s.position) : -1;
        int joined = s.position < share_keys ? last : max(0, segment_of(share_keys) - 1);
        for (int part = max(joined, 0); part <= last; part++) {
            int first_key = part == joined ? 0 : segment_start(part);
            int n_keys = min(segment_start(part + 1), s.position + 1) - first_key;
            add({s, index, part, joined}, divide_up(n_keys, TILE_KEYS));
        }
    };
    list_items(batch, each, plan.split_items, plan.n_split_items);
}

static DEVICE void plan_tiled(struct heads heads, const batch &batch, int block_rows,
                              const attention_plan &plan) {
    const int group = heads.n_query / heads.n_kv;
    auto each = [=](span s, int index, auto add) {
        int n_blocks = s.n_rows > 1 ? divide_up(s.n_rows * group, block_rows) : 0;
        for (int part = 0; part < n_blocks; part++) {
            int position = s.position + part * block_rows / group;
            add({s, index, part, 0}, position / TILE_KEYS + 1);
        }
    };
    list_items(batch, each, plan.tiled_items, plan.n_tiled_items);
}

/* It lets no kernel start early and ends with a fence, so later ones may read the plan without
 * waiting. */
static __global__ void plan_kernel(struct heads heads, batch batch, int n_split_blocks,
                                   int block_rows, attention_plan plan) {
    await_previous_kernel();
    if (blockIdx.x == 0) {
        plan_split(heads, batch, n_split_blocks, plan);
    } else {
        plan_tiled(heads, batch, block_rows, plan);
    }
    __threadfence();
}

void attention_plan_fill(queue &q, struct heads heads, const batch &batch,
                         const attention_plan &plan) {
    launch(q, plan_kernel, {dim3(batch.has_long_spans ? 2 : 1), PLAN_THREADS}, heads, batch,
           q.card.n_multiprocessors * split_blocks_each(heads.size),
           q.card.runs_hopper_code ? HOPPER_BLOCK_ROWS : MMA_BLOCK_ROWS, plan);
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
