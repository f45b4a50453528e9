/* Seeded runs of a core on the fake device, with arrivals, cancels, a tiny pool, small budgets and
 * every pair of features. Every request must get the answer that it would get alone. */
#include <math.h>

#include "base/memory.h"
#include "engine/schedule/scheduler_state.h"
#include "engine/schedule/sequence.h"
#include "tests/support/sim.h"
#include "tests/support/tiny_tokenizer.h"
#include "tests/unit/suite.h"
#include "text/grammar/grammar.h"

enum {
    /* Of one set of features on one timing. It goes on until all that can happen has happened. */
    LEAST_RUNS = 1,
    MOST_RUNS = 100,
    /* Each request takes at most a step a token, and as many again for each recomputation. */
    MAX_STEPS = 100000,
};

/* ---- The clock ---- */

/* The linker sends the engine's calls here, so that the seed decides which masks are late and what
 * share prefill gets. */
void pick_share(struct prefill_share *share, const struct step *step,
                double seconds) __asm__("__wrap_prefill_share_note");
bool work_on_mask_or_pause(struct matcher matcher, double deadline_seconds,
                           struct mask_progress *progress,
                           uint32_t *mask) __asm__("__wrap_matcher_work_on_mask");

bool work_on_mask_or_pause(struct matcher matcher, double deadline_seconds,
                           struct mask_progress *progress, uint32_t *mask) {
    progress->is_paused = isfinite(deadline_seconds) && sim_pick(5) == 0;
    sim.sights[LATE_MASK] += progress->is_paused;
    return progress->is_paused || matcher_fill_mask(matcher, mask);
}

void pick_share(struct prefill_share *share, const struct step *step, double seconds) {
    (void)step;
    (void)seconds;
    share->n_rows = sim_pick(2) ? share->max_rows : 1 + sim_pick(share->max_rows);
}

/* ---- Runs ---- */

/* The first sight that the features allow and was not seen, or the reverse. N_SIGHTS if none. */
static int find_odd_sight(const uint64_t *sights, int features, enum fake_timing timing) {
    static const int causes[N_SIGHTS] = {
        [ACCEPTED_DRAFT] = LOOKUP | DRAFT,
        [REJECTED_DRAFT] = LOOKUP | DRAFT,
        [TRIMMED_PAGE] = WINDOWS,
        [FORK] = BEAMS,
        [HIT] = CACHE,
        [HIT_ON_ANSWER] = CACHE,
        [EVICTION] = CACHE,
        [LATE_MASK] = GRAMMARS,
        [WHOLE_SEARCH] = BEAMS,
        [GRAMMAR_END] = GRAMMARS,
        [HELD_STATE] = STATES,
        [JOURNAL] = LOOKUP | DRAFT | GRAMMARS,
        [DEFERRED_WRITE] = STATES,
        [ADAPTER_WAIT] = ADAPTERS,
    };
    for (int sight = 0; sight < N_SIGHTS; sight++) {
        bool can_happen = (causes[sight] == 0 || (causes[sight] & features) != 0) &&
                          (sight != LATE_MASK || timing != FAKE_HOST) &&
                          (sight != JOURNAL || (features & STATES) != 0);
        if ((sights[sight] > 0) != can_happen) {
            return sight;
        }
    }
    return N_SIGHTS;
}

static void advance(void) {
    trial_advance(sim.trials, sim.core);
    sim_check_accounts(sim.core, sim.features & (CACHE | BEAMS));
    if (sim.draft_core != NULL) {
        sim_check_accounts(sim.draft_core, true);
    }
}

static void serve_requests(void) {
    int most_waiting = sim_pick(3);
    for (int n_steps = 0; sim.n_added < N_TRIALS || core_is_busy(sim.core); n_steps++) {
        if (n_steps == MAX_STEPS) {
            ck_abort_msg("the scheduler makes no progress");
        }
        sim_add_arrivals(most_waiting);
        if (sim_pick(40) == 0) {
            core_cancel(sim.core, sim_pick(N_TRIALS));
        }
        advance();
    }
}

/* Up to three cache groups, some with padding, and sometimes two layers to a slab. */
static void choose_windows(void) {
    static const int windows[] = {0, 1, 5, PAGE_TOKENS, PAGE_TOKENS + 1, PAGE_TOKENS + 2};
    int usual = windows[1 + sim_pick(COUNT_OF(windows) - 1)];
    for (int i = 0; i < FAKE_LAYERS; i++) {
        sim.windows[i] = sim_pick(2) ? usual : windows[sim_pick(COUNT_OF(windows))];
        sim.model->layers[i].attention.window = sim.windows[i];
        sim.draft_model->layers[i].attention.window = sim.windows[i];
    }
    int n_heads = 1 + sim_pick(2);
    sim.model->layers[0].attention.heads = (struct heads){n_heads, n_heads, 1};
}

/* One or two recurrent layers, which the draft model may have too. */
static void choose_recurrent_layers(void) {
    int first = sim_pick(FAKE_LAYERS);
    bool is_draft_hybrid = sim_pick(4) > 0;
    for (int count = 1 + sim_pick(2); count > 0; count--) {
        int layer = (first + count) % FAKE_LAYERS;
        sim.windows[layer] = sim.draft_model->layers[layer].attention.window = 0;
        fake_model_make_recurrent(sim.model, layer);
        if (is_draft_hybrid) {
            fake_model_make_recurrent(sim.draft_model, layer);
        }
    }
}

static void simulate(enum fake_timing timing) {
    if (sim.features & WINDOWS) {
        choose_windows();
    }
    if (sim.features & STATES) {
        choose_recurrent_layers();
    }
    static const int draft_vocabularies[] = {FAKE_VOCABULARY, FAKE_VOCABULARY, 22, 30};
    sim.draft_model->vocabulary = draft_vocabularies[sim_pick(COUNT_OF(draft_vocabularies))];
    sim.draft_model->max_context = sim_pick(4) == 0 ? 100 : FAKE_CONTEXT;
    int most_draft_tokens = sim_pick(2) ? MAX_DRAFT_TOKENS : 1 + sim_pick(MAX_DRAFT_TOKENS);
    struct engine_options options = {
        .max_batch = sim_pick(5) == 0 ? 1 + sim_pick(3) : 4 + sim_pick(9),
        .kv_tokens = (int64_t)PAGE_TOKENS *
                     (sim_pick(5) == 0 ? 1 + sim_pick(MAX_FULL_PAGES) : 4 + sim_pick(9)),
        .caches_prefixes = sim.features & CACHE,
        .max_draft_tokens = sim.features & (LOOKUP | DRAFT) ? most_draft_tokens : 0,
    };
    if (sim.features & ADAPTERS) {
        options.max_loras = 1 + sim_pick(N_ADAPTERS - 1);
    }
    options.max_step_tokens = options.max_batch + sim_pick(sim_pick(2) ? 8 : 200);
    sim_open_cores(timing, &options);
    if (sim.features & STATES) {
        sim.core->scheduler->limits.min_deferring_rows = sim_pick(4);
    }
    if (sim.draft_core != NULL) {
        fake_device_blur(sim.draft_core->forward.device, 8);
    }
    serve_requests();
    sim_check_answers();
    ck_assert_int_eq(fake_device_counts(sim.core->forward.device).most_marks_pending,
                     timing == FAKE_HOST ? 1 : 2);
}

/* None, every pair, and all with either proposer, each with and without recurrent layers. */
static bool is_simulated(int features) {
    if ((features & LOOKUP) && (features & DRAFT)) {
        return false;
    }
    int others = features & ~STATES;
    return others == 0 || __builtin_popcount(others) == 2 ||
           (others | STATES | LOOKUP) == ALL_FEATURES || (others | STATES | DRAFT) == ALL_FEATURES;
}

static void simulate_features(int features, enum fake_timing timing,
                              const struct lexicon *lexicon) {
    uint64_t sights[N_SIGHTS] = {0};
    int odd_sight = 0;
    for (int i = 0; i < LEAST_RUNS || odd_sight < N_SIGHTS; i++) {
        ck_assert_msg(i < MOST_RUNS, "features %#x came across sight %d %d times", features,
                      odd_sight, (int)sights[odd_sight % N_SIGHTS]);
        sim_begin(features, (i * FAKE_TIMINGS + timing) * (ALL_FEATURES + 1) + features, lexicon,
                  sights);
        simulate(timing);
        sim_end();
        odd_sight = find_odd_sight(sights, features, timing);
    }
}

START_TEST(every_request_gets_its_solo_answer) {
    struct tokenizer *tokenizer = tiny_tokenizer_open();
    struct lexicon *lexicon = lexicon_new(tokenizer, FAKE_VOCABULARY);
    for (int features = 0; features <= ALL_FEATURES; features++) {
        if (is_simulated(features)) {
            simulate_features(features, _i, lexicon);
        }
    }
    lexicon_free(lexicon);
    tokenizer_close(tokenizer);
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

/* One slot, and a stream of overlapping requests for its adapter that would never leave it idle. */
START_TEST(a_busy_adapter_gives_its_slot_to_one_that_waits) {
    static struct trial trials[N_TRIALS];
    struct adapter *adapters[] = {adapter_new(1, "busy", ""), adapter_new(2, "rare", "")};
    struct model *model = fake_model_new();
    struct engine_options options = {.max_loras = 1, .kv_tokens = 64 * PAGE_TOKENS};
    struct core *core = trial_open_core(model, fake_device_open(_i), options);
    for (int id = 0; id < N_TRIALS; id++) {
        trial_init(&trials[id], id, 3, 6);
        trials[id].request.adapter = adapters[id == 2];
        core_add(core, sequence_new(&trials[id].request));
        trial_advance(trials, core);
    }
    ck_assert_int_eq(trial_finish(&trials[2]), FINISH_LENGTH);
    trial_run(trials, core, N_TRIALS, 0);
    for (int id = 0; id < N_TRIALS; id++) {
        trial_compare_with_fake(&trials[id]);
    }
    trial_close_core(core);
    fake_model_free(model);
    adapter_release(adapters[0]);
    adapter_release(adapters[1]);
}
END_TEST

Suite *test_suite(void) {
    Suite *suite = suite_create("simulation");
    TCase *cases = tcase_create("simulation");
    tcase_add_loop_test(cases, every_request_gets_its_solo_answer, 0, FAKE_TIMINGS);
    tcase_add_loop_test(cases, a_prompt_preempted_while_it_is_scored_repeats_no_token, 0,
                        FAKE_TIMINGS);
    tcase_add_loop_test(cases, a_busy_adapter_gives_its_slot_to_one_that_waits, 0, FAKE_TIMINGS);
    suite_add_tcase(suite, cases);
    return suite;
}
