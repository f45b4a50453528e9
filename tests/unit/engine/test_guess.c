/* How many tokens a scheduler guesses, at a GPU's costs, while the test writes the text. */
#include "engine/schedule/scheduler.h"
#include "engine/schedule/sequence.h"
#include "engine/schedule/sizing.h"
#include "tests/support/fake_model.h"
#include "tests/unit/suite.h"

enum {
    CONTEXT = 2048,
    N_SLOTS = 128,
    MAX_ROWS = 1024,
    N_PROMPT = 8,
    PERIOD = 5,
};

static const struct step_limits LIMITS = {CONTEXT, N_SLOTS, MAX_ROWS, MAX_ROWS, MAX_ROWS};

static struct scheduler *scheduler;
static struct step_span spans[N_SLOTS];
static struct step step = {.spans = spans};
static int32_t (*token_at)(int position);

static int32_t repeating(int position) {
    return position % PERIOD;
}

/* Each pair 100 101 is followed by a new token, so every match misleads. */
static int32_t misleading(int position) {
    return position % 3 < 2 ? 100 + position % 3 : 200 + position;
}

/* A draft that knows only the repeating text. */
static void draft_repeating(void *context, const struct step *planned) {
    (void)context;
    for (int i = 0; i < planned->n_spans; i++) {
        struct sequence *sequence = planned->spans[i].sequence;
        for (int at = sequence->n_tokens; at < sequence->n_tokens + sequence->guess.count; at++) {
            sequence->tokens[at] = repeating(at);
        }
    }
}

static int n_requests_to_draft;

/* A draft that cannot read the text. */
static void draft_nothing(void *context, const struct step *planned) {
    (void)context;
    for (int i = 0; i < planned->n_spans; i++) {
        n_requests_to_draft += planned->spans[i].sequence->guess.count > 0;
        planned->spans[i].sequence->guess.count = 0;
    }
}

static void (*draft)(void *context, const struct step *planned) = draft_repeating;

static void open_scheduler(bool has_draft, int max_guesses) {
    struct model *model = fake_model_new();
    struct guesser guesser = sizing_price_guesses(model, has_draft ? model : NULL, false);
    fake_model_free(model);
    guesser.max_guesses = max_guesses;
    guesser.draft = has_draft ? draft : NULL;
    scheduler = scheduler_new(&LIMITS, 4 * N_SLOTS, (struct scheduler_options){.guesser = guesser});
    token_at = repeating;
}

static void close_scheduler(void) {
    scheduler_free(scheduler);
    draft = draft_repeating;
}

static void add(int id, int max_tokens) {
    int32_t prompt[N_PROMPT];
    for (int i = 0; i < N_PROMPT; i++) {
        prompt[i] = token_at(i);
    }
    struct request request = {
        .id = id, .prompt = prompt, .n_prompt = N_PROMPT, .max_tokens = max_tokens};
    request.sampling.repetition_penalty = 1;
    scheduler_add(scheduler, sequence_new(&request));
}

static void commit(void) {
    static struct sample_result results[MAX_ROWS];
    struct sample_result *result = results;
    for (const struct step_span *span = spans; span < spans + step.n_spans; span++) {
        for (int row = span->n_rows - span->n_logit_rows; row < span->n_rows; row++) {
            result++->chosen.token = token_at(span->position + row + 1);
        }
    }
    scheduler_commit(scheduler, &step, results);
}

/* Returns how many guesses the steps checked. */
static int run_steps(int n_steps) {
    uint64_t before = scheduler_counts(scheduler).n_guesses;
    for (int i = 0; i < n_steps; i++) {
        ck_assert(scheduler_plan(scheduler, &step));
        commit();
    }
    return (int)(scheduler_counts(scheduler).n_guesses - before);
}

START_TEST(right_guesses_grow_to_the_limit_and_are_all_kept) {
    int max_guesses = _i < 2 ? MAX_GUESSES : 3;
    open_scheduler(_i % 2, max_guesses);
    add(0, 500);
    run_steps(10);
    ck_assert_int_eq(run_steps(1), max_guesses);
    struct scheduler_counts counts = scheduler_counts(scheduler);
    ck_assert_uint_eq(counts.n_guesses_kept, counts.n_guesses);
    size_t n_events;
    scheduler_take_events(scheduler, &n_events);
    ck_assert_uint_eq(n_events, counts.n_steps + counts.n_guesses);
}
END_TEST

START_TEST(a_step_that_guesses_is_in_flight_alone) {
    struct step_span other_spans[N_SLOTS];
    struct step other = {.spans = other_spans};
    open_scheduler(_i, MAX_GUESSES);
    add(0, 500);
    run_steps(10);
    ck_assert(scheduler_plan(scheduler, &step) && spans[0].n_guesses > 0);
    add(1, 500);
    ck_assert(!scheduler_plan(scheduler, &other));
    commit();
    run_steps(1);
    ck_assert_int_eq(step.n_spans, 2);
}
END_TEST

START_TEST(guesses_stop_under_load_and_come_back) {
    open_scheduler(_i, MAX_GUESSES);
    for (int id = 0; id < GUESS_MAX_RUNNING; id++) {
        add(id, 200);
    }
    ck_assert_int_eq(run_steps(20), 0);
    for (int id = 1; id < GUESS_MAX_RUNNING; id++) {
        scheduler_cancel(scheduler, id);
    }
    ck_assert_int_gt(run_steps(1), 0);
}
END_TEST

/* A draft is tried again now and then, as nothing else says whether it would be right. */
START_TEST(guesses_stop_after_misses_and_come_back) {
    open_scheduler(_i, MAX_GUESSES);
    add(0, CONTEXT - N_PROMPT);
    run_steps(10);
    token_at = misleading;
    run_steps(60);
    ck_assert_int_le(run_steps(200), _i ? 50 : 0);
    token_at = repeating;
    run_steps(60);
    ck_assert_int_eq(run_steps(1), MAX_GUESSES);
}
END_TEST

START_TEST(a_draft_whose_guesses_are_never_checked_is_seldom_asked) {
    draft = draft_nothing;
    open_scheduler(true, MAX_GUESSES);
    add(0, 500);
    run_steps(200);
    ck_assert_int_gt(n_requests_to_draft, 0);
    ck_assert_int_le(n_requests_to_draft, 50);
}
END_TEST

Suite *test_suite(void) {
    Suite *suite = suite_create("guess");
    TCase *cases = tcase_create("guess");
    tcase_add_checked_fixture(cases, NULL, close_scheduler);
    tcase_add_loop_test(cases, right_guesses_grow_to_the_limit_and_are_all_kept, 0, 4);
    tcase_add_loop_test(cases, a_step_that_guesses_is_in_flight_alone, 0, 2);
    tcase_add_loop_test(cases, guesses_stop_under_load_and_come_back, 0, 2);
    tcase_add_loop_test(cases, guesses_stop_after_misses_and_come_back, 0, 2);
    tcase_add_test(cases, a_draft_whose_guesses_are_never_checked_is_seldom_asked);
    suite_add_tcase(suite, cases);
    return suite;
}
