/* What goes into the engine and what comes out: token ids and numbers, never text. */
#ifndef GANNET_ENGINE_DECODE_REQUEST_H
#define GANNET_ENGINE_DECODE_REQUEST_H

#include "kernels/ops.h"

enum {
    REQUEST_MAX_BIASES = 1024,
    REQUEST_MAX_BEAMS = 16,
    REQUEST_MAX_STOP_TOKENS = 64,
};

struct adapter;
struct grammar;
struct token_filter;

/* Lets the short requests that the engine makes for beams and for a draft model hand their KV pages
 * on. Zero is none, which is what a client's request has. */
struct kinship {
    uint64_t family; /* its members share full pages even without the prefix cache */
    /* The partial page that ends the request stays cached under the name `leaves`. A request that
     * `resumes` that name takes it over, as far as their tokens agree, or copies it if it `forks`.
     */
    uint64_t leaves;
    uint64_t resumes;
    bool forks;
};

/* Positions in a prompt, or 0, at which later prompts are expected to part from it. A recurrent
 * state is saved at each, and kept fresh by the prompts that resume beyond it. */
struct anchors {
    int system_end;
    int query_end; /* of the user's last message: a template may rewrite the tool calls since */
};

/* The caller has checked it against these limits and the engine's: every id is in the vocabulary,
 * n_prompt and max_tokens are at least 1, and their sum is at most max_context. */
struct request {
    uint64_t id; /* chosen by the caller, never reused */
    const int32_t *prompt;
    int n_prompt;
    /* The prompt's last tokens that a later prompt is not expected to repeat, such as a chat's
     * generation prompt. A recurrent state is saved before them. */
    int n_transient;
    struct anchors anchors;
    int max_tokens;
    int min_tokens;    /* stop tokens are banned until this many have been generated */
    bool score_prompt; /* report the logprob of every prompt token but the first */
    struct sampling sampling;
    float typical_p;        /* 0 is off; see sample_filter */
    bool reports_processed; /* see sample_filter */
    /* To an embedding model. max_tokens is then 1, and the prompt may fill the context. */
    bool is_embedding;
    int n_unpooled; /* of its first tokens, which a mean leaves out; fewer than n_prompt */
    /* Optional; the engine takes a reference. Stop tokens are allowed only where its text may end.
     */
    struct grammar *grammar;
    struct token_filter *filter;     /* optional; the engine copies it */
    const struct token_bias *biases; /* each token at most once */
    int n_biases;
    const int32_t *stop_tokens; /* each at most once; the model's EOS ids only if listed here */
    int n_stop_tokens;
    const char *cache_salt;  /* optional; only requests with equal salts share pages */
    struct adapter *adapter; /* optional LoRA; the engine takes a reference */
    /* Above 1, a beam search, whose best sequence comes out at its end. The request is then greedy,
     * with no penalty, bias, grammar, filter or top logprobs. */
    int n_beams;
    float length_penalty;
    int priority; /* a lower one leaves the queue sooner */
    struct kinship kinship;
};

/* Whether it samples under a token mask. */
static inline bool request_is_masked(const struct request *request) {
    return request->grammar != NULL || request->filter != NULL;
}

static inline bool request_stops_at(const struct request *request, int32_t token) {
    for (int i = 0; i < request->n_stop_tokens; i++) {
        if (request->stop_tokens[i] == token) {
            return true;
        }
    }
    return false;
}

enum event_kind {
    /* A prompt token with its logprob. All come, in order, before the first EVENT_TOKEN. */
    EVENT_PROMPT_TOKEN,
    EVENT_TOKEN,
    EVENT_END, /* no token: only with FINISH_CANCELLED or a failure */
};

enum finish {
    FINISH_NONE,
    FINISH_LENGTH,
    FINISH_STOP_TOKEN,
    FINISH_GRAMMAR, /* this token completes the grammar's text */
    FINISH_CANCELLED,
    FINISH_BAD_LOGITS,      /* they were not finite, or the biases left no token */
    FINISH_GRAMMAR_LIMIT,   /* the grammar passed a limit on work or memory, or left no token */
    FINISH_GRAMMAR_BLOCKED, /* its text cannot end yet, and only stop tokens could go on */
    FINISH_FILTERED,        /* its token filter left no token */
    FINISH_EXPIRED,         /* it waited too long, and never began */
    FINISH_DEVICE_FAULT,
};

/* An accepted request gets exactly one event whose `finish` is not FINISH_NONE: its last. */
struct event {
    uint64_t request_id;
    enum event_kind kind;
    enum finish finish;
    struct sample_result result;
    int n_cached;            /* of the prompt's tokens, those that the prefix cache spared */
    double admitted_seconds; /* when it first left the queue, by system_seconds */
    double *embedding;       /* [hidden], in place of a token; whoever takes the event frees it */
    size_t n_grammar_bytes;  /* what the sequence's own grammar caches take by now */
};

#endif
