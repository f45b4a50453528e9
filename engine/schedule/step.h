/* One step of the model, as flat data. There is no prefill mode or decode mode: a decode is a span
 * of one token, a prefill chunk is a longer span, and so is a token with its draft tokens. */
#ifndef GANNET_ENGINE_SCHEDULE_STEP_H
#define GANNET_ENGINE_SCHEDULE_STEP_H

#include "engine/decode/request.h"
#include "kvcache/table.h"

/* What no step exceeds. */
struct step_limits {
    int max_context;
    int max_spans; /* also the number of slots */
    int max_rows;
    int max_logit_rows;     /* this and max_rows are at least max_spans */
    int min_prefill_share;  /* in rows: see prefill_share.h */
    int n_states;           /* recurrent ones: 0, or more than max_spans */
    int min_deferring_rows; /* the n_decode_rows from which states are written late, or 0 */
    int max_loras;          /* different adapters; also the number of their slots */
    int max_lora_rank;
};

struct sequence;

/* `tokens` and `table` last until the next call on the scheduler, the rest until the commit. */
struct step_span {
    struct sequence *sequence;
    const struct request *request;
    int slot;
    int lora_slot; /* or NO_ADAPTER */
    int position;
    int n_rows;
    /* This many rows at the span's end want logits. A row before the prompt's last scores the next
     * prompt token; any other samples one. */
    int n_logit_rows;
    int n_draft_tokens; /* its last rows; the sample before each one verifies it */
    /* This many tokens from position 0 came from the prefix cache, and the device's history needs
     * them for penalties. A step has at most max_context of them. */
    int n_recalled;
    const int32_t *tokens; /* [n_rows], or NULL for one token that only the device has seen */
    const struct page_table *table;
    bool is_first; /* nothing before it was computed in this slot */
    bool is_fork;  /* the page of its first row starts as a copy of each group's `copied` */
    const struct token_bias *biases; /* for the rows that sample */
    int n_biases;
    bool is_masked;       /* the rows that sample */
    struct state_run run; /* for recurrent layers; packing sets its first_row */
};

struct step {
    struct step_span *spans; /* room for max_spans */
    int n_spans;
    int n_rows;
    int n_decode_rows; /* with their draft tokens; the rest are prefill */
    int n_logit_rows;
    int n_masks; /* samples under a token mask, which needs every earlier step committed */
};

static inline int step_count_pages(int n_tokens) {
    return (n_tokens - 1) / PAGE_TOKENS + 1;
}

#endif
