/* Schedules the recurrent states of a hybrid model. A state cannot be rewound or cut short, so a
 * prefix hit needs a checkpoint: a state saved at just that page boundary. A run writes one as it
 * passes (state_run.saved), and it joins the prefix index together with its page.
 *
 * A sequence saves at its save points: the last boundary of its prompt's stable part, the last
 * before each anchor, and where it parts from a prompt that is cached, running or waiting. It also
 * keeps one provisional checkpoint, which moves up to each later boundary; that one serves
 * preemption and the end of a reply.
 *
 * Writing its state is half of a decode's traffic, so in a large batch most decodes defer that:
 * they leave their token in the journal, and the next ones replay it. */
#include <limits.h>
#include <sys/param.h>

#include "base/error.h"
#include "engine/schedule/scheduler_state.h"

enum {
    /* The state that a newcomer reads, and its own. */
    ADMISSION_STATES = 2,
    /* A state is written at each multiple of this position, and so at every page boundary. */
    WRITE_PERIOD = 4,
};

_Static_assert(PAGE_TOKENS % WRITE_PERIOD == 0 && WRITE_PERIOD <= 1 + MAX_DRAFT_TOKENS,
               "deferred tokens fit the journal, and pass no save point");

_Static_assert((int)KV_NO_STATE == (int)NO_STATE, "state numbers go to the ops as they are");

static int round_to_page(int position) {
    return position / PAGE_TOKENS * PAGE_TOKENS;
}

static bool has_heirs(const struct sequence *sequence) {
    return sequence->request.kinship.leaves != 0;
}

/* ---- Save points ---- */

/* The first one after `position`, or INT_MAX. */
static int next_point(const struct recurrence *recurrence, int position) {
    int next = INT_MAX;
    for (int i = 0; i < recurrence->n_points; i++) {
        next = recurrence->points[i] > position ? MIN(next, recurrence->points[i]) : next;
    }
    return next;
}

static void add_point(struct sequence *sequence, int position) {
    struct recurrence *recurrence = &sequence->recurrence;
    if (position > sequence->n_planned && recurrence->n_points < MAX_SAVE_POINTS) {
        recurrence->points[recurrence->n_points++] = position;
    }
}

/* A checkpoint that spares only one page more than another is not worth a state. */
static void add_parting(struct sequence *sequence, int position) {
    const struct recurrence *recurrence = &sequence->recurrence;
    int least = MAX(position - PAGE_TOKENS, 1);
    if (recurrence->first_position < least && next_point(recurrence, least - 1) > position) {
        add_point(sequence, position);
    }
}

/* The boundary at which the two part, if `heir` could resume there and it is beyond `position`. */
static int find_parting(const struct scheduler *scheduler, const struct sequence *sequence,
                        const struct sequence *heir, int position) {
    return page_table_count_shared(&sequence->table, &heir->table, &scheduler->pool, position,
                                   MIN(sequence->n_tokens, heir->next_logit));
}

/* Prompts that arrive together are not in the index yet. */
static void add_partings_of_waiting(const struct scheduler *scheduler, struct sequence *sequence) {
    int n_left = QUEUE_LOOKAHEAD;
    const struct party *party;
    TAILQ_FOREACH(party, &scheduler->queue.parties, link) {
        const struct sequence *other;
        TAILQ_FOREACH(other, &party->waiting, link) {
            if (n_left-- == 0) {
                return;
            }
            add_parting(sequence, find_parting(scheduler, sequence, other, sequence->n_planned));
        }
    }
}

static void use_anchor(struct scheduler *scheduler, struct sequence *sequence, int position) {
    int n_pages = position / PAGE_TOKENS;
    if (n_pages > sequence->table.n_indexed) {
        add_parting(sequence, n_pages * PAGE_TOKENS);
    } else {
        state_pool_touch(&scheduler->pool.states, page_table_node(&sequence->table, n_pages));
    }
}

static void choose_points(struct scheduler *scheduler, struct sequence *sequence) {
    const struct request *request = &sequence->request;
    add_point(sequence, round_to_page(request->n_prompt - MAX(request->n_transient, 1)));
    if (has_heirs(sequence) && sequence->n_given < sequence_count_positions(sequence)) {
        add_point(sequence, sequence->n_given);
    }
    use_anchor(scheduler, sequence, request->anchors.system_end);
    use_anchor(scheduler, sequence, request->anchors.query_end);
    add_parting(sequence, sequence->table.n_known * PAGE_TOKENS);
    if (sequence->n_planned + PAGE_TOKENS <= sequence->n_tokens) {
        add_partings_of_waiting(scheduler, sequence);
    }
}

void recurrence_note_arrival(struct scheduler *scheduler, const struct sequence *sequence) {
    if (!recurrence_is_used(scheduler) || !scheduler_shares_pages(scheduler, sequence)) {
        return;
    }
    struct sequence *other;
    TAILQ_FOREACH(other, &scheduler->running, link) {
        add_parting(other, find_parting(scheduler, other, sequence, other->n_planned));
    }
}

/* ---- Admission ---- */

/* Whether it is about to index a checkpoint after `position`, and no later than `end`. */
static bool will_save(const struct sequence *sequence, int position, int end) {
    const struct recurrence *recurrence = &sequence->recurrence;
    int saved = recurrence->saved_position;
    if (saved > position && saved <= end) {
        return true;
    }
    int last = sequence->state == SEQUENCE_RUNNING ? end : MIN(end, sequence->n_planned);
    return next_point(recurrence, MAX(position, recurrence->position)) <= last;
}

bool recurrence_must_wait(const struct scheduler *scheduler, const struct sequence *sequence) {
    if (!recurrence_is_used(scheduler)) {
        return false;
    }
    if (state_pool_count_available(&scheduler->pool.states) < ADMISSION_STATES) {
        return true;
    }
    int n_cached = sequence->table.n_indexed * PAGE_TOKENS;
    const struct sequence *other;
    TAILQ_FOREACH(other, &scheduler->running, link) {
        /* One that is behind the hit would take longer than the newcomer itself. */
        if (other->has_ended || other->n_planned < n_cached ||
            !scheduler_shares_pages(scheduler, other)) {
            continue;
        }
        if (will_save(other, n_cached, find_parting(scheduler, other, sequence, n_cached))) {
            return true;
        }
    }
    return false;
}

void recurrence_admit(struct scheduler *scheduler, struct sequence *sequence,
                      struct resumption resumption) {
    if (!recurrence_is_used(scheduler)) {
        return;
    }
    sequence->recurrence = (struct recurrence){
        .own = resumption.own_state,
        .source = resumption.source_state,
        .position = resumption.n_tokens,
        .first_position = resumption.n_tokens,
        .kept = sequence->table.last_node,
    };
    if (scheduler_shares_pages(scheduler, sequence)) {
        choose_points(scheduler, sequence);
    }
}

/* ---- Runs ---- */

void recurrence_begin_step(struct scheduler *scheduler) {
    if (!recurrence_is_used(scheduler)) {
        return;
    }
    state_pool_begin_step(&scheduler->pool.states);
    const struct sequence *sequence;
    TAILQ_FOREACH(sequence, &scheduler->running, link) {
        state_pool_touch(&scheduler->pool.states, sequence->recurrence.kept);
    }
}

int recurrence_limit_run(const struct scheduler *scheduler, const struct sequence *sequence) {
    if (!recurrence_is_used(scheduler)) {
        return INT_MAX;
    }
    /* A run saves one state. */
    const struct recurrence *recurrence = &sequence->recurrence;
    int end = next_point(recurrence, next_point(recurrence, recurrence->position)) - 1;
    /* A row under a mask is tentative, and only a short run has such rows. */
    int last = sequence->n_tokens - 1;
    if (request_is_masked(&sequence->request) && last - recurrence->position > MAX_DRAFT_TOKENS) {
        end = MIN(end, last);
    }
    return end;
}

int recurrence_limit_draft(const struct scheduler *scheduler, const struct step_span *span) {
    return MAX_DRAFT_TOKENS - (recurrence_is_used(scheduler) && span->is_masked);
}

/* The run takes the state from its position up to `end`. */
static void plan_save(struct scheduler *scheduler, struct sequence *sequence, int end,
                      struct state_run *run) {
    struct state_pool *states = &scheduler->pool.states;
    struct recurrence *recurrence = &sequence->recurrence;
    int position = next_point(recurrence, recurrence->position);
    bool is_provisional = position > end;
    if (is_provisional) {
        position = has_heirs(sequence) ? 0 : round_to_page(end);
    }
    if (position <= recurrence->position || recurrence->saved_position > 0) {
        return;
    }
    state_pool_drop_provisional(states, recurrence->latest);
    run->saved = state_pool_allocate(states, is_provisional);
    if (run->saved != NO_STATE) {
        run->saved_after = position - recurrence->position;
        recurrence->saved = run->saved;
        recurrence->saved_position = position;
    }
}

static bool defers_write(const struct scheduler *scheduler, const struct step *step,
                         const struct step_span *span) {
    const struct sequence *sequence = span->sequence;
    const struct recurrence *recurrence = &sequence->recurrence;
    int min_rows = scheduler->limits.min_deferring_rows;
    bool is_plain_decode = span->n_rows == 1 && span->position >= sequence->n_given &&
                           !span->is_masked && !has_heirs(sequence);
    return min_rows > 0 && step->n_decode_rows >= min_rows && is_plain_decode &&
           recurrence->source == recurrence->own &&
           (span->position + 1) / WRITE_PERIOD == recurrence->position / WRITE_PERIOD;
}

void recurrence_plan_runs(struct scheduler *scheduler, struct step *step) {
    for (int i = 0; i < step->n_spans && recurrence_is_used(scheduler); i++) {
        struct step_span *span = &step->spans[i];
        struct recurrence *recurrence = &span->sequence->recurrence;
        span->run = (struct state_run){
            .n_rows = span->n_rows,
            .from = recurrence->source,
            .to = recurrence->own,
            .n_replayed = span->position - recurrence->position,
            /* The row before a mask is computed again if the mask is late. */
            .n_tentative = span->n_draft_tokens + span->is_masked,
            .saved = NO_STATE,
        };
        REQUIRE(span->run.n_replayed >= 0 && span->run.n_replayed <= MAX_DRAFT_TOKENS);
        if (defers_write(scheduler, step, span)) {
            span->run.n_tentative = span->run.n_replayed + 1;
        }
        int end = span->position + span->n_rows - span->run.n_tentative;
        if (scheduler_shares_pages(scheduler, span->sequence)) {
            plan_save(scheduler, span->sequence, end, &span->run);
        }
        recurrence->source = recurrence->own;
        recurrence->position = end;
    }
}

/* ---- Checkpoints ---- */

/* Its heirs resume from the tokens that it was given, whatever it has sampled since. */
int recurrence_limit_pages(const struct scheduler *scheduler, const struct sequence *sequence) {
    return recurrence_is_used(scheduler) && has_heirs(sequence) ? sequence->n_given : INT_MAX;
}

/* Pages are published only once their tokens are committed, so a checkpoint never holds a row that
 * was launched beyond the sequence's end. */
void recurrence_publish(struct scheduler *scheduler, struct sequence *sequence) {
    struct state_pool *states = &scheduler->pool.states;
    struct recurrence *recurrence = &sequence->recurrence;
    int n_pages = recurrence->saved_position / PAGE_TOKENS;
    if (n_pages == 0 || n_pages * PAGE_TOKENS != recurrence->saved_position ||
        n_pages > sequence->table.n_indexed) {
        return;
    }
    struct prefix_node *node = page_table_node(&sequence->table, n_pages);
    recurrence->latest = node;
    if (!states->items[recurrence->saved].is_provisional) {
        recurrence->kept = node;
    }
    state_pool_save(states, recurrence->saved, node);
    recurrence->saved_position = 0;
}

static void leave_or_release(struct state_pool *states, int32_t number, struct prefix_node *node) {
    if (node != NULL) {
        state_pool_save(states, number, node);
    } else {
        state_pool_release(states, number);
    }
}

void recurrence_release(struct scheduler *scheduler, struct sequence *sequence,
                        struct prefix_node *left) {
    if (!recurrence_is_used(scheduler)) {
        return;
    }
    struct state_pool *states = &scheduler->pool.states;
    const struct recurrence *recurrence = &sequence->recurrence;
    state_pool_touch(states, recurrence->latest);
    if (recurrence->saved_position > 0) {
        leave_or_release(states, recurrence->saved,
                         recurrence->saved_position == sequence->n_given ? left : NULL);
    }
    leave_or_release(states, recurrence->own,
                     recurrence->position == sequence->n_given ? left : NULL);
    sequence->recurrence = (struct recurrence){0};
}
