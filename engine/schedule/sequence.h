/* A request's own copy and its progress. Any thread may make one; from scheduler_add on, it is the
 * scheduler's. */
#ifndef GANNET_ENGINE_SCHEDULE_SEQUENCE_H
#define GANNET_ENGINE_SCHEDULE_SEQUENCE_H

#include <sys/queue.h>

#include "engine/decode/guess.h"
#include "engine/decode/guide.h"
#include "engine/decode/request.h"
#include "kvcache/pages.h"

enum sequence_state {
    SEQUENCE_WAITING,
    SEQUENCE_RUNNING,
    /* These two are planned no further, and keep slot and pages for the steps in flight. */
    SEQUENCE_PREEMPTED,
    SEQUENCE_FINISHING,
};

struct sequence {
    struct request request;
    int32_t *tokens; /* the prompt, each token as it is committed, and then any guesses */
    int n_tokens;
    /* The request's biases with its stop tokens banned, for draws before min_tokens. */
    struct token_bias *early_biases;
    int n_early_biases;
    struct guide *guide; /* under a grammar */
    struct guess_record guess;

    enum sequence_state state;
    bool has_ended; /* its last event is out, so results still in flight are dropped */
    double made_seconds;
    uint64_t arrival;
    TAILQ_ENTRY(sequence) link;
    int slot;
    struct page_table table;
    int n_steps_in_flight;
    int n_planned; /* positions in the cache once the steps in flight have run */
    /* Every position from here on wants logits, and none before it. Preemption resets n_planned
     * and not this, so recomputing repeats no result. */
    int next_logit;
    bool was_admitted;
    int n_cached; /* prompt tokens that its first admission found computed */
    /* Its rows in flight may not all count, as they hold guesses or their mask was late. It is
     * planned again once they have been committed. */
    bool is_unsettled;
};

struct sequence *sequence_new(const struct request *request);
/* Starts a new sequence after these tokens, fewer than max_tokens, as if it had generated them. */
void sequence_skip(struct sequence *sequence, const int32_t *tokens, int n_tokens);
/* It holds no pages. */
void sequence_free(struct sequence *sequence);

/* Whether it is one of the request's stop tokens. */
bool sequence_stops_at(const struct sequence *sequence, int32_t token);
/* How many positions a full-length answer computes: the last token is drawn but never read. */
int sequence_count_positions(const struct sequence *sequence);
/* How many rows could be planned now, counting a token whose draw is in flight. */
int sequence_count_pending(const struct sequence *sequence);
/* How many guesses may follow the committed tokens. */
int sequence_count_guessable(const struct sequence *sequence);
/* The biases for the draw that follows `position`. */
const struct token_bias *sequence_biases(const struct sequence *sequence, int position,
                                         int *n_biases);
/* Writes the masks for the draws that follow the committed tokens and each guess. A mask that the
 * deadline cuts short allows nothing, and leaves the sequence unsettled. */
void sequence_fill_masks(struct sequence *sequence, int n_guesses, double deadline_seconds,
                         uint32_t *masks, int n_words);
/* Whether the mask for the draw after the committed tokens was cut short. */
bool sequence_has_late_mask(const struct sequence *sequence);
/* Takes the result for the logits at `position`, and returns the event that it amounts to. */
struct event sequence_accept(struct sequence *sequence, int position,
                             const struct sample_result *result);

#endif
