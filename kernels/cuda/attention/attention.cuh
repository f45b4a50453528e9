/* Masked attention with grouped heads over pages: planned once a step, run once a layer.
 *
 * A span of one row goes to the split kernel, which spreads its keys over the card; a longer one to
 * a tiled kernel. All keep the order of arithmetic in attention_math.cuh, so a position's result
 * has the same bits either way. */
#ifndef GANNET_KERNELS_CUDA_ATTENTION_ATTENTION_CUH
#define GANNET_KERNELS_CUDA_ATTENTION_ATTENTION_CUH

#include <type_traits>

#include "kernels/cuda/runtime/launch.cuh"

constexpr int MAX_HEAD_SIZE = 128;
constexpr int HEAD_SIZE_UNIT = 8;
constexpr int FP8_HEAD_SIZE_UNIT = 16;

struct attention_limits {
    struct heads heads; /* the size is a multiple of HEAD_SIZE_UNIT, at most MAX_HEAD_SIZE */
    int max_context;
    int max_rows;
    int max_spans;
};

/* Some of a one-row span's segments, or one block of a longer span's query rows.
 *
 * Segments merge from first to last, so one item may take all of them up to `joined`, and merge
 * them as it goes; each later segment is an item of its own. */
struct alignas(16) attention_item {
    struct span span;
    int32_t span_index;
    int32_t part; /* the item's last segment, or its block */
    int32_t joined;
};

struct attention_plan {
    int32_t *n_split_items;
    int32_t *n_tiled_items;
    uint32_t *n_claimed;         /* by the split kernel's blocks; zero between launches */
    attention_item *split_items; /* both lists put the longest work first */
    attention_item *tiled_items;
    int32_t *arrivals;     /* [max_spans, n_query]: segments done; zero between launches */
    float2 *partial_norms; /* [max_spans, n_query, max_segments]: maximum and sum */
    float *partial_values; /* [max_spans, n_query, max_segments, size] */
    int max_segments;
    size_t n_bytes;
};

struct attention_problem {
    enum dtype type;
    struct heads heads;
    struct batch batch; /* its rows are not read */
    attention_plan plan;
    const void *query;
    const void *cache;
    struct attention_mask mask;
    void *out;
    /* True if, since the plan, neither the page tables nor any pages but those of the batch's rows
     * have been written, as ops.h bounds them. The others may then be read while earlier kernels
     * still run. */
    bool has_settled_pages;
    bool has_fp8_cache; /* the head size is then a multiple of FP8_HEAD_SIZE_UNIT */
};

/* Lays a plan out in `memory`, which is 256-byte aligned. With NULL it only gives n_bytes. */
attention_plan attention_plan_place(const attention_limits &limits, void *memory);
void attention_plan_fill(queue &q, struct heads heads, const batch &batch,
                         const attention_plan &plan);
void attention_run(queue &q, const attention_problem &problem);

/* The kernels behind attention_run. A tiled kernel's block of rows counts each head of a group. */
constexpr int MMA_BLOCK_ROWS = 64;
constexpr int HOPPER_BLOCK_ROWS = 128;
void attention_split(queue &q, const attention_problem &problem);
void attention_tiled_mma(queue &q, const attention_problem &problem);
void attention_tiled_hopper(queue &q, const attention_problem &problem);

/* How many blocks of the split kernel an H100's multiprocessor holds, for groups up to 8. */
__host__ __device__ constexpr int split_blocks_each(int head_size) {
    return head_size <= 64 ? 4 : 3;
}

/* Calls `body` with the element type and the head size that the kernels pad to. */
template <class Body> void with_attention_shape(const attention_problem &problem, Body body) {
    with_16_bit_type(problem.type, [&](auto element) {
        if (problem.heads.size <= 64) {
            body(element, std::integral_constant<int, 64>{});
        } else {
            body(element, std::integral_constant<int, MAX_HEAD_SIZE>{});
        }
    });
}

#endif
