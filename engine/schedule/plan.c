#include <sys/param.h>

#include "engine/schedule/scheduler_state.h"

/* Shares the pages that earlier steps have filled, and releases those behind the windows. A step in
 * flight may still read them, but whatever reuses them runs after it. Returns how many sequences
 * it has listed in `planned`. */
static int update_pages(struct scheduler *scheduler) {
    int count = 0;
    struct sequence *sequence;
    TAILQ_FOREACH(sequence, &scheduler->running, link) {
        scheduler_publish_pages(scheduler, sequence);
        if (sequence->state == SEQUENCE_RUNNING && !sequence->is_unsettled) {
            /* The last token's row is computed again if its mask turns out to be late. */
            int position = MIN(sequence->n_planned, sequence->n_tokens - 1);
            position = MIN(position, recurrence_limit_pages(scheduler, sequence));
            page_table_trim(&sequence->table, &scheduler->pool, position);
            scheduler->planned[count++] = sequence;
        }
    }
    return count;
}

/* Finds the pages for a sequence's next row. False if it was preempted, or must sit this step out
 * until a commit frees pages; `*n_awaited` counts those that others already wait for. */
static bool find_pages(struct scheduler *scheduler, struct sequence *sequence, int *n_awaited) {
    int end = sequence->n_planned + 1;
    while (page_table_grow(&sequence->table, &scheduler->pool, end) < end) {
        if (scheduler->n_pages_leaving > *n_awaited) {
            *n_awaited += scheduler->pool.groups.count;
            return false;
        }
        preempt_for_growth(scheduler);
        if (sequence->state != SEQUENCE_RUNNING) {
            return false;
        }
    }
    return true;
}

/* Finds the next page of every sequence, and plans those that have one row pending. False if pages
 * ran short. */
static bool plan_decodes(struct scheduler *scheduler, struct step *step, int n_sequences,
                         struct budget budget) {
    bool has_pages = true;
    int n_awaited = 0;
    for (int i = 0; i < n_sequences; i++) {
        struct sequence *sequence = scheduler->planned[i];
        int n_pending = sequence->state == SEQUENCE_RUNNING ? sequence_count_pending(sequence) : 0;
        if (n_pending > 0 && !find_pages(scheduler, sequence, &n_awaited)) {
            has_pages = false;
        } else if (n_pending == 1) {
            span_add(scheduler, step, sequence, budget);
        }
    }
    return has_pages;
}

/* Lengthens the decodes by their draft tokens, none of which is worth a preemption. */
static void grant_draft_rows(struct scheduler *scheduler, struct step *step) {
    for (struct step_span *span = step->spans; span < step->spans + step->n_spans; span++) {
        struct sequence *sequence = span->sequence;
        int count = MIN(sequence->draft.count, scheduler->limits.max_logit_rows - step->n_rows);
        count = MIN(count, recurrence_limit_draft(scheduler, span));
        if (count == 0 || sequence->state != SEQUENCE_RUNNING) {
            continue;
        }
        count = page_table_grow(&sequence->table, &scheduler->pool, sequence->n_tokens + count) -
                sequence->n_tokens;
        span->n_draft_tokens = count;
        span->n_rows += count;
        span->n_logit_rows += count;
        step->n_rows += count;
        step->n_logit_rows += count;
        step->n_masks += span->is_masked ? count : 0;
        sequence->is_unsettled = count > 0;
        scheduler->is_verifying |= count > 0;
    }
}

bool scheduler_plan(struct scheduler *scheduler, struct step *step) {
    *step = (struct step){.spans = step->spans};
    if (scheduler->is_verifying) {
        return false;
    }
    const struct step_limits *limits = &scheduler->limits;
    struct budget budget = {limits->max_rows, limits->max_logit_rows};
    recurrence_begin_step(scheduler);
    bool has_pages = plan_decodes(scheduler, step, update_pages(scheduler), budget);
    if (scheduler->n_steps_in_flight == 0) {
        grant_draft_rows(scheduler, step);
    }
    step->n_decode_rows = step->n_rows;
    if (step->n_decode_rows > 0) {
        budget.n_rows = prefill_share_count_rows(&scheduler->prefill_share, step->n_decode_rows);
    }
    prefill_plan(scheduler, step, budget, has_pages);
    if (scheduler->n_free_slots == 0) {
        preempt_for_slots(scheduler);
    }
    recurrence_plan_runs(scheduler, step);
    scheduler->n_steps_in_flight += step->n_spans > 0;
    return step->n_spans > 0;
}
