#include "engine/schedule/scheduler.h"

#include <search.h>
#include <stdlib.h>
#include <sys/param.h>

#include "base/error.h"
#include "base/memory.h"
#include "engine/schedule/scheduler_state.h"

static int compare_ids(const void *left, const void *right) {
    uint64_t a = ((const struct sequence *)left)->request.id;
    uint64_t b = ((const struct sequence *)right)->request.id;
    return (a > b) - (a < b);
}

/* ---- Leaving ---- */

bool scheduler_shares_pages(const struct scheduler *scheduler, const struct sequence *sequence) {
    return scheduler->options.caches_prefixes || sequence->request.kinship.family != 0;
}

static int count_computed(const struct sequence *sequence) {
    return MIN(sequence->n_planned, sequence->n_tokens);
}

void scheduler_publish_pages(struct scheduler *scheduler, struct sequence *sequence) {
    if (scheduler_shares_pages(scheduler, sequence) && !sequence->is_unsettled) {
        page_table_publish(&sequence->table, &scheduler->pool, count_computed(sequence));
    }
}

/* Only other preempted or resuming sequences can be older, so it passes no newcomer. */
static void requeue(struct scheduler *scheduler, struct sequence *sequence) {
    struct sequence *younger = TAILQ_FIRST(&scheduler->waiting);
    while (younger != NULL && younger->arrival <= sequence->arrival) {
        younger = TAILQ_NEXT(younger, link);
    }
    if (younger != NULL) {
        TAILQ_INSERT_BEFORE(younger, sequence, link);
    } else {
        TAILQ_INSERT_TAIL(&scheduler->waiting, sequence, link);
    }
    scheduler->counts.n_waiting++;
    sequence->state = SEQUENCE_WAITING;
    sequence->slot = NO_SLOT;
    sequence->n_planned = 0;
}

void scheduler_release_if_unused(struct scheduler *scheduler, struct sequence *sequence) {
    if (sequence->state == SEQUENCE_RUNNING || sequence->n_steps_in_flight > 0) {
        return;
    }
    TAILQ_REMOVE(&scheduler->running, sequence, link);
    scheduler->n_pages_leaving -= sequence->table.n_pages;
    scheduler_publish_pages(scheduler, sequence);
    if (sequence->has_ended && !sequence->is_unsettled) {
        page_table_leave(&sequence->table, &scheduler->pool, count_computed(sequence),
                         sequence->request.kinship.leaves);
    }
    page_table_release(&sequence->table, &scheduler->pool);
    scheduler->free_slots[scheduler->n_free_slots++] = sequence->slot;
    if (sequence->has_ended) {
        sequence_free(sequence);
    } else {
        requeue(scheduler, sequence);
    }
}

void scheduler_stop_planning(struct scheduler *scheduler, struct sequence *sequence,
                             enum sequence_state state) {
    if (sequence->state == SEQUENCE_RUNNING) {
        scheduler->n_pages_leaving += sequence->table.n_pages;
    }
    sequence->state = state;
}

static void emit(struct scheduler *scheduler, struct sequence *sequence, struct event event) {
    scheduler->events = memory_grow(scheduler->events, &scheduler->events_capacity,
                                    scheduler->n_events + 1, sizeof(event));
    event.n_cached = sequence->n_cached;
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
        scheduler->counts.n_waiting--;
        sequence_free(sequence);
    } else {
        scheduler_stop_planning(scheduler, sequence, SEQUENCE_FINISHING);
        scheduler_release_if_unused(scheduler, sequence);
    }
}

/* ---- Committing ---- */

/* Takes the span's results up to its first wrong guess. A draw that gave no token after a guess or
 * under a late mask is made again. */
static void accept_results(struct scheduler *scheduler, const struct step_span *span,
                           const struct sample_result *results) {
    struct sequence *sequence = span->sequence;
    int first_position = span->position + span->n_rows - span->n_logit_rows;
    for (int row = 0; row < span->n_logit_rows && !sequence->has_ended; row++) {
        int position = first_position + row;
        int32_t token = results[row].chosen.token;
        if (token == NO_TOKEN && position + 1 == sequence->n_tokens &&
            ((span->n_guesses > 0 && row > 0) || sequence_has_late_mask(sequence))) {
            return;
        }
        bool is_check = row < span->n_guesses;
        bool is_right = is_check && token == sequence->tokens[position + 1];
        emit(scheduler, sequence, sequence_accept(sequence, position, &results[row]));
        if (is_check) {
            guess_learn(&scheduler->options.guesser, sequence, is_right);
            scheduler->counts.n_guesses_kept += is_right;
            if (!is_right) {
                return;
            }
        }
    }
}

/* ---- The interface ---- */

struct scheduler *scheduler_new(const struct step_limits *limits, int n_pages,
                                struct scheduler_options options) {
    REQUIRE(limits->max_rows >= limits->max_logit_rows &&
            limits->max_logit_rows >= limits->max_spans);
    REQUIRE(options.guesser.max_guesses <= MAX_GUESSES);
    REQUIRE(limits->max_mixed_rows > 0);
    REQUIRE(step_count_pages(limits->max_context) <= n_pages);
    struct scheduler *scheduler = memory_new(1, sizeof(*scheduler));
    scheduler->limits = *limits;
    scheduler->options = options;
    page_pool_init(&scheduler->pool, n_pages, PAGE_TOKENS);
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
        scheduler_release_if_unused(scheduler, sequence);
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
    const struct request *request = &sequence->request;
    sequence->table.tokens = sequence->tokens;
    sequence->table.scope = (struct prefix_scope){
        request->cache_salt, scheduler->options.caches_prefixes ? 0 : request->kinship.family};
    if (request->kinship.resumes != 0) {
        requeue(scheduler, sequence);
        return;
    }
    sequence->arrival = ++scheduler->n_arrivals;
    TAILQ_INSERT_TAIL(&scheduler->waiting, sequence, link);
    scheduler->counts.n_waiting++;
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

void scheduler_expire(struct scheduler *scheduler, double seconds) {
    struct sequence *next = TAILQ_FIRST(&scheduler->waiting);
    while (next != NULL) {
        struct sequence *sequence = next;
        next = TAILQ_NEXT(sequence, link);
        if (sequence->was_admitted || sequence->request.kinship.resumes != 0) {
            continue;
        }
        if (sequence->made_seconds >= seconds) {
            return;
        }
        end_early(scheduler, sequence, FINISH_EXPIRED);
    }
}

void scheduler_commit(struct scheduler *scheduler, const struct step *step,
                      const struct sample_result *results) {
    scheduler->n_steps_in_flight--;
    scheduler->is_checking_guesses = false;
    scheduler->counts.n_steps++;
    for (int i = 0; i < step->n_spans; i++) {
        const struct step_span *span = &step->spans[i];
        struct sequence *sequence = span->sequence;
        accept_results(scheduler, span, results);
        scheduler->counts.n_guesses += span->n_guesses;
        results += span->n_logit_rows;
        if (sequence->is_unsettled) {
            sequence->n_planned = sequence->next_logit = sequence->n_tokens - 1;
            sequence->is_unsettled = false;
        }
        if (sequence->has_ended) {
            scheduler_stop_planning(scheduler, sequence, SEQUENCE_FINISHING);
        }
        sequence->n_steps_in_flight--;
        scheduler_release_if_unused(scheduler, sequence);
    }
}

const struct event *scheduler_take_events(struct scheduler *scheduler, size_t *n_events) {
    *n_events = scheduler->n_events;
    scheduler->n_events = 0;
    return scheduler->events;
}

struct scheduler_counts scheduler_counts(const struct scheduler *scheduler) {
    struct scheduler_counts counts = scheduler->counts;
    for (const struct sequence *first = TAILQ_FIRST(&scheduler->waiting);
         first != NULL && first->request.kinship.resumes != 0; first = TAILQ_NEXT(first, link)) {
        counts.n_resuming++;
    }
    counts.n_running = scheduler->limits.max_spans - scheduler->n_free_slots;
    counts.n_pages_held = scheduler->pool.n_held;
    counts.n_pages_cached = scheduler->pool.n_cached;
    counts.n_pages_free = scheduler->pool.n_free;
    return counts;
}
