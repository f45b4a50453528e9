/* libgannet_kernels: the gannet server's QKV-bias, attention and sampling kernels, and the
 * sampler's softmax standing alone, for use from any program.
 *
 * Every pointer in an argument struct is device memory on the calling thread's current device, and
 * arrays are dense and row-major. A function checks its arguments, enqueues its kernels on `stream`
 * (a cudaStream_t, or NULL for the default one) and returns without waiting, so it can be captured
 * in a CUDA graph; on each device, enqueue something outside a capture first. It returns NULL on
 * success, or else a static message that names the cause. Values in device memory, such as page
 * numbers and token ids, are not checked. Any thread may call any function.
 *
 * Sums are in FP32. Zero the structs before filling them: a zero or NULL turns an option off,
 * except for scale, gain and the fields of gannet_sample_row. These structs never change; new
 * options come with new functions. */
#ifndef GANNET_KERNELS_H
#define GANNET_KERNELS_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum gannet_type {
    GANNET_FLOAT32 = 0,
    GANNET_FLOAT16 = 1,
    GANNET_BFLOAT16 = 2,
};

/* ---- Softmax ---- */

/* out = softmax(x * scale + masks) along the last axis. Masks combine. A masked element gives 0, or
 * -inf under is_log, and so does every element of a row that is wholly masked. Arrays need only
 * their elements' alignment, and `out` may be `x`. */
struct gannet_softmax_args {
    const void *x;             /* [n_batches, n_heads, n_queries, length] */
    void *out;                 /* likewise */
    const void *additive_mask; /* [n_batches, 1, n_queries, length], of x's type; may hold -inf */
    /* [n_batches, 1, n_queries, (length + 31) / 32]; key k stays if bit k % 32 of word k / 32 is 1
     */
    const uint32_t *bit_mask;
    const int32_t *valid_lengths; /* [n_batches, n_heads, n_queries]; later keys are not read */
    enum gannet_type type;
    int32_t n_batches;
    int32_t n_heads;
    int32_t n_queries;
    int32_t length;
    float scale;       /* 1 / temperature; a negative one gives softmin */
    int32_t is_causal; /* query q reads only the keys up to q + length - n_queries */
    int32_t is_log;
};

const char *gannet_softmax(const struct gannet_softmax_args *args, void *stream);

/* out = softmax(x * scale) along the middle axis, with the same rules. */
struct gannet_softmax_middle_args {
    const void *x; /* [outer, length, inner] */
    void *out;
    enum gannet_type type;
    int32_t outer;
    int32_t length;
    int32_t inner;
    float scale;
    int32_t is_log;
};

const char *gannet_softmax_middle(const struct gannet_softmax_middle_args *args, void *stream);

/* ---- The paged KV cache ----
 *
 * One layer's cache is [pages, K then V, n_kv, GANNET_PAGE_TOKENS, size]. Positions past the end of
 * a sequence may hold anything. In this section and the next, elements are GANNET_FLOAT16 or
 * GANNET_BFLOAT16, and arrays of them are aligned to 16 bytes. */

enum {
    GANNET_PAGE_TOKENS = 64
};

struct gannet_heads {
    int32_t n_query; /* a multiple of n_kv; query head h reads KV head h / (n_query / n_kv) */
    int32_t n_kv;
    int32_t size; /* a multiple of 8, at most 512; 64, 128, 256 and 512 are the fastest */
};

struct gannet_row {
    int32_t token; /* not read */
    int32_t slot;  /* -1 makes the row padding, for which nothing is written */
    int32_t position;
    int32_t page; /* the page that holds this position */
};

/* Writes each row's RoPE table, which serves all layers: gain * (cos, sin) of position * frequency.
 */
struct gannet_rotations_args {
    const struct gannet_row *rows;
    const float *frequencies; /* [head_size / 2] */
    float *rotations;         /* [n_rows, head_size / 2, 2], aligned to 8 bytes */
    int32_t n_rows;
    int32_t head_size;
    float gain;
};

const char *gannet_rotations(const struct gannet_rotations_args *args, void *stream);

/* In one pass over a packed QKV GEMM's output: adds the bias, applies an RMSNorm to each Q and K
 * head, turns their elements i and i + size / 2 by RoPE, writes Q, and appends K and V to the
 * cache. */
struct gannet_qkv_bias_args {
    const struct gannet_row *rows;
    const void *packed;      /* [n_rows, n_query + 2 * n_kv, size]: Q, then K, then V */
    const void *bias;        /* [n_query + 2 * n_kv, size], optional */
    const void *query_scale; /* [size]; the norm is on if this and key_scale are given */
    const void *key_scale;
    const float *rotations; /* from gannet_rotations, optional */
    void *query;            /* [n_rows, n_query, size] */
    void *cache;
    enum gannet_type type;
    struct gannet_heads heads;
    int32_t n_rows;
    float epsilon;
};

const char *gannet_qkv_bias(const struct gannet_qkv_bias_args *args, void *stream);

/* ---- Attention ---- */

/* Consecutive tokens of one sequence: one row for decoding, more for a prompt, none for padding. */
struct gannet_span {
    int32_t first_row;
    int32_t n_rows;
    int32_t position;   /* of its first row */
    int32_t first_page; /* where its sequence's page numbers start in `pages` */
};

struct gannet_batch {
    const struct gannet_span *spans;
    const int32_t *pages;
    void *workspace; /* of gannet_attention_workspace's size, aligned to 256 bytes */
    struct gannet_heads heads;
    int32_t n_spans;
    int32_t n_rows;         /* at least the sum of the spans' */
    int32_t max_context;    /* above every position */
    int32_t has_long_spans; /* 0 promises that no span has more than one row */
};

/* out = softmax(Q K^T / sqrt(size) + masks) V, always causal, over keys that are already in the
 * cache. A row's result has the same bits in any batch and in a span of any length. A row that sees
 * no key gives zeros. */
struct gannet_attention_args {
    const void *query; /* [n_rows, n_query, size] */
    const void *cache;
    void *out; /* as query */
    /* [n_spans, n_mask_heads, mask_stride] by key position, shared by a span's rows; optional */
    const float *additive_mask;
    enum gannet_type type;
    int32_t window;       /* a query sees this many keys, itself included; 0 for all */
    int32_t n_mask_heads; /* 1 or n_query */
    int32_t mask_stride;  /* above every position */
};

/* Reads only the batch's sizes. */
const char *gannet_attention_workspace(const struct gannet_batch *batch, size_t *n_bytes);
/* Fills the workspace from the spans. Any number of layers may then run from it, one at a time,
 * given a batch of the same sizes. */
const char *gannet_attention_plan(const struct gannet_batch *batch, void *stream);
const char *gannet_attention(const struct gannet_batch *batch,
                             const struct gannet_attention_args *args, void *stream);

/* ---- The FP8 cache ----
 *
 * One layer's cache is [pages, K then V, n_kv] runs of GANNET_PAGE_TOKENS * (size + 2) bytes, and
 * the size is a multiple of 16. A run starts with [GANNET_PAGE_TOKENS, size] in E4M3, where
 * elements i and i + 8 of each 16 lie at bytes 2i and 2i + 1. Each token's scale follows in BF16:
 * the least power of two from 2^-22 to 2^7 that brings its head within 448, or NaN if the head is
 * not finite. All other arrays have the arguments' 16-bit type. */

/* As gannet_qkv_bias. `frequencies` is the device array that gave the rotations, or NULL with none.
 * Unless the norm is on, keys are stored less the bias, times RoPE's gain, of each channel whose
 * frequency is under 1 / 4,096, or of every channel without RoPE. Softmax ignores what all keys
 * share. */
const char *gannet_qkv_bias_fp8(const struct gannet_qkv_bias_args *args, const float *frequencies,
                                void *stream);
/* As gannet_attention over the elements times their scales, and from the same plan. */
const char *gannet_attention_fp8(const struct gannet_batch *batch,
                                 const struct gannet_attention_args *args, void *stream);

/* ---- Sampling ---- */

enum {
    GANNET_MAX_TOP_LOGPROBS = 20
};

/* One row's options, applied in this order: penalties, biases, temperature, top-k, top-p, min-p.
 * Ties go to the lowest id. The sample is a function of the seed, the position and the logits. */
struct gannet_sample_row {
    uint64_t seed;
    float repetition_penalty; /* 1 is off; for every token in the history up to `position` */
    float frequency_penalty;  /* for each time that a token stands there from n_prompt on */
    float presence_penalty;   /* once, for the same tokens */
    float temperature;        /* finite; 0 is greedy */
    int32_t top_k;            /* 0 is off */
    float top_p;              /* 1 is off */
    float min_p;              /* from 0, which is off, to 1 */
    int32_t n_top_logprobs;   /* at most GANNET_MAX_TOP_LOGPROBS and the vocabulary's size */
    int32_t slot;             /* the row of the history */
    int32_t position;         /* of the last token there; the sampled one is stored after it */
    int32_t n_prompt;
    int32_t scored_token; /* -1 samples; any other token is only scored */
    int32_t first_bias;
    int32_t n_biases;
};

/* A row names a token at most once. A bias of -inf masks it. */
struct gannet_token_bias {
    int32_t token;
    float bias;
};

/* Logprobs are the log-softmax of the logits as given. */
struct gannet_token_logprob {
    int32_t token;
    float logprob;
};

struct gannet_sample_result {
    struct gannet_token_logprob chosen; /* token -1 if a logit is NaN or +inf, or all are masked */
    struct gannet_token_logprob top[GANNET_MAX_TOP_LOGPROBS];
};

struct gannet_sample_args {
    const float
        *logits; /* [n_rows, vocabulary rounded up to a multiple of 64], aligned to 16 bytes */
    const struct gannet_sample_row *rows;
    const struct gannet_token_bias *biases; /* optional if no row has any */
    int32_t *history;                       /* [slots, history_stride] token ids */
    void *workspace; /* of gannet_sample_workspace's size, aligned to 16 bytes; often none */
    struct gannet_sample_result *results;
    int32_t n_rows; /* at most 65,535 */
    int32_t vocabulary;
    int32_t history_stride;
};

/* Reads only the arguments' sizes. */
const char *gannet_sample_workspace(const struct gannet_sample_args *args, size_t *n_bytes);
const char *gannet_sample(const struct gannet_sample_args *args, void *stream);

#ifdef __cplusplus
}
#endif

#endif
