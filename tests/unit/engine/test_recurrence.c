/* What a hybrid model computes again and what it does not, counted in rows on the fake device. */
#include <string.h>

#include "engine/draft_model.h"
#include "engine/schedule/sequence.h"
#include "tests/support/trial.h"
#include "tests/unit/suite.h"

enum {
    N_TRIALS = 8,
    SYSTEM_TOKENS = 2 * PAGE_TOKENS,
};

static struct trial trials[N_TRIALS];
static struct model *model;
static struct core *core;
static int n_counted_rows;

/* Since the last call. */
static int count_rows(void) {
    int n_earlier = n_counted_rows;
    n_counted_rows = fake_device_counts(core->forward.device).n_rows;
    return n_counted_rows - n_earlier;
}

static uint64_t count_steps(void) {
    return scheduler_counts(core->scheduler).n_steps;
}

static void open_core(enum fake_timing timing, int max_batch, int n_pages) {
    model = fake_model_new();
    fake_model_make_recurrent(model, 0);
    core = trial_open_core(model, fake_device_open(timing),
                           (struct engine_options){.max_batch = max_batch,
                                                   .max_step_tokens = 4 * FAKE_CONTEXT,
                                                   .kv_tokens = (int64_t)n_pages * PAGE_TOKENS,
                                                   .caches_prefixes = true});
    memset(trials, 0, sizeof(trials));
    count_rows();
}

static void tear_down(void) {
    for (int i = 0; i < N_TRIALS && trials[i].n_events > 0; i++) {
        trial_compare_with_fake(&trials[i]);
    }
    ck_assert_int_eq(scheduler_counts(core->scheduler).n_states_held, 0);
    trial_close_core(core);
    fake_model_free(model);
}

/* Its first `n_shared` tokens are those of trial 0 and its answer, and the next one is not. */
static void init_sharing(int id, int n_shared, int n_prompt) {
    int32_t text[FAKE_CONTEXT] = {0};
    trial_read_text(&trials[0], text);
    trial_init(&trials[id], id, n_prompt, 2);
    memcpy(trials[id].prompt, text, n_shared * sizeof(*text));
    trials[id].prompt[n_shared] = (text[n_shared] + id) % FAKE_POISON;
}

static int run_alone(int id) {
    trial_run(trials, core, id, 1);
    return trials[id].events[0].n_cached;
}

START_TEST(a_next_turn_resumes_before_the_rewritten_end) {
    open_core(_i, 1, 16);
    trial_init(&trials[0], 0, 3 * PAGE_TOKENS + 2, 20);
    trials[0].request.n_transient = 5;
    uint64_t n_steps = count_steps();
    run_alone(0);
    ck_assert_uint_eq(count_steps() - n_steps, 20);
    init_sharing(1, 3 * PAGE_TOKENS - 2, 240);
    ck_assert_int_eq(run_alone(1), 2 * PAGE_TOKENS);
}
END_TEST

START_TEST(a_next_turn_resumes_at_the_end_of_a_reply) {
    open_core(_i, 1, 16);
    trial_init(&trials[0], 0, 70, 140);
    run_alone(0);
    ck_assert_int_eq(scheduler_counts(core->scheduler).n_states_saved, 2);
    init_sharing(1, 210, 220);
    ck_assert_int_eq(run_alone(1), 3 * PAGE_TOKENS);
    init_sharing(2, 70, 100);
    ck_assert_int_eq(run_alone(2), PAGE_TOKENS);
}
END_TEST

/* The prompts end where a write is due, and 41 tokens take 40 decodes. */
START_TEST(a_large_batch_on_a_gpu_writes_its_states_every_fourth_step) {
    open_core(_i, N_TRIALS, 32);
    for (int id = 0; id < N_TRIALS; id++) {
        trial_init(&trials[id], id, 40, 41);
    }
    int n_before = fake_device_counts(core->forward.device).n_state_writes;
    trial_run(trials, core, 0, N_TRIALS);
    ck_assert_int_eq(fake_device_counts(core->forward.device).n_state_writes - n_before,
                     N_TRIALS * (1 + (_i == FAKE_HOST ? 40 : 10)));
}
END_TEST

/* The step that is launched ahead fills the page with a token that a cancel then drops. */
START_TEST(a_row_beyond_the_end_is_in_no_saved_state) {
    open_core(FAKE_LAZY, 1, 16);
    trial_init(&trials[0], 0, PAGE_TOKENS - 1, 20);
    core_add(core, sequence_new(&trials[0].request));
    struct step_span spans[2];
    struct step steps[2] = {{.spans = &spans[0]}, {.spans = &spans[1]}};
    ck_assert(scheduler_plan(core->scheduler, &steps[0]) &&
              scheduler_plan(core->scheduler, &steps[1]));
    ck_assert_int_ne(spans[1].run.saved, NO_STATE);
    core_cancel(core, 0);
    for (int i = 0; i < 2; i++) {
        scheduler_commit(core->scheduler, &steps[i], &(struct sample_result){0});
    }
    ck_assert_int_eq(scheduler_counts(core->scheduler).n_states_saved, 0);
}
END_TEST

START_TEST(a_state_is_saved_where_two_prompts_part) {
    open_core(_i, 1, 16);
    trial_init(&trials[0], 0, 200, 2);
    run_alone(0);
    init_sharing(1, SYSTEM_TOKENS + 9, 200);
    ck_assert_int_eq(run_alone(1), 0);
    init_sharing(2, SYSTEM_TOKENS + 9, 200);
    ck_assert_int_eq(run_alone(2), SYSTEM_TOKENS);
}
END_TEST

START_TEST(a_state_is_saved_at_an_anchor) {
    open_core(_i, 1, 16);
    trial_init(&trials[0], 0, 200, 2);
    trials[0].request.anchors.system_end = SYSTEM_TOKENS + 9;
    trials[0].request.n_beams = 2;
    run_alone(0);
    init_sharing(1, SYSTEM_TOKENS + 9, 200);
    ck_assert_int_eq(run_alone(1), SYSTEM_TOKENS);
}
END_TEST

START_TEST(prompts_that_arrive_together_compute_their_system_prompt_once) {
    open_core(_i, 4, 16);
    trial_init(&trials[0], 0, 200, 2);
    for (int id = 1; id < 4; id++) {
        init_sharing(id, SYSTEM_TOKENS + 9, 200);
    }
    trial_run(trials, core, 0, 4);
    ck_assert_int_eq(count_rows(), 4 * 201 - 3 * SYSTEM_TOKENS);
}
END_TEST

START_TEST(a_running_prompt_saves_for_a_newcomer) {
    open_core(_i, 4, 16);
    trial_close_core(core);
    core = trial_open_core(
        model, fake_device_open(_i),
        (struct engine_options){.max_batch = 4, .max_step_tokens = 50, .caches_prefixes = true});
    trial_init(&trials[0], 0, 250, 2);
    core_add(core, sequence_new(&trials[0].request));
    trial_advance(trials, core);
    init_sharing(1, SYSTEM_TOKENS + 9, 150);
    ck_assert_int_eq(run_alone(1), SYSTEM_TOKENS);
}
END_TEST

START_TEST(salts_keep_states_apart) {
    static const char *const salts[] = {"a", "b", NULL, "a"};
    open_core(_i, 4, 16);
    for (int id = 0; id < 4; id++) {
        trial_init(&trials[id], 0, 200, 2);
        trials[id].request.id = id;
        trials[id].request.cache_salt = salts[id];
    }
    trial_run(trials, core, 0, 4);
    for (int id = 0; id < 4; id++) {
        ck_assert_int_eq(trials[id].events[0].n_cached, id == 3 ? 3 * PAGE_TOKENS : 0);
    }
}
END_TEST

/* The second holds three pages when the first needs its third, and so keeps two of them cached. */
START_TEST(a_preempted_sequence_resumes_from_its_furthest_state) {
    open_core(_i, 2, 5);
    trial_init(&trials[0], 0, 10, 125);
    trial_init(&trials[1], 1, 30, 150);
    trial_run(trials, core, 0, 2);
    ck_assert_uint_eq(scheduler_counts(core->scheduler).n_preemptions, 1);
    ck_assert_int_lt(count_rows() - (134 + 179), PAGE_TOKENS / 2);
}
END_TEST

START_TEST(the_least_recently_used_state_is_evicted) {
    open_core(_i, 1, 32);
    ck_assert_int_eq(core->limits.n_states, 5);
    static const int prompts[N_TRIALS] = {0, 1, 2, 3, 0, 4, 0, 1};
    for (int id = 0; id < N_TRIALS; id++) {
        trial_init(&trials[id], prompts[id], 70, 2);
        trials[id].request.id = id;
        ck_assert_int_eq(run_alone(id), id == 4 || id == 6 ? PAGE_TOKENS : 0);
    }
}
END_TEST

START_TEST(each_beam_computes_one_token_a_round) {
    open_core(_i, 4, 16);
    trial_init(&trials[0], 0, 100, 120);
    trials[0].request.n_beams = 4;
    run_alone(0);
    ck_assert_int_eq(count_rows(), 100 + 4 * 119);
}
END_TEST

START_TEST(a_cancelled_search_leaves_nothing_of_its_beams) {
    open_core(_i, 2, 16);
    trial_init(&trials[0], 0, 10, 40);
    trials[0].request.n_beams = 4;
    core_add(core, sequence_new(&trials[0].request));
    while (count_steps() < 10) {
        trial_advance(trials, core);
    }
    core_cancel(core, 0);
    while (core_is_busy(core)) {
        trial_advance(trials, core);
    }
    trials[0].n_events = 0; /* there is no answer to compare */
    ck_assert_int_eq(scheduler_counts(core->scheduler).n_states_saved, 0);
    ck_assert_int_eq(scheduler_counts(core->scheduler).n_pages_cached, 0);
}
END_TEST

START_TEST(a_search_of_one_round_frees_nothing_of_the_next_search) {
    open_core(_i, 4, 16);
    for (int id = 0; id < 2; id++) {
        trial_init(&trials[id], id, 20, id == 0 ? 1 : 3);
        trials[id].request.n_beams = 2;
    }
    trial_run(trials, core, 0, 2);
    ck_assert_int_eq(count_rows(), 2 * 20 + 2 * 2);
}
END_TEST

/* It computes each of the target's tokens, and each draft token but a round's last. */
START_TEST(a_hybrid_draft_model_goes_on_from_its_last_round) {
    open_core(_i, 2, 16);
    struct error error;
    struct engine_options options = {.max_draft_tokens = MAX_DRAFT_TOKENS};
    struct core *target = core_open(model, fake_device_open(_i),
                                    draft_model_open(core, FAKE_VOCABULARY), &options, &error);
    fake_device_blur(core->forward.device, 8);
    trial_init(&trials[0], 0, 70, 180);
    trial_run(trials, target, 0, 1);
    struct scheduler_counts counts = scheduler_counts(target->scheduler);
    ck_assert_uint_gt(counts.n_accepted_tokens, 90);
    ck_assert_uint_gt(counts.n_draft_tokens, counts.n_accepted_tokens);
    ck_assert_int_le(count_rows(), 250 + (int)counts.n_draft_tokens);
    trial_close_core(target);
}
END_TEST

Suite *test_suite(void) {
    const TTest *tests[] = {
        a_next_turn_resumes_before_the_rewritten_end,
        a_next_turn_resumes_at_the_end_of_a_reply,
        a_large_batch_on_a_gpu_writes_its_states_every_fourth_step,
        a_state_is_saved_where_two_prompts_part,
        a_state_is_saved_at_an_anchor,
        prompts_that_arrive_together_compute_their_system_prompt_once,
        a_running_prompt_saves_for_a_newcomer,
        salts_keep_states_apart,
        a_preempted_sequence_resumes_from_its_furthest_state,
        the_least_recently_used_state_is_evicted,
        each_beam_computes_one_token_a_round,
        a_cancelled_search_leaves_nothing_of_its_beams,
        a_search_of_one_round_frees_nothing_of_the_next_search,
        a_hybrid_draft_model_goes_on_from_its_last_round,
    };
    Suite *suite = suite_create("recurrence");
    TCase *cases = tcase_create("recurrence");
    tcase_add_checked_fixture(cases, NULL, tear_down);
    for (size_t i = 0; i < sizeof(tests) / sizeof(tests[0]); i++) {
        tcase_add_loop_test(cases, tests[i], 0, FAKE_TIMINGS);
    }
    tcase_add_test(cases, a_row_beyond_the_end_is_in_no_saved_state);
    suite_add_tcase(suite, cases);
    return suite;
}
