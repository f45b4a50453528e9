#include "tests/support/fake_recurrence.h"

#include "base/error.h"
#include "tests/support/fake_model.h"

struct fake_state {
    uint32_t seen;
    int n_tokens;
    int n_journaled;
    uint32_t journal[MAX_DRAFT_TOKENS];
};

_Static_assert(sizeof(struct fake_state) <= STATE_ALIGNMENT, "it fits the smallest state");

static struct fake_state *state_of(struct state_layer states, int32_t number) {
    REQUIRE(number >= 0);
    return (struct fake_state *)((char *)states.data + number * states.stride);
}

static bool names(const struct state_run *run, int32_t number) {
    return run->n_rows > 0 && number != NO_STATE &&
           (run->from == number || run->to == number || run->saved == number);
}

static void check_run(const struct batch *batch, const struct state_run *run) {
    bool is_short = run->n_rows <= 1 + MAX_DRAFT_TOKENS;
    REQUIRE(is_short || (batch->has_long_spans && run->n_tentative == 0));
    REQUIRE(run->n_tentative <= run->n_replayed + run->n_rows);
    REQUIRE(run->n_tentative <= MAX_DRAFT_TOKENS);
    if (run->saved != NO_STATE) {
        REQUIRE(run->saved != run->from && run->saved != run->to && run->saved_after >= 1);
        REQUIRE(run->saved_after <= run->n_replayed + run->n_rows - run->n_tentative);
    }
    for (const struct state_run *other = batch->runs; other < batch->runs + batch->n_runs;
         other++) {
        REQUIRE(other == run || (!names(other, run->to) && !names(other, run->saved)));
    }
}

static void run_rows(const struct batch *batch, const struct state_run *run,
                     struct state_layer states, const uint32_t *in, uint32_t *out) {
    struct fake_state from = {0};
    if (run->from != NO_STATE) {
        from = *state_of(states, run->from);
    }
    REQUIRE(run->n_replayed >= 0 && run->n_replayed <= from.n_journaled);
    struct fake_state to = {.seen = from.seen, .n_tokens = from.n_tokens};
    uint32_t seen = from.seen;
    for (int i = 0; i < run->n_replayed + run->n_rows; i++) {
        int row = run->first_row + i - run->n_replayed;
        uint32_t input = i < run->n_replayed ? from.journal[i] : in[row];
        seen = fake_see(seen, input);
        if (i >= run->n_replayed) {
            REQUIRE(batch->rows[row].position == from.n_tokens + i);
            out[row] = fake_attend(seen);
        }
        if (i >= run->n_replayed + run->n_rows - run->n_tentative) {
            to.journal[to.n_journaled++] = input;
            continue;
        }
        to.seen = seen;
        to.n_tokens++;
        if (run->saved != NO_STATE && i + 1 == run->saved_after) {
            *state_of(states, run->saved) = to;
        }
    }
    *state_of(states, run->to) = to;
}

void fake_recur(const struct batch *batch, struct state_layer states, const uint32_t *in,
                uint32_t *out) {
    int n_rows = 0;
    for (const struct state_run *run = batch->runs; run < batch->runs + batch->n_runs; run++) {
        if (run->n_rows > 0) {
            REQUIRE(run->first_row == n_rows);
            check_run(batch, run);
            run_rows(batch, run, states, in, out);
            n_rows += run->n_rows;
        }
    }
    REQUIRE(n_rows == batch->n_rows || batch->rows[n_rows].slot == NO_SLOT);
}
