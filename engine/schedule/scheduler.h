/* Decides what each step computes. It has no clock, thread or device, and one thread calls it.
 *
 * A step spends one token budget on decoding sequences, then on their guesses, then on prompt
 * chunks, then on admissions, each oldest first. While any sequence decodes, prompts get at most
 * max_mixed_rows of it.
 *
 * Out of pages, the newest sequence is preempted and later recomputed. The oldest never is, and any
 * one sequence fits the pool, so there is always progress. A step may be planned before earlier
 * ones are committed; pages and slots stay held while any names them. A step that guesses needs
 * the tokens before it and decides those after it, so it is in flight alone.
 *
 * Steps run in order, so a full page may be shared from the step after the one that computes it. */
#ifndef GANNET_ENGINE_SCHEDULE_SCHEDULER_H
#define GANNET_ENGINE_SCHEDULE_SCHEDULER_H

#include <stddef.h>

#include "engine/decode/guess.h"

struct scheduler_counts {
    int n_waiting;
    int n_resuming; /* of those, beams between two rounds */
    int n_running;  /* those that hold a slot */
    int n_pages_held;
    int n_pages_cached;
    int n_pages_free;
    uint64_t n_preemptions;
    uint64_t n_steps;
    uint64_t n_guesses;
    uint64_t n_guesses_kept;
};

/* Zeroed, both are off. */
struct scheduler_options {
    bool caches_prefixes;
    struct guesser guesser;
};

struct scheduler;

/* The pool holds at least max_context tokens. */
struct scheduler *scheduler_new(const struct step_limits *limits, int n_pages,
                                struct scheduler_options options);
/* Drops what is left without events; the device must be done with the steps in flight. */
void scheduler_free(struct scheduler *scheduler);

/* Takes the sequence, which comes from sequence_new. */
void scheduler_add(struct scheduler *scheduler, struct sequence *sequence);
/* Ends the request at once; harmless if it has ended. */
void scheduler_cancel(struct scheduler *scheduler, uint64_t request_id);
void scheduler_end_all(struct scheduler *scheduler, enum finish finish);
/* Ends the requests that were made before this time and have not begun. */
void scheduler_expire(struct scheduler *scheduler, double seconds);

/* Fills the step. False if there is nothing to compute until a commit or a new request. */
bool scheduler_plan(struct scheduler *scheduler, struct step *step);
/* Steps are committed in the order of their planning, with one result for each logit row. */
void scheduler_commit(struct scheduler *scheduler, const struct step *step,
                      const struct sample_result *results);

/* The events since the last call, which last until the next call on the scheduler. */
const struct event *scheduler_take_events(struct scheduler *scheduler, size_t *n_events);
struct scheduler_counts scheduler_counts(const struct scheduler *scheduler);

#endif
