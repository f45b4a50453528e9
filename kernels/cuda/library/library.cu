/* The functions of include/gannet_kernels.h: each checks its arguments, before any CUDA call, and
 * hands them to a launcher. */
#include <cmath>
#include <initializer_list>
#include <mutex>

#include "kernels/cuda/attention/plan.cuh"
#include "kernels/cuda/library/records.cuh"
#include "kernels/cuda/library/softmax.cuh"
#include "kernels/cuda/rowwise/qkv_kernel.cuh"
#include "kernels/cuda/sample/sample_kernel.cuh"

static_assert((int)GANNET_PAGE_TOKENS == PAGE_TOKENS, "the header promises the cache's layout");

constexpr int VECTOR_ALIGNMENT = 16;
constexpr int WORKSPACE_ALIGNMENT = 256;
constexpr int MAX_LENGTH = 1 << 30;
constexpr int MAX_HEADS = 4096;

struct rule {
    bool holds;
    const char *message;
};

static const char *first_broken(std::initializer_list<rule> rules) {
    for (const rule &r : rules) {
        if (!r.holds) {
            return r.message;
        }
    }
    return nullptr;
}

static bool all_given(std::initializer_list<const void *> pointers) {
    for (const void *pointer : pointers) {
        if (pointer == nullptr) {
            return false;
        }
    }
    return true;
}

static bool all_aligned(size_t alignment, std::initializer_list<const void *> pointers) {
    uintptr_t bits = 0;
    for (const void *pointer : pointers) {
        bits |= (uintptr_t)pointer;
    }
    return bits % alignment == 0;
}

static bool within(int value, int max) {
    return value >= 1 && value <= max;
}

/* Probing waits for the device, which a capture forbids, so each device is probed once. */
static cudaError_t current_gpu(gpu_info *out) {
    constexpr int MAX_DEVICES = 64;
    static std::mutex mutex;
    static gpu_info gpus[MAX_DEVICES];
    int ordinal = 0;
    cudaError_t status = cudaGetDevice(&ordinal);
    if (status != cudaSuccess || ordinal >= MAX_DEVICES) {
        return status != cudaSuccess ? status : cudaErrorInvalidDevice;
    }
    std::lock_guard<std::mutex> lock(mutex);
    *out = gpus[ordinal];
    if (out->n_sms == 0 && (status = gpu_probe(out)) == cudaSuccess) {
        gpus[ordinal] = *out;
    }
    return status;
}

/* Calls `body` with a queue, unless there is already a failure. */
template <class Body> static const char *run(const char *failure, void *stream, Body body) {
    queue q = {(cudaStream_t)stream, {}, failure};
    if (q.failure == nullptr) {
        q.check(current_gpu(&q.gpu));
    }
    if (q.failure == nullptr) {
        body(q);
    }
    return q.failure;
}

static const char *check_softmax(enum gannet_type type, const void *x, const void *out,
                                 const void *mask, float scale, double n_rows, int length) {
    constexpr double MAX_ELEMENTS = 1LL << 36;
    return first_broken({
        {type >= GANNET_FLOAT32 && type <= GANNET_BFLOAT16, "type is not a gannet_type"},
        {all_given({x, out}), "x and out are required"},
        {all_aligned(type == GANNET_FLOAT32 ? 4 : 2, {x, out, mask}),
         "x, out and the mask must be aligned to their elements"},
        {n_rows >= 1 && within(length, MAX_LENGTH), "sizes must be from 1 to 2^30"},
        {n_rows <= MAX_LENGTH && n_rows * length <= MAX_ELEMENTS,
         "a softmax takes at most 2^30 rows and 2^36 elements"},
        {std::isfinite(scale), "scale must be finite"},
    });
}

const char *gannet_softmax(const gannet_softmax_args *a, void *stream) {
    bool is_sized = a->n_batches > 0 && a->n_heads > 0 && a->n_queries > 0;
    double n_rows = is_sized ? (double)a->n_batches * a->n_heads * a->n_queries : 0;
    return run(check_softmax(a->type, a->x, a->out, a->additive_mask, a->scale, n_rows, a->length),
               stream, [&](queue &q) { softmax_rows(q, *a); });
}

const char *gannet_softmax_middle(const gannet_softmax_middle_args *a, void *stream) {
    double n_rows = a->outer > 0 && a->inner > 0 ? (double)a->outer * a->inner : 0;
    return run(check_softmax(a->type, a->x, a->out, nullptr, a->scale, n_rows, a->length), stream,
               [&](queue &q) { softmax_middle(q, *a); });
}

static rule head_size_rule(int size) {
    return {within(size, MAX_HEAD_SIZE) && size % HEAD_SIZE_UNIT == 0,
            "the head size must be a multiple of 8, at most 512"};
}

static rule fp8_size_rule(bool has_fp8_cache, int size) {
    return {!has_fp8_cache || size % FP8_HEAD_SIZE_UNIT == 0,
            "an FP8 cache needs a head size that is a multiple of 16"};
}

static rule head_count_rule(gannet_heads h) {
    return {within(h.n_query, MAX_HEADS) && h.n_kv >= 1 && h.n_query % h.n_kv == 0,
            "the query heads must be a multiple of the KV heads, at most 4,096"};
}

static rule type_rule(enum gannet_type type) {
    return {type == GANNET_FLOAT16 || type == GANNET_BFLOAT16,
            "type must be GANNET_FLOAT16 or GANNET_BFLOAT16"};
}

static heads heads_of(gannet_heads h) {
    return {h.n_query, h.n_kv, h.size};
}

static enum dtype type_of(enum gannet_type type) {
    return type == GANNET_FLOAT16 ? DTYPE_F16 : DTYPE_BF16;
}

static kv_pages pages_of(const void *cache, gannet_heads h, bool is_fp8) {
    const unsigned token_bytes = is_fp8 ? h.size + KEY_SCALE_BYTES : 2 * h.size;
    return {(void *)cache, 2 * h.n_kv * GANNET_PAGE_TOKENS * token_bytes, is_fp8};
}

const char *gannet_rotations(const gannet_rotations_args *a, void *stream) {
    const char *failure = first_broken({
        head_size_rule(a->head_size),
        {within(a->n_rows, INT32_MAX / HEAD_SLICE), "n_rows must be from 1 to 2^24 - 1"},
        {all_given({a->rows, a->frequencies, a->rotations}),
         "rows, frequencies and rotations are required"},
        {all_aligned(sizeof(float2), {a->rotations}), "rotations must be aligned to 8 bytes"},
    });
    return run(failure, stream, [&](queue &q) {
        rotations_launch(q, a->n_rows, a->rows,
                         {a->head_size / 2, a->frequencies, a->gain, a->rotations});
    });
}

static const char *run_qkv_bias(const gannet_qkv_bias_args *a, bool has_fp8_cache,
                                const float *frequencies, void *stream) {
    const char *failure = first_broken({
        type_rule(a->type),
        head_count_rule(a->heads),
        head_size_rule(a->heads.size),
        fp8_size_rule(has_fp8_cache, a->heads.size),
        {!has_fp8_cache || (a->rotations == nullptr) == (frequencies == nullptr),
         "rotations and frequencies go together"},
        {a->n_rows >= 1, "n_rows must be at least 1"},
        {all_given({a->rows, a->packed, a->query, a->cache}),
         "rows, packed, query and cache are required"},
        {(a->query_scale == nullptr) == (a->key_scale == nullptr),
         "query_scale and key_scale go together"},
        {all_aligned(VECTOR_ALIGNMENT,
                     {a->packed, a->bias, a->query_scale, a->key_scale, a->query, a->cache}) &&
             all_aligned(sizeof(float2), {a->rotations}),
         "arrays of elements must be aligned to 16 bytes, and rotations to 8"},
    });
    return run(failure, stream, [&](queue &q) {
        qkv_problem problem = {};
        problem.type = type_of(a->type);
        problem.heads = heads_of(a->heads);
        problem.n_rows = a->n_rows;
        problem.packed = a->packed;
        problem.bias = a->bias;
        problem.query_scale = a->query_scale;
        problem.key_scale = a->key_scale;
        problem.epsilon = a->epsilon;
        problem.rope.n_pairs = a->rotations != nullptr ? a->heads.size / 2 : 0;
        problem.rope.frequencies = frequencies;
        problem.rope.table = (float *)a->rotations;
        problem.query = a->query;
        problem.cache = pages_of(a->cache, a->heads, has_fp8_cache);
        qkv_launch(q, problem, a->rows);
    });
}

const char *gannet_qkv_bias(const gannet_qkv_bias_args *a, void *stream) {
    return run_qkv_bias(a, false, nullptr, stream);
}

const char *gannet_qkv_bias_fp8(const gannet_qkv_bias_args *a, const float *frequencies,
                                void *stream) {
    return run_qkv_bias(a, true, frequencies, stream);
}

static const char *check_batch(const gannet_batch &b, bool needs_arrays) {
    return first_broken({
        head_count_rule(b.heads),
        head_size_rule(b.heads.size),
        {b.n_spans >= 1 && b.n_rows >= 1 && within(b.max_context, MAX_LENGTH),
         "n_spans, n_rows and max_context must be from 1 to 2^30"},
        {((int64_t)b.n_rows + b.n_spans) * b.heads.n_query <= MAX_LENGTH,
         "rows and spans, times the query heads, must be at most 2^30"},
        {!needs_arrays || all_given({b.spans, b.pages, b.workspace}),
         "spans, pages and workspace are required"},
        {!needs_arrays || all_aligned(WORKSPACE_ALIGNMENT, {b.workspace}),
         "the workspace must be aligned to 256 bytes"},
    });
}

/* Planning does not know the cache's type, so there is a plan for each. */
static attention_plan plan_of(const gannet_batch &b, bool has_fp8_cache,
                              size_t *n_bytes = nullptr) {
    const attention_limits limits = {heads_of(b.heads), b.max_context, b.n_rows, b.n_spans};
    arena partials = {b.workspace};
    arena counted = {nullptr};
    attention_plan_place(limits, counted, partials);
    arena lists = partials;
    attention_plan plans[2];
    for (attention_plan &plan : plans) {
        partials = {b.workspace};
        plan = attention_plan_place(limits, lists, partials);
    }
    if (n_bytes != nullptr) {
        *n_bytes = lists.n_bytes;
    }
    return plans[has_fp8_cache];
}

const char *gannet_attention_workspace(const gannet_batch *b, size_t *n_bytes) {
    const char *failure = check_batch(*b, false);
    *n_bytes = 0;
    if (failure == nullptr) {
        plan_of(*b, false, n_bytes);
    }
    return failure;
}

const char *gannet_attention_plan(const gannet_batch *b, void *stream) {
    return run(check_batch(*b, true), stream, [&](queue &q) {
        for (bool is_fp8 : {false, true}) {
            attention_plan_fill<gannet_span>(q, heads_of(b->heads), is_fp8,
                                             {b->spans, b->n_spans, b->has_long_spans != 0},
                                             plan_of(*b, is_fp8));
        }
    });
}

static const char *run_attention(const gannet_batch *b, const gannet_attention_args *a,
                                 bool has_fp8_cache, void *stream) {
    const char *batch_failure = check_batch(*b, true);
    const char *failure = first_broken({
        {batch_failure == nullptr, batch_failure},
        type_rule(a->type),
        fp8_size_rule(has_fp8_cache, b->heads.size),
        {all_given({a->query, a->cache, a->out}), "query, cache and out are required"},
        {all_aligned(VECTOR_ALIGNMENT, {a->query, a->cache, a->out}),
         "query, cache and out must be aligned to 16 bytes"},
        {a->window >= 0, "window must not be negative"},
        {a->additive_mask == nullptr ||
             (a->mask_stride >= 1 && (a->n_mask_heads == 1 || a->n_mask_heads == b->heads.n_query)),
         "an additive mask needs a stride, and 1 head or as many as the query"},
    });
    return run(failure, stream, [&](queue &q) {
        attention_problem problem = {};
        problem.type = type_of(a->type);
        problem.heads = heads_of(b->heads);
        problem.batch.n_rows = b->n_rows;
        problem.batch.n_spans = b->n_spans;
        problem.batch.has_long_spans = b->has_long_spans != 0;
        problem.batch.pages = b->pages;
        problem.plan = plan_of(*b, has_fp8_cache);
        problem.query = a->query;
        problem.cache = pages_of(a->cache, b->heads, has_fp8_cache);
        problem.scale = 1.0F / sqrtf((float)b->heads.size);
        problem.mask.window = a->window;
        problem.mask.bias = a->additive_mask;
        problem.mask.n_bias_heads = a->n_mask_heads;
        problem.mask.bias_stride = a->mask_stride;
        problem.out = a->out;
        attention_run(q, problem);
    });
}

const char *gannet_attention(const gannet_batch *b, const gannet_attention_args *a, void *stream) {
    return run_attention(b, a, false, stream);
}

const char *gannet_attention_fp8(const gannet_batch *b, const gannet_attention_args *a,
                                 void *stream) {
    return run_attention(b, a, true, stream);
}

static const char *check_sample_sizes(const gannet_sample_args &a) {
    constexpr int MAX_GRID_ROWS = 65535;
    return first_broken({
        {within(a.n_rows, MAX_GRID_ROWS), "n_rows must be from 1 to 65,535"},
        {within(a.vocabulary, MAX_LENGTH), "vocabulary must be from 1 to 2^30"},
    });
}

const char *gannet_sample_workspace(const gannet_sample_args *a, size_t *n_bytes) {
    *n_bytes = 0;
    return run(check_sample_sizes(*a), nullptr, [&](queue &q) {
        *n_bytes = sample_workspace_bytes(q.gpu, a->n_rows, a->vocabulary);
    });
}

const char *gannet_sample(const gannet_sample_args *a, void *stream) {
    const char *size_failure = check_sample_sizes(*a);
    const char *failure = first_broken({
        {size_failure == nullptr, size_failure},
        {all_given({a->logits, a->rows, a->history, a->results}) && a->history_stride >= 1,
         "logits, rows, history with its stride, and results are required"},
        {all_aligned(VECTOR_ALIGNMENT, {a->logits, a->workspace}),
         "logits and workspace must be aligned to 16 bytes"},
    });
    return run(failure, stream, [&](queue &q) {
        if (a->workspace == nullptr &&
            sample_workspace_bytes(q.gpu, a->n_rows, a->vocabulary) > 0) {
            q.fail("this vocabulary needs a workspace on this GPU");
            return;
        }
        sample_launch(q, sample_problem<gannet_sample_row, gannet_token_bias, gannet_sample_result>{
                             a->n_rows,
                             a->rows,
                             a->biases,
                             {a->history, a->history_stride},
                             nullptr,
                             nullptr,
                             a->vocabulary,
                             a->logits,
                             (float *)a->workspace,
                             a->results});
    });
}
