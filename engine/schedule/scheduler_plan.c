#include <sys/param.h>

#include "base/error.h"
#include "engine/schedule/scheduler_state.h"

/* ---- Running sequences ---- */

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
        scheduler_stop_planning(scheduler, sequence, SEQUENCE_FINISHING);
    }
}

/* Preempts the newest running sequence younger than `needy`, or failing that `needy` itself. */
static void preempt_newest(struct scheduler *scheduler, struct sequence *needy) {
    struct sequence *victim = TAILQ_LAST(&scheduler->running, sequence_list);
    while (victim != needy && victim->state != SEQUENCE_RUNNING) {
        victim = TAILQ_PREV(victim, sequence_list, link);
    }
    scheduler->counts.n_preemptions++;
    scheduler_stop_planning(scheduler, victim, SEQUENCE_PREEMPTED);
    scheduler_release_if_unused(scheduler, victim);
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

/* ---- Newcomers ---- */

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
    int n_spare_slots; /* for those that wait a step */
};

enum admission {
    ADMISSION_NOW,
    ADMISSION_NEXT_STEP,
    ADMISSION_BLOCKED,
};

/* Gives a newcomer the pages for all its tokens, computed ones where it wants no logits. */
static enum admission take_pages(struct scheduler *scheduler, const struct step *step,
                                 struct sequence *sequence, struct admission_room *room) {
    struct page_table *table = &sequence->table;
    struct page_pool *pool = &scheduler->pool;
    int n_pages = step_count_pages(sequence->n_tokens);
    bool must_wait = false;
    if (scheduler_shares_pages(scheduler, sequence)) {
        page_table_match(table, pool, sequence->next_logit);
        must_wait =
            has_twin(scheduler, step, sequence) || (has_penalties(&sequence->request.sampling) &&
                                                    sequence->next_logit > room->n_recallable);
    }
    int n_needed = n_pages - table->n_pages;
    bool fits = n_needed + room->n_spare_pages <= pool->n_free + pool->n_cached;
    if (!fits || must_wait) {
        page_table_release(table, pool);
        room->n_spare_pages += n_needed;
        room->n_spare_slots++;
        return fits ? ADMISSION_NEXT_STEP : ADMISSION_BLOCKED;
    }
    sequence->n_planned =
        page_table_resume(table, pool, sequence->next_logit, sequence->request.kinship.resumes);
    REQUIRE(page_table_reserve(table, pool, n_pages));
    return ADMISSION_NOW;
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
 * leaves a page for each sequence that may grow, so that it is not preempted straight away. Others
 * may pass one that waits a step, if they leave its slot and pages. */
static void plan_admissions(struct scheduler *scheduler, struct step *step) {
    struct admission_room room = {.n_recallable = scheduler->limits.max_context};
    struct sequence *sequence;
    TAILQ_FOREACH(sequence, &scheduler->running, link) {
        if (sequence->state == SEQUENCE_PREEMPTED) {
            return; /* it is about to be first in line */
        }
        room.n_spare_pages += sequence->state == SEQUENCE_RUNNING && may_grow(sequence);
    }
    struct sequence *next = TAILQ_FIRST(&scheduler->waiting);
    while (next != NULL && scheduler->n_free_slots > room.n_spare_slots &&
           has_room(scheduler, step)) {
        sequence = next;
        next = TAILQ_NEXT(sequence, link);
        enum admission admission = take_pages(scheduler, step, sequence, &room);
        if (admission == ADMISSION_BLOCKED) {
            return;
        }
        if (admission == ADMISSION_NOW) {
            admit(scheduler, step, sequence, &room);
        }
    }
}

/* ---- The step ---- */

bool scheduler_plan(struct scheduler *scheduler, struct step *step) {
    *step = (struct step){.spans = step->spans};
    bool guesses = !scheduler->is_checking_guesses && weigh_guesses(scheduler);
    if (scheduler->is_checking_guesses || (guesses && scheduler->n_steps_in_flight > 0)) {
        return false;
    }
    struct sequence *sequence;
    TAILQ_FOREACH(sequence, &scheduler->running, link) {
        scheduler_publish_pages(scheduler, sequence);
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
