/* What the two prefill attention kernels share: a block of query rows, its mask, and its merged
 * segments.
 *
 * A block's rows run over (token, head of the group), so all of them read one KV head. Each warp
 * owns 16 of them. */
#ifndef GANNET_KERNELS_CUDA_ATTENTION_PREFILL_CUH
#define GANNET_KERNELS_CUDA_ATTENTION_PREFILL_CUH

#include "kernels/cuda/attention/fp8_cache.cuh"
#include "kernels/cuda/attention/online_softmax.cuh"

constexpr int WARP_QUERY_ROWS = 16;

/* Under a shared segment the tokens are those of different spans, and all see the whole of it. */
struct query_block {
    prefill_item item;
    int kv_head;
    int group;
    int first_row; /* among the item's (token, head) pairs */
    int n_rows;
    int first_position;
    int last_position;
    int first_page; /* those before it lie behind the window, and may have been freed */
    int first_tile;
    int last_tile;

    DEVICE bool is_shared() const {
        return item.shared_segment != NO_SEGMENT;
    }

    /* Rows past the end repeat the last one, and are not stored. */
    DEVICE int token_of(int row) const {
        return (unsigned)(first_row + min(row, n_rows - 1)) / (unsigned)group;
    }

    DEVICE int head_of(int row) const {
        return kv_head * group + first_row + min(row, n_rows - 1) - token_of(row) * group;
    }

    DEVICE int sharer_of(const attention_problem &p, int row) const {
        return p.batch.prefixes[item.span.first_row + token_of(row)].span;
    }

    /* Which head of the query and of the output a row is. */
    DEVICE int64_t line_of(const attention_problem &p, int row) const {
        const int token = is_shared() ? p.batch.spans[sharer_of(p, row)].first_row
                                      : item.span.first_row + token_of(row);
        return (int64_t)token * p.heads.n_query + head_of(row);
    }

    DEVICE tile_pages pages_of(const attention_problem &p, int tile) const {
        const int32_t *pages = p.batch.pages + item.span.first_page;
        const int last = last_position / PAGE_TOKENS;
        const int n_keys = last_position + 1 - tile * TILE_KEYS;
        return {kv_head,
                {pages[min(max(TILE_PAGES * tile, first_page), last)],
                 pages[min(TILE_PAGES * tile + 1, last)]},
                {TILE_PAGES * tile < first_page ? 0 : n_keys, n_keys - PAGE_TOKENS}};
    }
};

/* `index` counts the plan's items by KV heads. */
DEVICE query_block query_block_at(const attention_problem &p, unsigned index, int block_rows) {
    query_block block;
    const prefill_item &item = block.item = p.plan.prefill_items[index / p.heads.n_kv];
    block.kv_head = index % p.heads.n_kv;
    block.group = p.heads.n_query / p.heads.n_kv;
    block.first_row = item.block * block_rows;
    block.n_rows = min(block_rows, item.span.n_rows * block.group - block.first_row);
    block.first_position = item.span.position + block.token_of(0);
    block.last_position = item.span.position + block.token_of(block.n_rows - 1);
    block.first_page = first_visible_key(block.first_position, p.mask.window) / PAGE_TOKENS;
    if (block.is_shared()) {
        block.first_position = block.last_position = segment_start(item.shared_segment + 1) - 1;
        block.first_page = segment_start(item.shared_segment) / PAGE_TOKENS;
    }
    block.first_tile = block.first_page / TILE_PAGES;
    block.last_tile = block.last_position / TILE_KEYS;
    return block;
}

/* For a thread's two rows, `own_row` and the one 8 below. Most tiles need nothing. */
struct tile_mask {
    const query_block &block;
    int own_row;
    int first_clear; /* tiles */
    int clear_end;
    int positions[2];

    DEVICE tile_mask(const attention_problem &p, const query_block &rows, int row)
        : block(rows), own_row(row) {
        first_clear = divide_up(first_visible_key(block.last_position, p.mask.window), TILE_KEYS);
        clear_end = p.mask.bias == nullptr ? (block.first_position + 1) / TILE_KEYS : 0;
        positions[0] = block.item.span.position + block.token_of(own_row);
        positions[1] = block.item.span.position + block.token_of(own_row + 8);
    }

    DEVICE void apply(const attention_problem &p, float (&scores)[TILE_FRAGMENTS][4],
                      int tile) const {
        if (tile >= first_clear && tile < clear_end) {
            return;
        }
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int head = p.mask.bias != nullptr ? block.head_of(own_row + 8 * half) : 0;
            mask_scores(scores, half, tile * TILE_KEYS,
                        view_of(p.mask, block.item.span_index, head, positions[half]),
                        score_scale(p));
        }
    }
};

/* A warp's segments merged so far. Their values would not fit in registers beside the running ones,
 * so they lie in memory, through which the results leave too. */
template <int D> struct merged_segments {
    static constexpr int WARP_BYTES = WARP_QUERY_ROWS * D * sizeof(float);
    static constexpr int RUN = 8; /* the columns of a fragment */
    static constexpr int N_PASSES = WARP_QUERY_ROWS * D / RUN / WARP_LANES;
    float *memory;
    const unsigned lane = threadIdx.x % WARP_LANES;
    row_state totals[2] = {};
    bool is_empty = true;

    DEVICE merged_segments(char *all, int warp) : memory((float *)(all + warp * WARP_BYTES)) {
    }

    DEVICE float4 &own_fragment(int j) const {
        return ((float4 *)memory)[j * WARP_LANES + lane];
    }

    /* The swizzle keeps a fragment's rows in different banks. */
    DEVICE float *run_at(unsigned row, unsigned j) const {
        return memory + row * D + (j ^ row % 4) * RUN;
    }

    /* Leaves in `values` the merge of all segments up to and with theirs. */
    DEVICE void merge_into(float (&values)[D / RUN][4], const row_state (&states)[2]) {
        merge_factors upper = merge_segment(totals[0], close_segment(states[0]));
        merge_factors lower = merge_segment(totals[1], close_segment(states[1]));
        if (is_empty) {
            return;
        }
#pragma unroll
        for (int j = 0; j < D / RUN; j++) {
            if (D > HEAD_SLICE && j % 11 == 0) {
                __syncwarp(); /* or else so many loads start that the registers run out */
            }
            const float4 total = own_fragment(j);
            values[j][0] = upper.apply(total.x, values[j][0]);
            values[j][1] = upper.apply(total.y, values[j][1]);
            values[j][2] = lower.apply(total.z, values[j][2]);
            values[j][3] = lower.apply(total.w, values[j][3]);
        }
    }

    /* Takes in a finished segment and zeroes its values for the next. */
    DEVICE void add(float (&values)[D / RUN][4], const row_state (&states)[2]) {
        merge_into(values, states);
        is_empty = false;
#pragma unroll
        for (int j = 0; j < D / RUN; j++) {
            own_fragment(j) = {values[j][0], values[j][1], values[j][2], values[j][3]};
            values[j][0] = values[j][1] = values[j][2] = values[j][3] = 0.0F;
        }
    }

    /* Calls visit(pass, whether it is real, its offset, its row's lane, its values) for each of
     * this lane's runs. A row's lane holds its `line`, or -1 for a row past the end. */
    template <class Visit>
    DEVICE void each_run(const attention_problem &p, int first_column, int64_t line,
                         Visit visit) const {
        const unsigned j = lane % (D / RUN);
        const int column = first_column + j * RUN;
#pragma unroll
        for (int pass = 0; pass < N_PASSES; pass++) {
            const unsigned row = (pass * WARP_LANES + lane) / (D / RUN);
            const int holder = row % 8 * QUAD_LANES + row / 8;
            const int64_t own = __shfl_sync(ALL_LANES, line, holder);
            visit(pass, own >= 0 && column < p.heads.size, own * p.heads.size + column, holder,
                  run_at(row, j));
        }
    }

    template <class T>
    DEVICE void store_rows(const attention_problem &p, const query_block &block, int row,
                           int first_column, row_state total) const {
        const int64_t line = row < block.n_rows ? block.line_of(p, row) : -1;
        const float factor = output_factor(p, total, block.head_of(row));
        packed<T, RUN> gates[N_PASSES] = {};
        if (p.gate != nullptr) {
            each_run(p, first_column, line, [&](int pass, bool is_real, int64_t at, auto...) {
                gates[pass] = fetch_gates<T, RUN>(p, is_real ? at : 0);
            });
        }
        each_run(p, first_column, line,
                 [&](int pass, bool is_real, int64_t at, int holder, const float *run) {
                     const float own_factor = __shfl_sync(ALL_LANES, factor, holder);
                     if (is_real) {
                         store_output(p, at, load_floats<RUN>(run), own_factor, gates[pass]);
                     }
                 });
    }

    DEVICE void store_partials(const attention_problem &p, const query_block &block, int row,
                               int first_column, row_state total) const {
        const int span_index = block.sharer_of(p, row);
        const int64_t partial =
            first_partial(p, span_index, block.head_of(row)) + block.item.shared_segment;
        const bool holds_row = lane % QUAD_LANES < 2 && row < block.n_rows;
        if (holds_row && first_column == 0) {
            p.plan.partial_norms[partial] = {total.max, total.sum};
        }
        each_run(p, first_column, holds_row ? partial : -1,
                 [&](int, bool is_real, int64_t at, int, const float *run) {
                     if (is_real) {
                         store_floats(p.plan.partial_values + at, load_floats<RUN>(run));
                     }
                 });
        __syncwarp();
        if (holds_row) {
            asm volatile(
                "red.release.gpu.global.add.u32 [%0], %1;" ::"l"(
                    p.plan.shared_arrivals + span_index * p.heads.n_query + block.head_of(row)),
                "n"(divide_up(D, HEAD_SLICE))
                : "memory");
        }
    }

    /* Takes in the last segment and writes the results. The first two lanes of a quad each answer
     * for one of its rows. */
    template <class T>
    DEVICE void finish(const attention_problem &p, const query_block &block, int own_row,
                       int first_column, float (&values)[D / RUN][4],
                       const row_state (&states)[2]) {
        merge_into(values, states);
        __syncwarp();
#pragma unroll
        for (int k = 0; k < 2 * D / RUN; k++) {
            const float *pair = values[k / 2] + k % 2 * 2;
            ((float2 *)run_at(lane / QUAD_LANES + k % 2 * 8, k / 2))[lane % QUAD_LANES] = {pair[0],
                                                                                           pair[1]};
        }
        __syncwarp();
        const int row = own_row + lane % 2 * 8;
        const row_state total = lane % 2 == 0 ? row_state(totals[0]) : row_state(totals[1]);
        if (block.is_shared()) {
            store_partials(p, block, row, first_column, total);
        } else {
            store_rows<T>(p, block, row, first_column, total);
        }
        __syncwarp();
    }
};

/* Enough blocks for one work each, or with shared segments at least to fill the GPU. */
inline int count_prefill_blocks(const queue &q, const attention_problem &p, int block_rows) {
    const int group = p.heads.n_query / p.heads.n_kv;
    const int n_items =
        p.batch.has_long_spans ? p.batch.n_rows * group / block_rows + p.batch.n_spans : 0;
    return n_items * p.heads.n_kv + (p.batch.prefixes != nullptr ? 2 * q.gpu.n_sms : 0);
}

#endif
