/* What goes into the engine and what comes out: token ids and numbers, never text. */
#ifndef GANNET_ENGINE_REQUEST_H
#define GANNET_ENGINE_REQUEST_H

#include "kernels/ops.h"

enum {
    REQUEST_MAX_BIASES = 1024,
    REQUEST_MAX_STOP_TOKENS = 64,
};

struct grammar;

/* The caller has checked it against these limits and the engine's: every id is in the vocabulary,
 * n_prompt and max_tokens are at least 1, and their sum is at most max_context. */
struct request {
    uint64_t id; /* chosen by the caller, never reused */
    const int32_t *prompt;
    int n_prompt;
    int max_tokens;
    int min_tokens;    /* stop tokens are banned until this many have been generated */
    bool score_prompt; /* report the logprob of every prompt token but the first */
    struct sampling sampling;
    float typical_p; /* 0 is off; see sample_filter */
    /* Optional; the engine takes a share. Stop tokens are allowed only where its text may end. */
    struct grammar *grammar;
    const struct token_bias *biases; /* each token at most once */
    int n_biases;
    const int32_t *stop_tokens; /* each at most once; the model's EOS ids only if listed here */
    int n_stop_tokens;
};

enum event_kind {
    EVENT_PROMPT_TOKEN, /* a scored prompt token; all come, in order, before the first EVENT_TOKEN
                         */
    EVENT_TOKEN,
    EVENT_END, /* no token: only with FINISH_CANCELLED or a failure */
};

enum finish {
    FINISH_NONE,
    FINISH_LENGTH,
    FINISH_STOP_TOKEN,
    FINISH_GRAMMAR, /* this token completes the grammar's text */
    FINISH_CANCELLED,
    FINISH_BAD_LOGITS,    /* they were not finite, or the biases left no token */
    FINISH_GRAMMAR_LIMIT, /* the grammar passed a limit on work or memory, or left no token */
    FINISH_DEVICE_FAULT,
};

/* An accepted request gets exactly one event whose `finish` is not FINISH_NONE: its last. */
struct event {
    uint64_t request_id;
    enum event_kind kind;
    enum finish finish;
    struct sample_result result;
};

#endif
