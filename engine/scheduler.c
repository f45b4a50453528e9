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

static int compare_ids(const void *left, const void *right) {
    uint64_t a = ((const struct sequence *)left)->request.id;
    uint64_t b = ((const struct sequence *)right)->request.id;
    return (a > b) - (a < b);
}

/* ---- Leaving ---- */

static bool shares_pages(const struct scheduler *scheduler, const struct sequence *sequence) {
    return scheduler->options.caches_prefixes || sequence->request.kinship.family != 0;
}

static int count_computed(const struct sequence *sequence) {
    return MIN(sequence->n_planned, sequence->n_tokens);
}

static void publish_pages(struct scheduler *scheduler, struct sequence *sequence) {
    if (shares_pages(scheduler, sequence) && !sequence->is_unsettled) {
        page_table_publish(&sequence->table, &scheduler->pool, count_computed(sequence));
    }
}

/* Only other preempted or resuming sequences can be older, so the search is short. */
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

/* The one exit for a finished, cancelled or preempted sequence. It may free the sequence. */
static void release_if_unused(struct scheduler *scheduler, struct sequence *sequence) {
    if (sequence->state == SEQUENCE_RUNNING || sequence->n_steps_in_flight > 0) {
        return;
    }
    TAILQ_REMOVE(&scheduler->running, sequence, link);
    scheduler->n_pages_leaving -= sequence->table.n_pages;
    publish_pages(scheduler, sequence);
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
    scheduler->counts.n_preemptions++;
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

/* Sets how many tokens each sequence would guess. False if those are not worth a step. */
static bool weigh_guesses(struct scheduler *scheduler) {
    const struct guesser *guesser = &scheduler->options.guesser;
    int n_running = scheduler->limits.max_spans - scheduler->n_free_slots;
    if (guesser->max_guesses == 0 || n_running >= GUESS_MAX_RUNNING) {
        return false;
    }
    float gain = 0;
    struct sequence *sequence;
    TAILQ_FOREACH(sequence, &scheduler->running, link) {
        if (sequence->state == SEQUENCE_RUNNING && sequence_count_pending(sequence) == 1) {
            gain += guess_weigh(guesser, sequence, n_running);
        }
    }
    return gain > guesser->step_cost * (float)n_running;
}

/* Lengthens the step's spans, each of one row, by their guesses. None is worth a preemption. */
static void plan_guesses(struct scheduler *scheduler, struct step *step) {
    int n_spare_rows = scheduler->limits.max_logit_rows - step->n_rows;
    for (int i = 0; i < step->n_spans; i++) {
        struct sequence *sequence = step->spans[i].sequence;
        int count = MIN(sequence->guess.count, sequence_count_guessable(sequence));
        count = MIN(count, n_spare_rows);
        if (count > 0 && !page_table_reserve(&sequence->table, &scheduler->pool,
                                             step_count_pages(sequence->n_tokens + count))) {
            count = sequence->table.n_pages * PAGE_TOKENS - sequence->n_tokens;
        }
        sequence->guess.count = count;
        n_spare_rows -= count;
    }
    guess_write(&scheduler->options.guesser, step);
    for (struct step_span *span = step->spans; span < step->spans + step->n_spans; span++) {
        int count = span->sequence->guess.count;
        span->pages = span->sequence->table.pages;
        span->n_guesses = count;
        span->n_rows += count;
        span->n_logit_rows += count;
        span->sequence->is_unsettled = count > 0;
        step->n_rows += count;
        step->n_logit_rows += count;
        step->n_masks += span->is_masked ? count : 0;
        scheduler->is_checking_guesses |= count > 0;
    }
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

/* Whether this step computes the newcomer's next page, which it could share by waiting a step. */
static bool has_twin(const struct scheduler *scheduler, const struct step *step,
                     const struct sequence *sequence) {
    int end = (sequence->table.n_indexed + 1) * PAGE_TOKENS;
    for (int i = 0; i < step->n_spans && end <= sequence->next_logit; i++) {
        const struct sequence *other = step->spans[i].sequence;
        if (other->table.n_indexed == sequence->table.n_indexed && end <= other->n_tokens &&
            page_table_is_twin(&sequence->table, &other->table, &scheduler->pool)) {
            return true;
        }
    }
    return false;
}

static bool has_penalties(const struct sampling *sampling) {
    return sampling->repetition_penalty != 1 || sampling->frequency_penalty != 0 ||
           sampling->presence_penalty != 0;
}

/* What a step's newcomers must leave, and may still use. */
struct admission_room {
    int n_spare_pages;
    int n_recallable;
};

/* Gives a newcomer the pages for all its tokens, computed ones where it wants no logits. */
static bool take_pages(struct scheduler *scheduler, const struct step *step,
                       struct sequence *sequence, struct admission_room room) {
    struct page_table *table = &sequence->table;
    struct page_pool *pool = &scheduler->pool;
    int n_pages = step_count_pages(sequence->n_tokens);
    bool must_wait = false;
    if (shares_pages(scheduler, sequence)) {
        page_table_match(table, pool, sequence->next_logit);
        must_wait =
            has_twin(scheduler, step, sequence) || (has_penalties(&sequence->request.sampling) &&
                                                    sequence->next_logit > room.n_recallable);
    }
    if (must_wait ||
        n_pages - table->n_pages + room.n_spare_pages > pool->n_free + pool->n_cached) {
        page_table_release(table, pool);
        return false;
    }
    sequence->n_planned =
        page_table_resume(table, pool, sequence->next_logit, sequence->request.kinship.resumes);
    REQUIRE(page_table_reserve(table, pool, n_pages));
    return true;
}

static void admit(struct scheduler *scheduler, struct step *step, struct sequence *sequence,
                  struct admission_room *room) {
    TAILQ_REMOVE(&scheduler->waiting, sequence, link);
    scheduler->counts.n_waiting--;
    TAILQ_INSERT_TAIL(&scheduler->running, sequence, link);
    sequence->state = SEQUENCE_RUNNING;
    sequence->slot = scheduler->free_slots[--scheduler->n_free_slots];
    if (!sequence->was_admitted) {
        sequence->was_admitted = true;
        sequence->n_cached = sequence->n_planned;
    }
    int n_recalled = has_penalties(&sequence->request.sampling) ? sequence->n_planned : 0;
    room->n_recallable -= n_recalled;
    room->n_spare_pages += may_grow(sequence);
    add_span(scheduler, step, sequence);
    step->spans[step->n_spans - 1].n_recalled = n_recalled;
}

/* A newcomer takes the pages for all its tokens at once, so that only decoding can run short, and
 * leaves a page for each sequence that may grow, so that it is not preempted straight away. */
static void plan_admissions(struct scheduler *scheduler, struct step *step) {
    struct admission_room room = {.n_recallable = scheduler->limits.max_context};
    struct sequence *sequence;
    TAILQ_FOREACH(sequence, &scheduler->running, link) {
        if (sequence->state == SEQUENCE_PREEMPTED) {
            return; /* it is about to be first in line */
        }
        room.n_spare_pages += sequence->state == SEQUENCE_RUNNING && may_grow(sequence);
    }
    while ((sequence = TAILQ_FIRST(&scheduler->waiting)) != NULL && scheduler->n_free_slots > 0 &&
           has_room(scheduler, step) && take_pages(scheduler, step, sequence, room)) {
        admit(scheduler, step, sequence, &room);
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

bool scheduler_plan(struct scheduler *scheduler, struct step *step) {
    *step = (struct step){.spans = step->spans};
    bool guesses = !scheduler->is_checking_guesses && weigh_guesses(scheduler);
    if (scheduler->is_checking_guesses || (guesses && scheduler->n_steps_in_flight > 0)) {
        return false;
    }
    struct sequence *sequence;
    TAILQ_FOREACH(sequence, &scheduler->running, link) {
        publish_pages(scheduler, sequence);
    }
    scheduler->row_budget = scheduler->limits.max_rows;
    bool has_pages = plan_single_rows(scheduler, step);
    if (guesses) {
        plan_guesses(scheduler, step);
    }
    if (step->n_rows > 0) {
        scheduler->row_budget =
            MIN(scheduler->row_budget, step->n_rows + scheduler->limits.max_mixed_rows);
    }
    plan_chunks(scheduler, step);
    if (has_pages) {
        plan_admissions(scheduler, step);
    }
    scheduler->n_steps_in_flight += step->n_spans > 0;
    return step->n_spans > 0;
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
    struct scheduler_counts counts = scheduler->counts;
    counts.n_running = scheduler->limits.max_spans - scheduler->n_free_slots;
    counts.n_pages_held = scheduler->pool.n_held;
    counts.n_pages_cached = scheduler->pool.n_cached;
    counts.n_pages_free = scheduler->pool.n_free;
    return counts;
}
