/* Seeded runs of the scheduler and runner on the fake device, with arrivals, cancels, a tiny pool
 * and small budgets. Every request must get the answer that it would get alone. */
#include <stdlib.h>

#include "base/memory.h"
#include "engine/sequence.h"
#include "tests/support/tiny_tokenizer.h"
#include "tests/support/trial.h"
#include "tests/unit/suite.h"

enum {
    N_SEEDS = 60,
    N_TRIALS = 40,
    /* Each request takes at most a step a token, and as many again for each recomputation. */
    MAX_STEPS = 100000,
};

struct tally {
    uint64_t n_preemptions;
    int n_by_finish[FINISH_DEVICE_FAULT + 1];
};

static void check_accounts(const struct core *core) {
    struct scheduler_counts counts = scheduler_counts(core->scheduler);
    int most_pages = counts.n_running * step_count_pages(core->limits.max_context);
    if (counts.n_pages_held < counts.n_running || counts.n_pages_held > most_pages ||
        counts.n_pages_held > core->forward.n_pages || counts.n_running > core->limits.max_spans) {
        ck_abort_msg("%d sequences hold %d pages", counts.n_running, counts.n_pages_held);
    }
}

/* A seeded count of pairs, each a low token and then a high one. Token i is the byte i. */
static struct grammar *make_grammar(const struct lexicon *lexicon, uint64_t *state) {
    struct rules *rules = rules_new();
    term low = rules_character(rules, &(struct character_range){0, 9}, 1, SPELLING_PLAIN);
    term high = rules_character(rules, &(struct character_range){10, 20}, 1, SPELLING_PLAIN);
    int least = 1 + trial_random(state, 20);
    term pairs = rules_repeat(rules, rules_join(rules, low, high), least, least + 10);
    struct error error;
    struct grammar *grammar = grammar_new(rules, pairs, lexicon, &error);
    ck_assert_msg(grammar != NULL, "%s", error.message);
    return grammar;
}

static void run_trials(struct core *core, struct trial *trials, const struct lexicon *lexicon,
                       uint64_t *state) {
    int arrival_odds = 1 + trial_random(state, 12);
    int n_added = 0;
    for (int n_steps = 0; n_added < N_TRIALS || core_is_busy(core); n_steps++) {
        if (n_steps == MAX_STEPS) {
            ck_abort_msg("the scheduler makes no progress");
        }
        if (n_added < N_TRIALS && trial_random(state, arrival_odds) == 0) {
            struct trial *trial = &trials[n_added];
            trial_init_random(trial, n_added++, state, core->limits.max_context);
            if (trial_random(state, 16) == 0) {
                trial->prompt[trial_random(state, trial->request.n_prompt)] = FAKE_POISON;
            }
            if (trial_random(state, 4) == 0) {
                trial->request.grammar = make_grammar(lexicon, state);
            }
            scheduler_add(core->scheduler, sequence_new(&trial->request));
        }
        if (trial_random(state, 60) == 0) {
            scheduler_cancel(core->scheduler, trial_random(state, N_TRIALS));
        }
        trial_advance(trials, core);
        check_accounts(core);
    }
}

static void simulate(enum fake_timing timing, uint64_t seed, const struct lexicon *lexicon,
                     struct tally *tally) {
    uint64_t state = seed;
    struct engine_options options = {.max_batch = 1 + trial_random(&state, 12)};
    options.max_step_tokens = options.max_batch + trial_random(&state, seed % 2 ? 8 : 200);
    options.kv_tokens = PAGE_TOKENS * (1 + trial_random(&state, 14));
    struct model *model = fake_model_new();
    struct device *device = fake_device_open(timing);
    struct core *core = trial_open_core(model, device, options);

    struct trial *trials = memory_new(N_TRIALS, sizeof(*trials));
    run_trials(core, trials, lexicon, &state);
    for (int i = 0; i < N_TRIALS; i++) {
        trial_compare_with_fake(&trials[i]);
        tally->n_by_finish[trial_finish(&trials[i])]++;
        grammar_release(trials[i].request.grammar);
    }
    tally->n_preemptions += scheduler_counts(core->scheduler).n_preemptions;
    ck_assert_int_eq(fake_device_counts(device).most_marks_pending, timing == FAKE_HOST ? 1 : 2);

    free(trials);
    trial_close_core(core);
    fake_model_free(model);
}

START_TEST(every_request_gets_its_solo_answer) {
    struct tally tally = {0};
    struct tokenizer *tokenizer = tiny_tokenizer_open();
    struct lexicon *lexicon = lexicon_new(tokenizer, FAKE_VOCABULARY);
    for (int seed = 0; seed < N_SEEDS; seed++) {
        simulate(_i, _i * N_SEEDS + seed, lexicon, &tally);
    }
    lexicon_free(lexicon);
    tokenizer_close(tokenizer);
    ck_assert_uint_gt(tally.n_preemptions, N_SEEDS);
    for (int finish = FINISH_LENGTH; finish <= FINISH_BAD_LOGITS; finish++) {
        ck_assert_int_gt(tally.n_by_finish[finish], N_SEEDS);
    }
}
END_TEST

/* Chance seldom brings this about: the older sequence must grow twice during one prompt. */
START_TEST(a_prompt_preempted_while_it_is_scored_repeats_no_token) {
    static struct trial trials[2];
    struct engine_options options = {.max_step_tokens = 2, .kv_tokens = 5 * PAGE_TOKENS};
    struct model *model = fake_model_new();
    struct core *core = trial_open_core(model, fake_device_open(_i), options);
    trial_init(&trials[0], 0, 60, 190);
    trial_init(&trials[1], 1, 190, 2);
    trials[1].request.score_prompt = true;
    trial_run(trials, core, 0, 2);
    ck_assert_uint_eq(scheduler_counts(core->scheduler).n_preemptions, 1);
    trial_compare_with_fake(&trials[0]);
    trial_compare_with_fake(&trials[1]);
    trial_close_core(core);
    fake_model_free(model);
}
END_TEST

Suite *test_suite(void) {
    Suite *suite = suite_create("simulation");
    TCase *cases = tcase_create("simulation");
    tcase_set_timeout(cases, 120);
    tcase_add_loop_test(cases, every_request_gets_its_solo_answer, 0, FAKE_TIMINGS);
    tcase_add_loop_test(cases, a_prompt_preempted_while_it_is_scored_repeats_no_token, 0,
                        FAKE_TIMINGS);
    suite_add_tcase(suite, cases);
    return suite;
}
