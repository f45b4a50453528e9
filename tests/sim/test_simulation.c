/* Seeded runs of a core on the fake device, with arrivals, cancels, a tiny pool, small budgets and
 * every pair of features. Every request must get the answer that it would get alone. */
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "base/memory.h"
#include "engine/schedule/scheduler_state.h"
#include "tests/support/tiny_tokenizer.h"
#include "tests/support/trial.h"
#include "tests/unit/suite.h"

enum {
    /* Of one set of features on one timing. It goes on until all that can happen has happened. */
    LEAST_RUNS = 1,
    MOST_RUNS = 100,
    N_TRIALS = 32,
    MAX_PAGES = 24,
    /* Each request takes at most a step a token, and as many again for each recomputation. */
    MAX_STEPS = 100000,
};

enum feature {
    CACHE = 1 << 0,
    LOOKUP = 1 << 1,
    DRAFT = 1 << 2, /* in place of lookup */
    BEAMS = 1 << 3,
    GRAMMARS = 1 << 4,
    PENALTIES = 1 << 5,
    SCORES = 1 << 6,
    ALL_FEATURES = (1 << 7) - 1,
};

enum sight {
    PREEMPTION,
    KEPT_GUESS,
    REFUSED_GUESS,
    HIT,
    HIT_ON_ANSWER,
    EVICTION,
    LATE_MASK,
    WHOLE_SEARCH,
    LENGTH_END,
    STOP_END,
    GRAMMAR_END,
    CANCEL,
    BAD_LOGITS,
    N_SIGHTS,
};

/* How a prompt is made from an earlier request. */
enum kin {
    KIN_NONE,
    KIN_IDENTICAL,
    KIN_PREFIX,
    KIN_NEXT_TURN,
};

struct run {
    int features;
    uint64_t state;
    const struct lexicon *lexicon;
    uint64_t *sights; /* [N_SIGHTS] */
    struct model *model;
    struct model *draft_model;
    struct core *core;
    struct trial trials[N_TRIALS];
    int n_added;
    bool has_had_turn[N_TRIALS]; /* it has ended, and had its chance of a next turn */
    /* For a next turn: what it finds cached if nothing is evicted, and where the answer began. */
    int n_findable[N_TRIALS];
    int first_generated[N_TRIALS];
};

static struct run run;

static int pick(int bound) {
    return trial_random(&run.state, bound);
}

/* ---- Late masks ---- */

/* The linker sends the engine's calls here, so that the seed decides which masks are late, and not
 * the clock. */
bool work_on_mask_or_pause(struct matcher matcher, double deadline_seconds,
                           struct mask_progress *progress,
                           uint32_t *mask) __asm__("__wrap_matcher_work_on_mask");

bool work_on_mask_or_pause(struct matcher matcher, double deadline_seconds,
                           struct mask_progress *progress, uint32_t *mask) {
    progress->is_paused = isfinite(deadline_seconds) && pick(5) == 0;
    run.sights[LATE_MASK] += progress->is_paused;
    return progress->is_paused || matcher_fill_mask(matcher, mask);
}

/* ---- Requests ---- */

/* A seeded count of pairs, each a low token and then a high one. Token i is the byte i. */
static struct grammar *make_grammar(void) {
    struct rules *rules = rules_new();
    term low = rules_character(rules, &(struct character_range){0, 11}, 1, SPELLING_PLAIN);
    term high = rules_character(rules, &(struct character_range){10, 22}, 1, SPELLING_PLAIN);
    int least = 1 + pick(40);
    term pairs = rules_repeat(rules, rules_join(rules, low, high), least, least + 10);
    struct error error;
    struct grammar *grammar = grammar_new(rules, pairs, run.lexicon, &error);
    ck_assert_msg(grammar != NULL, "%s", error.message);
    return grammar;
}

/* Its prompt and the tokens that it has been given so far. Returns how many. */
static int read_text(const struct trial *trial, int32_t *text) {
    int length = trial->request.n_prompt;
    memcpy(text, trial->prompt, length * sizeof(*text));
    for (int i = 0; i < trial->n_events; i++) {
        if (trial->events[i].kind == EVENT_TOKEN) {
            text[length++] = trial->events[i].result.chosen.token;
        }
    }
    return length;
}

static void follow(struct trial *trial, const struct trial *earlier, enum kin kin) {
    int32_t text[FAKE_CONTEXT];
    int max_context = run.core->limits.max_context;
    int length = read_text(earlier, text);
    int n_shared = kin == KIN_IDENTICAL ? earlier->request.n_prompt : MIN(length, max_context - 1);
    n_shared -= kin == KIN_PREFIX ? pick(n_shared) : 0;
    int n_prompt = n_shared + (kin == KIN_IDENTICAL ? 0 : pick(MIN(max_context - n_shared, 20)));
    for (int i = 0; i < n_prompt; i++) {
        trial->prompt[i] = i < n_shared ? text[i] : pick(FAKE_POISON);
    }
    struct request *request = &trial->request;
    request->n_prompt = n_prompt;
    request->max_tokens = MIN(request->max_tokens, max_context - n_prompt);
    request->min_tokens = MIN(request->min_tokens, request->max_tokens);
    if (pick(5) > 0) {
        request->cache_salt = earlier->request.cache_salt;
    }
    if (kin == KIN_NEXT_TURN && request->cache_salt == earlier->request.cache_salt) {
        run.n_findable[request->id] = (n_shared - 1) / PAGE_TOKENS * PAGE_TOKENS;
        run.first_generated[request->id] = earlier->request.n_prompt;
    }
}

static bool uses(enum feature feature, int odds) {
    return (run.features & feature) != 0 && pick(odds) == 0;
}

static void choose_options(struct request *request) {
    request->score_prompt = uses(SCORES, 3);
    if (uses(BEAMS, 4)) {
        request->n_beams = 2 + pick(4);
        request->length_penalty = (float)pick(5) / 2;
        int most_tokens = pick(4) ? 12 : 80;
        request->max_tokens = MIN(request->max_tokens, most_tokens);
        request->min_tokens = MIN(request->min_tokens, request->max_tokens);
        request->n_biases = 0;
        request->n_stop_tokens = pick(3);
        return;
    }
    request->sampling.n_top_logprobs = pick(4) ? 0 : 3;
    if (uses(GRAMMARS, 2)) {
        request->grammar = make_grammar();
    }
    if (uses(PENALTIES, 2)) {
        float *penalties[] = {&request->sampling.repetition_penalty,
                              &request->sampling.frequency_penalty,
                              &request->sampling.presence_penalty};
        *penalties[pick(COUNT_OF(penalties))] = 1.5F;
    }
}

static void add_request(enum kin kin, int earlier) {
    static const char *const salts[] = {NULL, NULL, "", "a", "b"};
    if (run.n_added == N_TRIALS) {
        return;
    }
    struct trial *trial = &run.trials[run.n_added];
    trial_init_random(trial, run.n_added++, &run.state, run.core->limits.max_context);
    trial->request.cache_salt = salts[pick(COUNT_OF(salts))];
    trial->request.n_stop_tokens *= pick(2);
    if (kin != KIN_NONE) {
        follow(trial, &run.trials[earlier], kin);
    } else if (pick(10) == 0) {
        trial->prompt[pick(trial->request.n_prompt)] = FAKE_POISON;
    }
    choose_options(&trial->request);
    core_add(run.core, sequence_new(&trial->request));
}

static void add_arrivals(int most_waiting) {
    for (int id = 0; id < run.n_added; id++) {
        enum finish finish = trial_finish(&run.trials[id]);
        if (finish != FINISH_NONE && !run.has_had_turn[id]) {
            run.has_had_turn[id] = true;
            if (finish != FINISH_BAD_LOGITS && pick(3) == 0) {
                add_request(KIN_NEXT_TURN, id);
            }
        }
    }
    if (pick(4) == 0 && scheduler_counts(run.core->scheduler).n_waiting <= most_waiting) {
        bool has_kin = run.n_added > 0 && pick(4) == 0;
        add_request(has_kin ? KIN_PREFIX : KIN_NONE,
                    has_kin ? run.n_added - 1 - pick(MIN(run.n_added, 6)) : 0);
        while (pick(6) == 0) {
            add_request(KIN_IDENTICAL, run.n_added - 1);
        }
    }
}

/* ---- Checks ---- */

/* Each page is free, cached or held, and by just the running sequences that name it. */
static void check_pages(const struct scheduler *scheduler) {
    const struct page_pool *pool = &scheduler->pool;
    int n_holders[MAX_PAGES] = {0};
    int n_places[MAX_PAGES] = {0};
    const struct sequence *sequence;
    TAILQ_FOREACH(sequence, &scheduler->running, link) {
        for (int i = 0; i < sequence->table.n_pages; i++) {
            n_holders[sequence->table.pages[i]]++;
        }
    }
    for (int i = 0; i < pool->n_free; i++) {
        n_places[pool->free_pages[i]]++;
        REQUIRE(pool->pages[pool->free_pages[i]].entry == NULL);
    }
    int n_cached = 0;
    const struct page *page;
    TAILQ_FOREACH(page, &pool->cached, link) {
        n_places[page - pool->pages]++;
        n_cached++;
        REQUIRE(page->entry != NULL);
    }
    REQUIRE(n_cached == pool->n_cached);
    for (int i = 0; i < pool->n_pages; i++) {
        page = &pool->pages[i];
        REQUIRE(page->n_holders == n_holders[i] && n_places[i] + (n_holders[i] > 0) == 1);
        REQUIRE(page->entry == NULL || page->entry->page == i);
    }
}

static void check_accounts(const struct core *core, bool may_cache) {
    struct scheduler_counts counts = scheduler_counts(core->scheduler);
    int n_pages = counts.n_pages_free + counts.n_pages_cached + counts.n_pages_held;
    int most_held = counts.n_running * step_count_pages(core->limits.max_context);
    if (n_pages != core->forward.n_pages || n_pages > MAX_PAGES ||
        counts.n_pages_held < counts.n_running || counts.n_pages_held > most_held ||
        (counts.n_pages_cached > 0 && !may_cache) || counts.n_running > core->limits.max_spans) {
        ck_abort_msg("%d sequences hold %d pages of %d, with %d cached and %d free",
                     counts.n_running, counts.n_pages_held, core->forward.n_pages,
                     counts.n_pages_cached, counts.n_pages_free);
    }
    check_pages(core->scheduler);
}

/* The most of its prompt that a request with the same salt can have computed. */
static int count_shareable(const struct trial *trial) {
    int most = 0;
    for (const struct trial *other = run.trials; other < trial; other++) {
        int32_t text[FAKE_CONTEXT];
        int length = MIN(read_text(other, text), trial->request.n_prompt - 1);
        int n_same = 0;
        while (n_same < length && text[n_same] == trial->prompt[n_same]) {
            n_same++;
        }
        if (other->request.cache_salt == trial->request.cache_salt) {
            most = MAX(most, n_same);
        }
    }
    return most;
}

static void check_hits(const struct trial *trial) {
    int id = (int)trial->request.id;
    int n_cached = trial->events[0].n_cached;
    bool may_hit = (run.features & CACHE) != 0 && !trial->request.score_prompt;
    if (n_cached % PAGE_TOKENS != 0 || n_cached > (may_hit ? count_shareable(trial) : 0)) {
        ck_abort_msg("request %d found %d tokens cached", id, n_cached);
    }
    run.sights[HIT] += n_cached > 0;
    run.sights[HIT_ON_ANSWER] += run.n_findable[id] > 0 && n_cached > run.first_generated[id];
    run.sights[EVICTION] +=
        may_hit && trial->events[0].kind == EVENT_TOKEN && n_cached < run.n_findable[id];
}

static void check_answers(void) {
    for (const struct trial *trial = run.trials; trial < run.trials + run.n_added; trial++) {
        trial_compare_with_fake(trial);
        check_hits(trial);
        enum finish finish = trial_finish(trial);
        run.sights[LENGTH_END] += finish == FINISH_LENGTH;
        run.sights[STOP_END] += finish == FINISH_STOP_TOKEN;
        run.sights[GRAMMAR_END] += finish == FINISH_GRAMMAR;
        run.sights[CANCEL] += finish == FINISH_CANCELLED;
        run.sights[BAD_LOGITS] += finish == FINISH_BAD_LOGITS;
        run.sights[WHOLE_SEARCH] += trial->request.n_beams > 1 && finish == FINISH_LENGTH;
        grammar_release(trial->request.grammar);
    }
    struct scheduler_counts counts = scheduler_counts(run.core->scheduler);
    run.sights[PREEMPTION] += counts.n_preemptions;
    run.sights[KEPT_GUESS] += counts.n_guesses_kept;
    run.sights[REFUSED_GUESS] += counts.n_guesses - counts.n_guesses_kept;
}

/* The first sight that the features allow and was not seen, or the reverse. N_SIGHTS if none. */
static int find_odd_sight(const uint64_t *sights, int features, enum fake_timing timing) {
    static const int causes[N_SIGHTS] = {
        [KEPT_GUESS] = LOOKUP | DRAFT,
        [REFUSED_GUESS] = LOOKUP | DRAFT,
        [HIT] = CACHE,
        [HIT_ON_ANSWER] = CACHE,
        [EVICTION] = CACHE,
        [LATE_MASK] = GRAMMARS,
        [WHOLE_SEARCH] = BEAMS,
        [GRAMMAR_END] = GRAMMARS,
    };
    for (int sight = 0; sight < N_SIGHTS; sight++) {
        bool can_happen = (causes[sight] == 0 || (causes[sight] & features) != 0) &&
                          (sight != LATE_MASK || timing != FAKE_HOST);
        if ((sights[sight] > 0) != can_happen) {
            return sight;
        }
    }
    return N_SIGHTS;
}

/* ---- Runs ---- */

static struct core *open_draft(enum fake_timing timing, const struct engine_options *options) {
    struct engine_options own = {
        .max_batch = 1 + pick(12),
        .kv_tokens = (int64_t)PAGE_TOKENS * (4 + pick(12)),
        .caches_prefixes = options->caches_prefixes,
    };
    return trial_open_core(run.draft_model, fake_device_open(timing), own);
}

static void open_cores(enum fake_timing timing, const struct engine_options *options) {
    struct core *draft = run.features & DRAFT ? open_draft(timing, options) : NULL;
    struct error error;
    run.core = core_open(run.model, fake_device_open(timing), draft, options, &error);
    ck_assert_msg(run.core != NULL, "%s", error.message);
}

static void begin_run(int features, uint64_t seed, const struct lexicon *lexicon,
                      uint64_t *sights) {
    run = (struct run){.features = features, .state = seed, .lexicon = lexicon};
    run.sights = sights;
    run.model = fake_model_new();
    run.draft_model = fake_model_new();
}

static void end_run(void) {
    struct core *draft = run.core->draft.core;
    trial_close_core(run.core);
    if (draft != NULL) {
        trial_close_core(draft);
    }
    fake_model_free(run.draft_model);
    fake_model_free(run.model);
}

static void advance(void) {
    trial_advance(run.trials, run.core);
    check_accounts(run.core, run.features & (CACHE | BEAMS));
    if (run.core->draft.core != NULL) {
        check_accounts(run.core->draft.core, true);
    }
}

static void serve_requests(void) {
    int most_waiting = pick(3);
    for (int n_steps = 0; run.n_added < N_TRIALS || core_is_busy(run.core); n_steps++) {
        if (n_steps == MAX_STEPS) {
            ck_abort_msg("the scheduler makes no progress");
        }
        add_arrivals(most_waiting);
        if (pick(40) == 0) {
            core_cancel(run.core, pick(N_TRIALS));
        }
        advance();
    }
}

static void simulate(enum fake_timing timing) {
    static const int draft_vocabularies[] = {FAKE_VOCABULARY, FAKE_VOCABULARY, 22, 30};
    run.draft_model->vocabulary = draft_vocabularies[pick(COUNT_OF(draft_vocabularies))];
    run.draft_model->max_context = pick(4) == 0 ? 100 : FAKE_CONTEXT;
    int most_guesses = pick(2) ? MAX_GUESSES : 1 + pick(MAX_GUESSES);
    struct engine_options options = {
        .max_batch = pick(5) == 0 ? 1 + pick(3) : 4 + pick(9),
        .kv_tokens = (int64_t)PAGE_TOKENS * (pick(5) == 0 ? 1 + pick(MAX_PAGES) : 4 + pick(9)),
        .caches_prefixes = run.features & CACHE,
        .max_guesses = run.features & (LOOKUP | DRAFT) ? most_guesses : 0,
    };
    options.max_step_tokens = options.max_batch + pick(pick(2) ? 8 : 200);
    open_cores(timing, &options);
    if (run.core->draft.core != NULL) {
        fake_device_blur(run.core->draft.core->forward.device, 8);
    }
    serve_requests();
    check_answers();
    ck_assert_int_eq(fake_device_counts(run.core->forward.device).most_marks_pending,
                     timing == FAKE_HOST ? 1 : 2);
}

/* None, every pair, and all with either source of guesses. */
static bool is_simulated(int features) {
    if ((features & LOOKUP) && (features & DRAFT)) {
        return false;
    }
    return features == 0 || __builtin_popcount(features) == 2 ||
           (features | LOOKUP) == ALL_FEATURES || (features | DRAFT) == ALL_FEATURES;
}

static void simulate_features(int features, enum fake_timing timing,
                              const struct lexicon *lexicon) {
    uint64_t sights[N_SIGHTS] = {0};
    int odd_sight = 0;
    for (int i = 0; i < LEAST_RUNS || odd_sight < N_SIGHTS; i++) {
        ck_assert_msg(i < MOST_RUNS, "features %#x came across sight %d %d times", features,
                      odd_sight, (int)sights[odd_sight % N_SIGHTS]);
        begin_run(features, (i * FAKE_TIMINGS + timing) * (ALL_FEATURES + 1) + features, lexicon,
                  sights);
        simulate(timing);
        end_run();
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

static void draft_and_compare(void *context, const struct step *step) {
    draft_guess(context, step);
    for (int i = 0; i < step->n_spans; i++) {
        const struct sequence *sequence = step->spans[i].sequence;
        struct request request = sequence->request;
        request.n_prompt = sequence->n_tokens;
        request.max_tokens = sequence->guess.count;
        request.score_prompt = false;
        struct event expected[FAKE_CONTEXT];
        int count = request.max_tokens > 0 ? fake_answer(&request, expected) : 0;
        for (int j = 0; j < count; j++) {
            REQUIRE(sequence->tokens[sequence->n_tokens + j] == expected[j].result.chosen.token);
        }
    }
}

/* A draft's faults change no answer, so they show only here. It is the checking model that strays,
 * and after each refusal the draft must again guess what the fake model would draw. */
START_TEST(a_draft_guesses_its_own_answer) {
    for (int caches = 0; caches < 2; caches++) {
        begin_run(DRAFT, 2 * _i + caches, NULL, NULL);
        open_cores(_i, &(struct engine_options){.max_batch = 3,
                                                .kv_tokens = (int64_t)8 * PAGE_TOKENS,
                                                .caches_prefixes = caches,
                                                .max_guesses = MAX_GUESSES});
        fake_device_blur(run.core->forward.device, 8);
        run.core->scheduler->options.guesser.draft = draft_and_compare;
        for (; run.n_added < 12; run.n_added++) {
            struct trial *trial = &run.trials[run.n_added];
            trial_init_random(trial, run.n_added, &run.state, FAKE_CONTEXT);
            trial->request.n_stop_tokens = 0;
        }
        trial_run(run.trials, run.core, 0, run.n_added);
        struct scheduler_counts counts = scheduler_counts(run.core->scheduler);
        ck_assert_uint_gt(counts.n_guesses_kept, 200);
        ck_assert_uint_gt(counts.n_guesses - counts.n_guesses_kept, 20);
        end_run();
    }
}
END_TEST

START_TEST(a_fault_of_the_draft_device_is_reported) {
    begin_run(DRAFT, 0, NULL, NULL);
    open_cores(_i, &(struct engine_options){.max_guesses = MAX_GUESSES});
    fake_device_break(run.core->draft.core->forward.device);
    trial_init(&run.trials[0], 0, 5, 50);
    core_add(run.core, sequence_new(&run.trials[0].request));
    struct error error;
    while (core_advance(run.core, &error)) {
        ck_assert(core_is_busy(run.core));
    }
    ck_assert_str_eq(error.message, "the draft model: the fake device is broken");
    end_run();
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
    tcase_add_loop_test(cases, every_request_gets_its_solo_answer, 0, FAKE_TIMINGS);
    tcase_add_loop_test(cases, a_prompt_preempted_while_it_is_scored_repeats_no_token, 0,
                        FAKE_TIMINGS);
    tcase_add_loop_test(cases, a_draft_guesses_its_own_answer, 0, FAKE_TIMINGS);
    tcase_add_loop_test(cases, a_fault_of_the_draft_device_is_reported, 0, FAKE_TIMINGS);
    suite_add_tcase(suite, cases);
    return suite;
}
