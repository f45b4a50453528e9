#include "engine/scheduler.h"

#include <search.h>
#include <stdlib.h>
#include <sys/param.h>

#include "base/error.h"
#include "base/memory.h"
#include "engine/sequence.h"

TAILQ_HEAD(sequence_list, sequence);

struct scheduler {
    struct step_limits limits;
    int row_budget; /* of the step being planned */
    struct page_pool pool;
    int *free_slots; /* a stack */
    int n_free_slots;

    /* Both are in order of arrival. */
    struct sequence_list waiting;
    struct sequence_list running; /* every sequence that holds a slot */
    int n_waiting;
    void *open_by_id; /* a tsearch tree of those that have not ended */
    uint64_t n_arrivals;
    uint64_t n_preemptions;
    int n_pages_leaving; /* held only until the steps in flight are committed */

    struct event *events;
    size_t n_events;
    size_t events_capacity;
};

static int compare_ids(const void *left, const void *right) {
    uint64_t a = ((const struct sequence *)left)->request.id;
    uint64_t b = ((const struct sequence *)right)->request.id;
    return (a > b) - (a < b);
}

/* ---- Leaving ---- */

/* Only other preempted sequences can be older, so the search is short. */
static void requeue(struct scheduler *scheduler, struct sequence *sequence) {
    struct sequence *younger = TAILQ_FIRST(&scheduler->waiting);
    while (younger != NULL && younger->arrival < sequence->arrival) {
        younger = TAILQ_NEXT(younger, link);
    }
    if (younger != NULL) {
        TAILQ_INSERT_BEFORE(younger, sequence, link);
    } else {
        TAILQ_INSERT_TAIL(&scheduler->waiting, sequence, link);
    }
    scheduler->n_waiting++;
    sequence->state = SEQUENCE_WAITING;
    sequence->slot = NO_SLOT;
    sequence->n_planned = 0;
}

/* The one exit for a finished, cancelled or preempted sequence. It may free the sequence. */
static void release_if_unused(struct scheduler *scheduler, struct sequence *sequence) {
    if (sequence->state == SEQUENCE_RUNNING || sequence->n_steps_in_flight > 0) {
        return;
    }
    TAILQ_REMOVE(&scheduler->running, sequence, link);
    scheduler->n_pages_leaving -= sequence->table.n_pages;
    page_table_release(&sequence->table, &scheduler->pool);
    scheduler->free_slots[scheduler->n_free_slots++] = sequence->slot;
    if (sequence->has_ended) {
        sequence_free(sequence);
    } else {
        requeue(scheduler, sequence);
    }
}

static void stop_planning(struct scheduler *scheduler, struct sequence *sequence,
                          enum sequence_state state) {
    if (sequence->state == SEQUENCE_RUNNING) {
        scheduler->n_pages_leaving += sequence->table.n_pages;
    }
    sequence->state = state;
}

static void emit(struct scheduler *scheduler, struct sequence *sequence, struct event event) {
    scheduler->events = memory_grow(scheduler->events, &scheduler->events_capacity,
                                    scheduler->n_events + 1, sizeof(event));
    scheduler->events[scheduler->n_events++] = event;
    if (event.finish != FINISH_NONE) {
        sequence->has_ended = true;
        tdelete(sequence, &scheduler->open_by_id, compare_ids);
    }
}

static void end_early(struct scheduler *scheduler, struct sequence *sequence, enum finish finish) {
    struct event event = {
        .request_id = sequence->request.id,
        .kind = EVENT_END,
        .finish = finish,
        .result.chosen.token = NO_TOKEN,
    };
    emit(scheduler, sequence, event);
    if (sequence->state == SEQUENCE_WAITING) {
        TAILQ_REMOVE(&scheduler->waiting, sequence, link);
        scheduler->n_waiting--;
        sequence_free(sequence);
    } else {
        stop_planning(scheduler, sequence, SEQUENCE_FINISHING);
        release_if_unused(scheduler, sequence);
    }
}

/* ---- Planning ---- */

static bool has_room(const struct scheduler *scheduler, const struct step *step) {
    return step->n_rows < scheduler->row_budget &&
           step->n_logit_rows < scheduler->limits.max_logit_rows;
}

/* Gives the sequence as many of its pending rows as the step has room for. */
static void add_span(struct scheduler *scheduler, struct step *step, struct sequence *sequence) {
    int position = sequence->n_planned;
    int end =
        position + MIN(sequence_count_pending(sequence), scheduler->row_budget - step->n_rows);
    end = MIN(end, sequence->next_logit + scheduler->limits.max_logit_rows - step->n_logit_rows);
    struct step_span *span = &step->spans[step->n_spans++];
    *span = (struct step_span){
        .sequence = sequence,
        .request = &sequence->request,
        .slot = sequence->slot,
        .position = position,
        .n_rows = end - position,
        .n_logit_rows = MAX(end - sequence->next_logit, 0),
        .tokens = end <= sequence->n_tokens ? sequence->tokens + position : NULL,
        .pages = sequence->table.pages,
    };
    if (span->n_logit_rows > 0 && end >= sequence->request.n_prompt) {
        span->biases = sequence_biases(sequence, end - 1, &span->n_biases);
        span->is_masked = sequence->request.grammar != NULL;
        step->n_masks += span->is_masked;
    }
    step->n_rows += span->n_rows;
    step->n_logit_rows += span->n_logit_rows;
    sequence->n_planned = end;
    sequence->next_logit += span->n_logit_rows;
    sequence->n_steps_in_flight++;
    if (end == sequence_count_positions(sequence) && !span->is_masked) {
        stop_planning(scheduler, sequence, SEQUENCE_FINISHING);
    }
}

/* Preempts the newest running sequence younger than `needy`, or failing that `needy` itself. */
static void preempt_newest(struct scheduler *scheduler, struct sequence *needy) {
    struct sequence *victim = TAILQ_LAST(&scheduler->running, sequence_list);
    while (victim != needy && victim->state != SEQUENCE_RUNNING) {
        victim = TAILQ_PREV(victim, sequence_list, link);
    }
    scheduler->n_preemptions++;
    stop_planning(scheduler, victim, SEQUENCE_PREEMPTED);
    release_if_unused(scheduler, victim);
}

/* Finds the page for a sequence's next row. False if it was preempted, or must sit this step out
 * until a commit frees pages; `*n_stalled` counts those that already wait for such a page. */
static bool find_page(struct scheduler *scheduler, struct sequence *sequence, int *n_stalled) {
    int n_pages = step_count_pages(sequence->n_planned + 1);
    while (!page_table_reserve(&sequence->table, &scheduler->pool, n_pages)) {
        if (scheduler->n_pages_leaving > *n_stalled) {
            ++*n_stalled;
            return false;
        }
        preempt_newest(scheduler, sequence);
        if (sequence->state != SEQUENCE_RUNNING) {
            return false;
        }
    }
    return true;
}

/* Plans every sequence that has one row pending. False if pages ran short. */
static bool plan_single_rows(struct scheduler *scheduler, struct step *step) {
    bool has_pages = true;
    int n_stalled = 0;
    struct sequence *sequence = TAILQ_FIRST(&scheduler->running);
    while (sequence != NULL) {
        if (sequence->state == SEQUENCE_RUNNING && sequence_count_pending(sequence) == 1) {
            if (find_page(scheduler, sequence, &n_stalled)) {
                add_span(scheduler, step, sequence);
            } else {
                has_pages = false;
            }
        }
        /* One that has preempted itself was the newest, and is now in the other list. */
        sequence = sequence->state == SEQUENCE_WAITING ? NULL : TAILQ_NEXT(sequence, link);
    }
    return has_pages;
}

static void plan_chunks(struct scheduler *scheduler, struct step *step) {
    struct sequence *sequence;
    TAILQ_FOREACH(sequence, &scheduler->running, link) {
        if (sequence->state == SEQUENCE_RUNNING && sequence_count_pending(sequence) > 1 &&
            has_room(scheduler, step)) {
            add_span(scheduler, step, sequence);
        }
    }
}

static bool may_grow(const struct sequence *sequence) {
    return sequence->table.n_pages < step_count_pages(sequence_count_positions(sequence));
}

/* A newcomer takes the pages for all its tokens at once, so that only decoding can run short, and
 * leaves a page for each sequence that may grow, so that it is not preempted straight away. */
static void plan_admissions(struct scheduler *scheduler, struct step *step) {
    int n_spare_pages = 0;
    struct sequence *sequence;
    TAILQ_FOREACH(sequence, &scheduler->running, link) {
        if (sequence->state == SEQUENCE_PREEMPTED) {
            return; /* it is about to be first in line */
        }
        n_spare_pages += sequence->state == SEQUENCE_RUNNING && may_grow(sequence);
    }
    while (scheduler->n_waiting > 0 && scheduler->n_free_slots > 0 && has_room(scheduler, step)) {
        sequence = TAILQ_FIRST(&scheduler->waiting);
        int n_pages = step_count_pages(sequence->n_tokens);
        if (n_pages + n_spare_pages > scheduler->pool.n_free) {
            return;
        }
        REQUIRE(page_table_reserve(&sequence->table, &scheduler->pool, n_pages));
        n_spare_pages += may_grow(sequence);
        TAILQ_REMOVE(&scheduler->waiting, sequence, link);
        scheduler->n_waiting--;
        TAILQ_INSERT_TAIL(&scheduler->running, sequence, link);
        sequence->state = SEQUENCE_RUNNING;
        sequence->slot = scheduler->free_slots[--scheduler->n_free_slots];
        add_span(scheduler, step, sequence);
    }
}

/* ---- The interface ---- */

struct scheduler *scheduler_new(const struct step_limits *limits, int n_pages) {
    REQUIRE(limits->max_rows >= limits->max_spans && limits->max_logit_rows >= limits->max_spans);
    REQUIRE(limits->max_mixed_rows > 0);
    REQUIRE(step_count_pages(limits->max_context) <= n_pages);
    struct scheduler *scheduler = memory_new(1, sizeof(*scheduler));
    scheduler->limits = *limits;
    page_pool_init(&scheduler->pool, n_pages);
    scheduler->free_slots = memory_new(limits->max_spans, sizeof(int));
    for (int slot = limits->max_spans - 1; slot >= 0; slot--) {
        scheduler->free_slots[scheduler->n_free_slots++] = slot;
    }
    TAILQ_INIT(&scheduler->waiting);
    TAILQ_INIT(&scheduler->running);
    return scheduler;
}

void scheduler_free(struct scheduler *scheduler) {
    scheduler_end_all(scheduler, FINISH_CANCELLED);
    struct sequence *next = TAILQ_FIRST(&scheduler->running);
    while (next != NULL) {
        struct sequence *sequence = next;
        next = TAILQ_NEXT(sequence, link);
        sequence->n_steps_in_flight = 0;
        release_if_unused(scheduler, sequence);
    }
    page_pool_free(&scheduler->pool);
    free(scheduler->free_slots);
    free(scheduler->events);
    free(scheduler);
}

void scheduler_add(struct scheduler *scheduler, struct sequence *sequence) {
    REQUIRE(sequence_count_positions(sequence) < scheduler->limits.max_context);
    struct sequence **entry = tsearch(sequence, &scheduler->open_by_id, compare_ids);
    REQUIRE(entry != NULL && *entry == sequence);
    sequence->arrival = scheduler->n_arrivals++;
    TAILQ_INSERT_TAIL(&scheduler->waiting, sequence, link);
    scheduler->n_waiting++;
}

void scheduler_cancel(struct scheduler *scheduler, uint64_t request_id) {
    struct sequence key = {.request.id = request_id};
    struct sequence **entry = tfind(&key, &scheduler->open_by_id, compare_ids);
    if (entry != NULL) {
        end_early(scheduler, *entry, FINISH_CANCELLED);
    }
}

void scheduler_end_all(struct scheduler *scheduler, enum finish finish) {
    /* A node of the tree starts with the pointer to its item. */
    while (scheduler->open_by_id != NULL) {
        end_early(scheduler, *(struct sequence **)scheduler->open_by_id, finish);
    }
}

bool scheduler_plan(struct scheduler *scheduler, struct step *step) {
    *step = (struct step){.spans = step->spans};
    scheduler->row_budget = scheduler->limits.max_rows;
    bool has_pages = plan_single_rows(scheduler, step);
    if (step->n_rows > 0) {
        scheduler->row_budget =
            MIN(scheduler->row_budget, step->n_rows + scheduler->limits.max_mixed_rows);
    }
    plan_chunks(scheduler, step);
    if (has_pages) {
        plan_admissions(scheduler, step);
    }
    return step->n_spans > 0;
}

void scheduler_commit(struct scheduler *scheduler, const struct step *step,
                      const struct sample_result *results) {
    for (int i = 0; i < step->n_spans; i++) {
        const struct step_span *span = &step->spans[i];
        struct sequence *sequence = span->sequence;
        int first_position = span->position + span->n_rows - span->n_logit_rows;
        int n_results = span->n_logit_rows - sequence->is_unsettled;
        for (int row = 0; row < n_results && !sequence->has_ended; row++) {
            emit(scheduler, sequence,
                 sequence_accept(sequence, first_position + row, &results[row]));
        }
        results += span->n_logit_rows;
        if (sequence->is_unsettled) {
            sequence->n_planned = sequence->next_logit = sequence->n_tokens - 1;
            sequence->is_unsettled = false;
        }
        if (sequence->has_ended) {
            stop_planning(scheduler, sequence, SEQUENCE_FINISHING);
        }
        sequence->n_steps_in_flight--;
        release_if_unused(scheduler, sequence);
    }
}

const struct event *scheduler_take_events(struct scheduler *scheduler, size_t *n_events) {
    *n_events = scheduler->n_events;
    scheduler->n_events = 0;
    return scheduler->events;
}

struct scheduler_counts scheduler_counts(const struct scheduler *scheduler) {
    return (struct scheduler_counts){
        .n_waiting = scheduler->n_waiting,
        .n_running = scheduler->limits.max_spans - scheduler->n_free_slots,
        .n_pages_held = scheduler->pool.n_pages - scheduler->pool.n_free,
        .n_preemptions = scheduler->n_preemptions,
    };
}
