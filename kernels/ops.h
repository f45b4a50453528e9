/* The fused ops that a forward pass is made of, and the flat data that they read. A step is a
 * ragged batch over a paged KV cache: one row for each token, with prefill and decode mixed.
 *
 * One thread calls them. Ops enqueue in order and never allocate or wait; a failure shows at the
 * next event_wait (device.h). Structs passed by pointer are host memory, read during the call.
 * Pointers inside them, and bare array arguments, are device memory.
 *
 * Ops are batch-invariant. A row's result depends on that row and its sequence's earlier tokens
 * alone, bit for bit: never on the other rows, their number, or the thread count. Activations are
 * row-major and dense, in the device's `activation_type`. */
#ifndef GANNET_KERNELS_OPS_H
#define GANNET_KERNELS_OPS_H

#include <stdbool.h>
#include <stdint.h>

#include "kernels/experts.h"
#include "kernels/recurrent.h"

enum {
    PAGE_TOKENS = 64,
    MAX_CACHE_GROUPS = 16,
    MAX_TOP_LOGPROBS = 100,
    KV_STEADY_POSITIONS = 4096,
    /* Rows of logits start this many floats apart, or a multiple of it. */
    LOGITS_ALIGNMENT = 64,
    /* Activations are allocated with their row count rounded up to a multiple of this. Ops may
     * read the extra rows, whatever they hold: TMA is slow past the edge of an array. */
    ROW_ALIGNMENT = 256,
    TOKEN_FROM_HISTORY = -1,
    NO_SLOT = -1,
    NO_TOKEN = -1,
    NO_MASK = -1,
    NO_ADAPTER = -1,
    NO_ROW = -1,
    MASK_WORD_BITS = 32,
};

struct device;

/* ---- Weights ---- */

/* x = scale * tokens[token] + positions[position] */
struct embedding_weights {
    struct weight tokens;
    struct weight positions; /* optional */
    float scale;
};

/* Per-layer embeddings: a slice for every layer, [n_layers * width] in all.
 * out = scale * (norm(projection_scale * x * projection^T) + token_scale * tokens[token]), where
 * the norm, whose scale is [width], takes each slice apart. */
struct layer_input_weights {
    struct weight tokens;
    struct weight projection;
    struct norm norm;
    float token_scale;
    float projection_scale;
    float scale;
};

/* Multiplies a query by 1 + beta * ln(1 + floor(position / period)), after RoPE. */
struct query_scaling {
    float beta; /* 0 is off */
    int period;
};

/* What the QKV matrix has after Q. */
enum kv_source {
    KV_PROJECTED,        /* K, then V */
    KV_VALUES_FROM_KEYS, /* K alone: V is K before its norm and RoPE */
    KV_SHARED,           /* nothing: attention reads an earlier layer's cache */
};

struct qkv_weights {
    struct norm norm;     /* optional */
    struct linear linear; /* [qkv_width(), hidden] */
    bool has_gate;        /* each head of Q is followed by a head of gates */
    enum kv_source kv_source;
    /* Optional RMSNorms before RoPE: both or neither, but no key norm without keys. A scale of one
     * head's size norms each head apart, and one of all the heads' size norms them together. */
    struct norm query_norm;
    struct norm key_norm;
    bool norms_values; /* each head of V too, with no scale; only beside per-head QK norms */
    struct query_scaling query_scaling;
};

/* The end of a residual branch, with y = in * matrix^T + bias. */
struct projection_weights {
    struct linear linear;
    struct residual residual;
};

struct mlp_up_weights {
    struct norm norm; /* optional */
    struct linear linear;
    enum activation activation;
};

/* logits = scale * norm(x) * matrix^T, and under a cap then cap * tanh(logits / cap) */
struct head_weights {
    struct norm norm;
    struct weight matrix;
    float scale;
    float cap; /* 0 is off */
};

/* RoPE in the rotate-half (NeoX) layout. For i below n_pairs, elements i and i + n_pairs of a head
 * rotate by position * frequencies[i], in FP32, and are then multiplied by `gain`. Elements from
 * 2 * n_pairs on stay as they are. Any number of layers may share one. */
struct rope {
    int n_pairs;              /* at most half a head */
    const float *frequencies; /* [n_pairs] */
    float gain;
    float *table; /* room for [max_rows, 2 * n_pairs], which plan_rope fills */
};

struct heads {
    int n_query;
    int n_kv; /* divides n_query; query head h reads KV head h / (n_query / n_kv) */
    int size;
};

/* ---- A step ---- */

/* Consecutive tokens of one sequence: a decode, with any draft tokens, or a prefill chunk. A span
 * of no rows is padding. */
struct span {
    int32_t first_row;
    int32_t n_rows;
    int32_t position;   /* of its first row */
    int32_t first_page; /* where its sequence's page table starts in batch.pages */
};

/* One token. Padding has NO_SLOT: it is in no span, changes neither the history nor the cache, and
 * its activations are undefined. */
struct row {
    int32_t token; /* or TOKEN_FROM_HISTORY, for one that `sample` wrote */
    int32_t slot;
    int32_t position;
    int32_t page; /* the page that holds this position */
};

/* A span in a list that puts those with the same first pages side by side. It and the entry before
 * have the same pages for their first n_keys. Unless that is 0, both have one row, at position
 * n_keys or later, and no window hides any of those keys. Attention then takes no bias. */
struct shared_prefix {
    int32_t span;
    int32_t n_keys;
};

/* A step as one cache group sees it: groups have the same tokens, on pages of their own.
 *
 * Of what other spans of its batch write in `qkv`, a span reads only the MAX_DRAFT_TOKENS positions
 * before its own. Under a window, a span never reads the page table's entries before the page of
 * its first visible key, so they need not exist: first_page may be negative.
 *
 * The counts here are baked into a CUDA graph; the arrays' contents are read at each replay. */
struct batch {
    int n_rows;
    int n_spans;
    bool has_long_spans; /* false promises that no span has more than one row */
    const struct row *rows;
    const struct span *spans;
    const int32_t *pages;
    /* Optional: [n_spans], with each span once, so that a back end can read a page once for all
     * that hold it. No result depends on them. */
    const struct shared_prefix *prefixes;
    int max_context; /* above every position, or 0 for the workload's */
    int group;       /* indexes the workload's heads */
    /* For recurrent layers, where a sequence's rows are one run even if they are several spans. If
     * has_long_spans is false, no run has more than 1 + MAX_DRAFT_TOKENS rows. */
    int n_runs;
    const struct state_run *runs;
};

/* Every running sequence's tokens. It lets a sampled token feed the next step, and penalties count
 * it, before the host has seen it. */
struct history {
    int32_t *tokens; /* [slots, stride] */
    int stride;
};

/* One layer's cache, [n_pages, K then V, n_kv] runs of kv_run_bytes(). A run is [PAGE_TOKENS, size]
 * in the device's `kv_type`. Positions past a sequence's end may hold anything, NaN too.
 *
 * In FP8 the size is a multiple of 16, and elements i and i + 8 of each 16 lie at bytes 2i and
 * 2i + 1. After them comes each token's scale in BF16: the least power of two from 2^-22 to 2^7
 * that brings its head within FP8_LARGEST, or NaN if the head is not finite. Widening is thus
 * exact.
 *
 * FP8 keys are also stored less the key bias, times RoPE's gain, of each channel that RoPE turns by
 * under a radian in KV_STEADY_POSITIONS, or of all that it does not turn, unless there is a key
 * norm. Softmax ignores what all keys share, and Qwen2's large biases would take every digit. */
struct kv_layer {
    void *data;
    int n_pages;
    size_t page_stride; /* in bytes: a multiple of 16, and at least kv_page_bytes() */
};

/* Attention is always causal; these hide or weigh keys further. A query that sees no key gives
 * zeros. */
struct attention_mask {
    int window; /* a query sees this many keys, itself included; 0 for all */
    /* Optional, added to the scaled scores, -inf allowed: [n_spans, n_bias_heads, bias_stride],
     * indexed by the key's position and shared by a span's rows. */
    const float *bias;
    int n_bias_heads; /* 1 or n_query */
    int bias_stride;
};

/* What attention does beyond the softmax. Both are optional. */
struct attention_extras {
    /* [n_query], precise: each head's logit of one more key, unscaled, whose value is zero. */
    const struct weight *sinks;
    const void *gate; /* as `qkv` wrote it: the output is multiplied by its sigmoid */
};

/* ---- Sampling ---- */

/* Applied in this order: penalties, mask, biases, temperature, top-k, top-p (over what top-k left),
 * min-p, typical-p, sampling. Tokens rank by value, ties going to the lowest id, and only typical-p
 * can drop the best. */
struct sampling {
    uint64_t seed;
    float repetition_penalty; /* 1 is off; divides positive logits of all tokens so far, multiplies
                                 negative ones */
    float frequency_penalty;  /* subtracted for each time that a token was generated */
    float presence_penalty;   /* subtracted once if it was generated */
    float temperature;        /* 0 is greedy; anything above, however small, is safe */
    int32_t top_k;            /* 0 is off */
    float top_p;              /* 1 is off; a token stays if those ranked above it hold less */
    float min_p;              /* 0 is off */
    int32_t n_top_logprobs;   /* at most MAX_TOP_LOGPROBS, and at most the vocabulary's size */
};

/* Added to one logit; -inf bans the token. A row names a token at most once. */
struct token_bias {
    int32_t token;
    float bias;
};

/* What to do with one row of logits: those that follow `position` of the sequence in `slot`. */
struct sample_row {
    struct sampling sampling;
    int32_t slot;
    int32_t position;
    int32_t n_prompt; /* history from here to `position` counts as generated */
    /* NO_TOKEN samples a token and stores it in the history at position + 1. Any other value is a
     * known next token, which is only scored. */
    int32_t scored_token;
    int32_t first_bias;
    int32_t n_biases;
};

/* A row's options that the server has and the public library does not. */
struct sample_filter {
    int32_t mask; /* which of the batch's, or NO_MASK */
    /* 0 is off. A token stays if those whose surprise lies nearer the entropy hold less. */
    float typical_p;
    /* Position + 1 of the history holds a draft token that later rows read. The sample is only
     * reported, and does not overwrite it. */
    bool verifies_draft;
    /* A sampled token's logprob is its share of what the last stage left. Greedy sampling counts as
     * a temperature of 1 with no truncation. */
    bool reports_processed;
};

/* Logprobs are the log-softmax of the raw logits, but see reports_processed. */
struct token_logprob {
    int32_t token;
    float logprob;
};

struct sample_result {
    /* NO_TOKEN if a logit was NaN or +inf, or no token was allowed. A sampling row then stores
     * token 0 in the history, so that a step already in flight stays in bounds. */
    struct token_logprob chosen;
    struct token_logprob top[MAX_TOP_LOGPROBS]; /* best first; n_top_logprobs are written */
};

struct sample_batch {
    int n_rows;
    const struct sample_row *rows;
    const struct token_bias *biases;
    struct history history;
    const struct sample_filter *filters; /* optional: [n_rows] */
    const uint32_t *masks; /* mask_words() each; bit i % 32 of word i / 32 allows token i */
};

/* ---- The table ---- */

/* Sizes come from the weights, and from the workload given to `reserve` (device.h). A step's
 * plans come before its other ops. */
struct ops {
    /* Lists attention's work for all the layers of a cache group, once a step. */
    void (*plan_attention)(struct device *device, const struct batch *batch);
    /* Fills the table of cosines and sines, once a step, from any group's batch. */
    void (*plan_rope)(struct device *device, const struct batch *batch, const struct rope *rope);
    /* Gives each row of the ops that follow its LoRA adapter, or NO_ADAPTER, until the next call.
     * With NULL, as at first, they run as if no matrix had adapters. */
    void (*plan_adapters)(struct device *device, int n_rows, const int32_t *adapters);

    /* Writes x[n_rows, hidden]. Stores each row's token in the history, or reads it from there. */
    void (*embed)(struct device *device, const struct batch *batch,
                  const struct embedding_weights *weights, const struct history *history, void *x);

    /* Writes out[n_rows, the workload's layer_inputs], from the x that `embed` wrote. */
    void (*embed_layer_inputs)(struct device *device, const struct batch *batch,
                               const struct layer_input_weights *weights,
                               const struct history *history, const void *x, void *out);

    /* Norm, packed GEMM, bias, QK norm and RoPE, unless `rope` is NULL. Writes
     * query[n_rows, n_query * size], and `gate` likewise if there is one. Appends K and V, if
     * there are any, to each row's page. */
    void (*qkv)(struct device *device, const struct batch *batch, const struct qkv_weights *weights,
                const struct rope *rope, const void *x, const struct kv_layer *kv, void *query,
                void *gate);

    /* out[n_rows, n_query * size] = softmax(scale * Q K^T + mask) V, with K and V as stored. The
     * scale is positive. */
    void (*attention)(struct device *device, const struct batch *batch, const void *query,
                      const struct kv_layer *kv, float scale, const struct attention_mask *mask,
                      struct attention_extras extras, void *out);

    /* A Gated DeltaNet layer of the workload's shape, from the norm to the gated output:
     * out[n_rows, n_value_heads * value_size]. It runs once a step for each state_layer. */
    void (*recurrent)(struct device *device, const struct batch *batch,
                      const struct recurrent_weights *weights, const void *x,
                      const struct state_layer *states, void *out);

    /* out[n_rows, the matrix's rows] = in * matrix^T + bias */
    void (*project)(struct device *device, int n_rows, const struct linear *linear, const void *in,
                    void *out);

    /* Adds to x[n_rows, hidden]. */
    void (*project_add)(struct device *device, int n_rows, const struct projection_weights *weights,
                        const void *in, void *x);

    /* out[n_rows, the layer's width] = activation(norm(x) * matrix^T + bias) */
    void (*mlp_up)(struct device *device, int n_rows, const struct mlp_up_weights *weights,
                   const void *x, void *out);

    /* Adds to x[n_rows, hidden]. `dense_in` is dense_down's input, if there is one. `rows` is
     * optional, and lets a back end spare the experts that padding would choose. */
    void (*experts_add)(struct device *device, int n_rows, const struct row *rows,
                        const struct experts_weights *weights, const void *dense_in, void *x);

    /* x[i] *= factors[i], for activations `width` wide; the factors' rows are `stride` apart. */
    void (*multiply)(struct device *device, int n_rows, int width, const void *factors, int stride,
                     void *x);

    /* out[i, :hidden] = norm(x[rows[i]]), or of x[i] if `rows` is NULL, `stride` apart. */
    void (*normalize)(struct device *device, int n_rows, const int32_t *rows,
                      const struct norm *norm, const void *x, void *out, int stride);

    /* out[i] = in[rows[i]], for activations `width` wide. */
    void (*gather)(struct device *device, int n_rows, const int32_t *rows, int width,
                   const void *in, void *out);
    /* out[rows[i]] = in[i], unless that is NO_ROW. No row is named twice. */
    void (*scatter)(struct device *device, int n_rows, const int32_t *rows, int width,
                    const void *in, void *out);

    /* logits[i, :vocabulary] are those of x[rows[i]], or of x[i] if `rows` is NULL. They are FP32,
     * and logits_stride() apart. */
    void (*logits)(struct device *device, int n_rows, const int32_t *rows,
                   const struct head_weights *weights, const void *x, float *logits);

    /* Copies a whole page_stride in each of `n_layers` caches that follow one another from `first`
     * on. Comes before a step's plans. */
    void (*copy_page)(struct device *device, const struct kv_layer *first, int n_layers, int to,
                      int from);

    /* Leaves the logits unchanged. `results` may be pinned memory. */
    void (*sample)(struct device *device, const struct sample_batch *batch, const float *logits,
                   struct sample_result *results);
};

static inline int packed_width(struct heads heads) {
    return (heads.n_query + 2 * heads.n_kv) * heads.size;
}

static inline int qkv_width(struct heads heads, const struct qkv_weights *weights) {
    int n_kv_sides = weights->kv_source == KV_PROJECTED ? 2 : weights->kv_source != KV_SHARED;
    return ((weights->has_gate ? 2 : 1) * heads.n_query + n_kv_sides * heads.n_kv) * heads.size;
}

static inline int logits_stride(int vocabulary) {
    return (vocabulary + LOGITS_ALIGNMENT - 1) / LOGITS_ALIGNMENT * LOGITS_ALIGNMENT;
}

static inline size_t kv_run_bytes(enum dtype type, int head_size) {
    size_t scale_bytes = type == DTYPE_F8 ? sizeof(uint16_t) : 0;
    return PAGE_TOKENS * (head_size * dtype_bytes(type) + scale_bytes);
}

static inline size_t kv_page_bytes(enum dtype type, struct heads heads) {
    return kv_run_bytes(type, heads.size) * 2 * heads.n_kv;
}

static inline int mask_words(int vocabulary) {
    return (vocabulary + MASK_WORD_BITS - 1) / MASK_WORD_BITS;
}

#endif
