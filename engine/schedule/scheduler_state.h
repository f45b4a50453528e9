/* What the scheduler's two files share: scheduler.c keeps the sequences, and scheduler_plan.c fills
 * the steps. */
#ifndef GANNET_ENGINE_SCHEDULE_SCHEDULER_STATE_H
#define GANNET_ENGINE_SCHEDULE_SCHEDULER_STATE_H

#include "engine/schedule/scheduler.h"
#include "engine/schedule/sequence.h"

TAILQ_HEAD(sequence_list, sequence);

struct scheduler {
    struct step_limits limits;
    struct scheduler_options options;
    int row_budget; /* of the step being planned */
    struct page_pool pool;
    int *free_slots; /* a stack */
    int n_free_slots;

    struct sequence_list waiting;   /* in order of arrival */
    struct sequence_list running;   /* every sequence that holds a slot, in order of admission */
    struct scheduler_counts counts; /* those that nothing else here gives */
    int n_steps_in_flight;
    bool is_checking_guesses;
    void *open_by_id; /* a tsearch tree of those that have not ended */
    uint64_t n_arrivals;
    int n_pages_leaving; /* held only until the steps in flight are committed */

    struct event *events;
    size_t n_events;
    size_t events_capacity;
};

bool scheduler_shares_pages(const struct scheduler *scheduler, const struct sequence *sequence);
/* Offers other sequences the full pages that earlier steps have computed. */
void scheduler_publish_pages(struct scheduler *scheduler, struct sequence *sequence);
void scheduler_stop_planning(struct scheduler *scheduler, struct sequence *sequence,
                             enum sequence_state state);
/* The one exit for a finished, cancelled or preempted sequence. It may free the sequence. */
void scheduler_release_if_unused(struct scheduler *scheduler, struct sequence *sequence);

#endif
