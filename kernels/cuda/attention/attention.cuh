/* Causal grouped-query attention over a paged KV cache: planned once a step, run once a layer.
 *
 * A span of one row goes to the decode kernel, which spreads its keys over the GPU (split-KV); a
 * longer one to a FlashAttention-style prefill kernel. That also takes the segments that several
 * one-row spans share, with their queries as the rows of one tile (cascade attention), and leaves
 * the merge to the decode kernel. All keep the order of arithmetic in online_softmax.cuh, so a
 * position's result has the same bits any way. */
#ifndef GANNET_KERNELS_CUDA_ATTENTION_ATTENTION_CUH
#define GANNET_KERNELS_CUDA_ATTENTION_ATTENTION_CUH

#include <type_traits>

#include "kernels/cuda/runtime/arena.cuh"

constexpr int MAX_HEAD_SIZE = 512;
/* The kernels take a wider head in slices of this many columns. */
constexpr int HEAD_SLICE = 128;
constexpr int TILE_KEYS = 128;
constexpr int MIN_SEGMENT_KEYS = 256; /* see online_softmax.cuh */
constexpr int TILE_PAGES = TILE_KEYS / PAGE_TOKENS;
constexpr int HEAD_SIZE_UNIT = 8;
constexpr int FP8_HEAD_SIZE_UNIT = 16;

struct kv_pages {
    void *data;
    unsigned page_stride; /* in bytes */
    bool is_fp8;          /* the head size is then a multiple of FP8_HEAD_SIZE_UNIT */
};

struct attention_limits {
    struct heads heads; /* the size is a multiple of HEAD_SIZE_UNIT, at most MAX_HEAD_SIZE */
    int max_context;
    int max_rows;
    int max_spans;
};

/* Some of a one-row span's segments. They merge from first to last, so one item may take all of
 * them up to `joined`, and merge them as it goes; each later segment is an item of its own. */
struct alignas(16) decode_item {
    struct span span;
    int32_t span_index;
    int32_t part; /* its last segment */
    int32_t joined;
    int32_t n_shared; /* the span's first segments, which the prefill kernel takes */
};

constexpr int NO_SEGMENT = -1;

/* One block of a longer span's query rows, or of those that share a segment. In that case the
 * span's rows are entries of the batch's prefixes. */
struct alignas(16) prefill_item {
    struct span span;
    int32_t span_index;
    int32_t block;
    int32_t shared_segment; /* or NO_SEGMENT */
};

struct attention_plan {
    int32_t *n_decode_items;
    int32_t *n_prefill_items;
    decode_item *decode_items;   /* the longest first */
    prefill_item *prefill_items; /* likewise, but after those of shared segments */
    /* These four are zero between launches. */
    uint32_t *n_decode_claims;
    uint32_t *n_prefill_claims;
    int32_t *arrivals;        /* [max_spans, n_query]: the decode kernel's parts that are done */
    int32_t *shared_arrivals; /* likewise: slices of shared segments */
    float2 *partial_norms;    /* [max_spans, n_query, max_segments]: maximum and sum */
    float *partial_values;    /* [max_spans, n_query, max_segments, size] */
    /* WIDE_MERGED_BYTES for each block of the wgmma kernel, whose shared memory a wide head fills.
     */
    char *wide_merged;
    int max_segments;
};

struct attention_problem {
    enum dtype type;
    struct heads heads;
    struct batch batch; /* its rows are not read, nor without prefixes its spans */
    attention_plan plan;
    const void *query;
    kv_pages cache;
    float scale;
    struct attention_mask mask;
    void *out;
    /* True if, since the plan, neither the page tables nor any pages but those of the batch's rows
     * have been written, as ops.h bounds them. The others may then be read while earlier kernels
     * still run. */
    bool has_settled_pages;
    const float *sinks; /* these two are optional, as in attention_extras */
    const void *gate;
};

/* The partial results are of use only within a launch, so several plans may share their memory. */
attention_plan attention_plan_place(const attention_limits &limits, arena &lists, arena &partials);
void attention_run(queue &q, const attention_problem &problem);

/* The kernels behind attention_run. A prefill kernel's block of rows counts each head of a group.
 */
constexpr int MMA_BLOCK_ROWS = 64;

__host__ __device__ constexpr int wgmma_block_rows(int head_size) {
    return head_size <= 64 ? 192 : head_size <= 2 * HEAD_SLICE ? 128 : 64;
}

constexpr int MAX_WGMMA_BLOCKS = 132;
constexpr int WIDE_MERGED_BYTES = 128 * 1024;

void attention_decode(queue &q, const attention_problem &problem);
void attention_prefill_mma(queue &q, const attention_problem &problem);
void attention_prefill_wgmma(queue &q, const attention_problem &problem);

__host__ __device__ inline bool needs_prefill_kernel(const batch &batch) {
    return batch.has_long_spans || batch.prefixes != nullptr;
}

/* One block of the decode kernel keeps up with an SM's share of the bandwidth, unless its tiles
 * have few bytes. */
constexpr int most_decode_blocks(int head_size, bool is_fp8) {
    return head_size <= (is_fp8 ? HEAD_SLICE : HEAD_SLICE / 2) ? 2 : 1;
}

inline int decode_blocks_per_sm(const gpu_info &gpu, int head_size, bool is_fp8) {
    constexpr int BYTES_FOR_TWO = 128 * 1024;
    return gpu.max_shared_bytes < BYTES_FOR_TWO ? 1 : most_decode_blocks(head_size, is_fp8);
}

/* A head as the kernels pad it: SLICES slices of D columns. */
template <int COLUMNS, int N_SLICES> struct head_shape {
    static constexpr int D = COLUMNS;
    static constexpr int SLICES = N_SLICES;
    static constexpr int SIZE = D * SLICES;
};

/* Calls `body` with the element type and the head_shape. */
template <class Body> void with_attention_shape(const attention_problem &problem, Body body) {
    with_16_bit_type(problem.type, [&](auto element) {
        if (problem.heads.size <= 64) {
            body(element, head_shape<64, 1>{});
        } else if (problem.heads.size <= HEAD_SLICE) {
            body(element, head_shape<HEAD_SLICE, 1>{});
        } else if (problem.heads.size <= 2 * HEAD_SLICE) {
            body(element, head_shape<HEAD_SLICE, 2>{});
        } else {
            body(element, head_shape<HEAD_SLICE, MAX_HEAD_SIZE / HEAD_SLICE>{});
        }
    });
}

#endif
