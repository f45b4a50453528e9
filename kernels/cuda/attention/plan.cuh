/* Fills attention's plan: the lists of work that every layer of a cache group runs from. */
#ifndef GANNET_KERNELS_CUDA_ATTENTION_PLAN_CUH
#define GANNET_KERNELS_CUDA_ATTENTION_PLAN_CUH

#include "kernels/cuda/attention/online_softmax.cuh"

constexpr int PLAN_THREADS = 256;

/* Span is any type that translate() makes a `span` of. Entries go in the order of the prefixes. */
template <class Span> struct span_list {
    const Span *spans;
    int n_spans;
    bool has_long_spans;
    const shared_prefix *prefixes = nullptr;
    int window = 0; /* that of every layer, if it is known */

    DEVICE int index_of(int entry) const {
        return prefixes != nullptr ? prefixes[entry].span : entry;
    }

    DEVICE span span_of(int entry) const {
        return translate(spans[index_of(entry)]);
    }

    /* The whole segments that an entry has in common with the one before. */
    DEVICE int count_common(int entry) const {
        return prefixes != nullptr && entry < n_spans ? segment_of(prefixes[entry].n_keys) : 0;
    }

    DEVICE int count_shared(int entry) const {
        return max(count_common(entry), count_common(entry + 1));
    }

    /* The first that the decode kernel reads. */
    DEVICE int first_tile(int entry) const {
        const int visible = first_visible_key(span_of(entry).position, window);
        return max(visible, segment_start(count_shared(entry))) / TILE_KEYS;
    }
};

/* Lists the items that each(entry, add) adds, the longest first, by a counting sort on their tiles.
 * The order among equals varies from run to run, and affects no result. */
template <class Item, class Each>
static DEVICE void list_items(int n_entries, Each each, Item *items, int32_t *n_items) {
    __shared__ int places[PLAN_THREADS];
    __shared__ int warp_totals[PLAN_THREADS / WARP_LANES];
    auto each_item = [&](auto visit) {
        for (int entry = threadIdx.x; entry < n_entries; entry += PLAN_THREADS) {
            each(entry, [&](const Item &item, int n_tiles) {
                visit(item, atomicAdd(&places[max(0, PLAN_THREADS - n_tiles)], 1));
            });
        }
        __syncthreads();
    };
    places[threadIdx.x] = 0;
    __syncthreads();
    each_item([](const Item &, int) {});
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
    each_item([&](const Item &item, int place) { items[place] = item; });
}

/* A span's first segments are joined as far as one block's fair share of all the tiles: a large
 * batch then needs few merges, and a small one still spreads over the GPU. The spans that do not
 * fill a last round of the blocks are shared out among them on their own. */
template <class Span>
static DEVICE void plan_decode(struct heads heads, const span_list<Span> &batch, int n_blocks,
                               const attention_plan &plan) {
    constexpr float HEADROOM = 1.3F; /* a block runs this much faster while others idle */
    __shared__ unsigned n_tiles;
    __shared__ int n_decodes;
    if (threadIdx.x == 0) {
        n_tiles = n_decodes = 0;
        *plan.n_decode_claims = 0;
    }
    __syncthreads();
    for (int entry = threadIdx.x; entry < batch.n_spans; entry += PLAN_THREADS) {
        if (const span s = batch.span_of(entry); s.n_rows == 1) {
            atomicAdd(&n_tiles, s.position / TILE_KEYS + 1 - batch.first_tile(entry));
            atomicAdd(&n_decodes, 1);
        }
    }
    for (int i = threadIdx.x; i < batch.n_spans * heads.n_query; i += PLAN_THREADS) {
        plan.arrivals[i] = plan.shared_arrivals[i] = 0;
    }
    __syncthreads();
    const int n_left = n_decodes * heads.n_kv % n_blocks / heads.n_kv;
    const float share = HEADROOM * (float)n_tiles * (float)heads.n_kv / (float)n_blocks;
    const float last_share = share * (float)n_left / (float)max(n_decodes, 1);
    auto each = [&](int entry, auto add) {
        const span s = batch.span_of(entry);
        const int n_shared = batch.count_shared(entry);
        const int first_key = batch.first_tile(entry) * TILE_KEYS;
        const float n_keys = TILE_KEYS * ceilf(entry < n_decodes - n_left ? share : last_share);
        const int first = segment_of(first_key);
        const int last = s.n_rows == 1 ? segment_of(s.position) : -1;
        const int joined = n_shared > 0 ? 0
                           : (float)(s.position - first_key) < n_keys
                               ? last
                               : max(first, segment_of(first_key + (int)n_keys) - 1);
        for (int part = max(joined, first); part <= last; part++) {
            const int start = part == joined ? first_key : segment_start(part);
            const int end = min(segment_start(part + 1), s.position + 1);
            add({s, batch.index_of(entry), part, joined, n_shared},
                divide_up(end - start, TILE_KEYS));
        }
    };
    list_items(batch.n_spans, each, plan.decode_items, plan.n_decode_items);
}

/* The first of the entries that share a segment lists their blocks. Those come before all others,
 * since the decode kernel waits for them. */
template <class Span>
static DEVICE void plan_prefill(struct heads heads, const span_list<Span> &batch, int block_rows,
                                const attention_plan &plan) {
    const int group = heads.n_query / heads.n_kv;
    if (threadIdx.x == 0) {
        *plan.n_prefill_claims = 0;
    }
    auto each = [&](int entry, auto add) {
        const span s = batch.span_of(entry);
        const int n_blocks = s.n_rows > 1 ? divide_up(s.n_rows * group, block_rows) : 0;
        for (int block = 0; block < n_blocks; block++) {
            const int position = s.position + block * block_rows / group;
            add({s, batch.index_of(entry), block, NO_SEGMENT},
                min(position / TILE_KEYS + 1, PLAN_THREADS - 1));
        }
        int end = entry + 1;
        for (int segment = batch.count_common(end) - 1; segment >= batch.count_common(entry);
             segment--) {
            while (batch.count_common(end) > segment) {
                end++;
            }
            const span sharers = {entry, end - entry, 0, s.first_page};
            for (int block = 0; block * block_rows < sharers.n_rows * group; block++) {
                add({sharers, 0, block, segment}, PLAN_THREADS);
            }
        }
    };
    list_items(batch.n_spans, each, plan.prefill_items, plan.n_prefill_items);
}

/* It lets no kernel start early and ends with a fence, so later ones may read the plan without
 * waiting. */
template <class Span>
static __global__ void plan_kernel(struct heads heads, span_list<Span> batch, int n_decode_blocks,
                                   int block_rows, attention_plan plan) {
    await_previous_kernel();
    if (blockIdx.x == 0) {
        plan_decode(heads, batch, n_decode_blocks, plan);
    } else {
        plan_prefill(heads, batch, block_rows, plan);
    }
    __threadfence();
}

/* `is_fp8` affects only the speed. */
template <class Span>
void attention_plan_fill(queue &q, struct heads heads, bool is_fp8, const span_list<Span> &batch,
                         const attention_plan &plan) {
    const bool lists_prefill = batch.has_long_spans || batch.prefixes != nullptr;
    launch(q, plan_kernel<Span>, {dim3(lists_prefill ? 2 : 1), PLAN_THREADS}, heads, batch,
           q.gpu.n_sms * decode_blocks_per_sm(q.gpu, heads.size, is_fp8),
           q.gpu.runs_hopper_code ? wgmma_block_rows(heads.size) : MMA_BLOCK_ROWS, plan);
}

#endif
