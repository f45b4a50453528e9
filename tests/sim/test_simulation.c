/* Seeded runs of a core on the fake device, with arrivals, cancels, a tiny pool, small budgets and
 * every pair of features. Every request must get the answer that it would get alone. */
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "base/memory.h"
#include "engine/draft_model.h"
#include "engine/schedule/scheduler_state.h"
#include "tests/support/tiny_tokenizer.h"
#include "tests/support/trial.h"
#include "tests/unit/suite.h"

enum {
    /* Of one set of features on one timing. It goes on until all that can happen has happened. */
    LEAST_RUNS = 1,
    MOST_RUNS = 100,
    N_TRIALS = 32,
    MAX_FULL_PAGES = 24,
    MAX_PAGES = FAKE_LAYERS * MAX_FULL_PAGES,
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
    WINDOWS = 1 << 7,
    ALL_FEATURES = (1 << 8) - 1,
};

enum sight {
    PREEMPTION,
    DISPLACEMENT,
    TRIMMED_PAGE,
    FORK,
    ACCEPTED_DRAFT,
    REJECTED_DRAFT,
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
    struct core *draft_core;
    int windows[FAKE_LAYERS];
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

static void make_request(enum kin kin, int earlier) {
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
    memcpy(trial->windows, run.windows, sizeof(run.windows));
}

/* Adds the trials from `first` on as one party. */
static void submit(int first) {
    struct sequence *sequences[N_TRIALS];
    for (int id = first; id < run.n_added; id++) {
        const struct request *request = &run.trials[id].request;
        sequences[id] =
            id == first ? sequence_new(request) : sequence_new_sibling(request, sequences[first]);
    }
    for (int id = first; id < run.n_added; id++) {
        core_add(run.core, sequences[id]);
    }
}

static void add_arrivals(int most_waiting) {
    for (int id = 0; id < run.n_added; id++) {
        enum finish finish = trial_finish(&run.trials[id]);
        if (finish != FINISH_NONE && !run.has_had_turn[id]) {
            run.has_had_turn[id] = true;
            if (finish != FINISH_BAD_LOGITS && pick(3) == 0) {
                int first = run.n_added;
                make_request(KIN_NEXT_TURN, id);
                submit(first);
            }
        }
    }
    if (pick(4) == 0 && scheduler_counts(run.core->scheduler).n_waiting <= most_waiting) {
        bool has_kin = run.n_added > 0 && pick(4) == 0;
        int first = run.n_added;
        make_request(has_kin ? KIN_PREFIX : KIN_NONE,
                     has_kin ? run.n_added - 1 - pick(MIN(run.n_added, 6)) : 0);
        for (int n_more = pick(5) == 0 ? 1 + pick(5) : 0; n_more > 0; n_more--) {
            make_request(pick(3) ? KIN_IDENTICAL : KIN_NONE, run.n_added - 1);
        }
        submit(first);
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
        int n_held = 0;
        for (int group = 0; group < pool->groups.count; group++) {
            const struct group_table *table = &sequence->table.groups[group];
            for (int i = table->first; i < sequence->table.n_pages; i++, n_held++) {
                n_holders[table->pages[i]]++;
            }
            run.sights[TRIMMED_PAGE] += table->first > 0;
        }
        REQUIRE(n_held == sequence->table.n_held);
    }
    for (int i = 0; i < pool->n_free; i++) {
        n_places[pool->free_pages[i]]++;
        REQUIRE(pool->pages[pool->free_pages[i]].node == NULL);
    }
    int n_cached = 0;
    const struct page *page;
    TAILQ_FOREACH(page, &pool->cached, link) {
        n_places[page - pool->pages]++;
        n_cached++;
        REQUIRE(page->node != NULL);
    }
    REQUIRE(n_cached == pool->n_cached);
    for (int i = 0; i < pool->n_pages; i++) {
        page = &pool->pages[i];
        REQUIRE(page->n_holders == n_holders[i] && n_places[i] + (n_holders[i] > 0) == 1);
        REQUIRE(page->node == NULL || page->node->pages[page->group] == i);
    }
}

/* What the parties and the queue count is what their lists hold. */
static void check_parties(const struct scheduler *scheduler) {
    int n_large_running = 0;
    const struct sequence *sequence;
    TAILQ_FOREACH(sequence, &scheduler->running, link) {
        int n_slots = 0;
        int n_running = 0;
        const struct sequence *other;
        TAILQ_FOREACH(other, &scheduler->running, link) {
            n_slots += other->party == sequence->party;
            n_running += other->party == sequence->party && other->state == SEQUENCE_RUNNING;
        }
        REQUIRE(sequence->party->n_slots == n_slots && sequence->party->n_running == n_running);
        n_large_running += sequence->state == SEQUENCE_RUNNING &&
                           queue_is_large(&scheduler->queue, sequence->party);
    }
    REQUIRE(n_large_running == scheduler->n_large_running);
    int n_waiting = 0;
    int n_claims = 0;
    uint64_t turn = 0;
    const struct party *party;
    TAILQ_FOREACH(party, &scheduler->queue.parties, link) {
        REQUIRE(party->turn > turn && party->n_waiting >= MAX(party->n_claims, 1));
        turn = party->turn;
        n_waiting += party->n_waiting;
        n_claims += party->n_claims;
    }
    REQUIRE(n_waiting == scheduler->queue.n_waiting && n_claims == scheduler->queue.n_claims);
    run.sights[DISPLACEMENT] += n_claims > 0;
}

static void check_accounts(const struct core *core, bool may_cache) {
    struct scheduler_counts counts = scheduler_counts(core->scheduler);
    int n_pages = counts.n_pages_free + counts.n_pages_cached + counts.n_pages_held;
    int most_held =
        counts.n_running * groups_count_peak(&core->scheduler->pool.groups, 0,
                                             core->limits.max_context, core->limits.max_rows);
    if (n_pages != core->forward.cache.n_pages || n_pages > MAX_PAGES ||
        counts.n_pages_held < counts.n_running || counts.n_pages_held > most_held ||
        (counts.n_pages_cached > 0 && !may_cache) || counts.n_running > core->limits.max_spans) {
        ck_abort_msg("%d sequences hold %d pages of %d, with %d cached and %d free",
                     counts.n_running, counts.n_pages_held, core->forward.cache.n_pages,
                     counts.n_pages_cached, counts.n_pages_free);
    }
    check_pages(core->scheduler);
    check_parties(core->scheduler);
}

/* The most of its prompt that another request with the same salt can have computed. */
static int count_shareable(const struct trial *trial) {
    int most = 0;
    for (const struct trial *other = run.trials; other < run.trials + run.n_added; other++) {
        int32_t text[FAKE_CONTEXT];
        int length = MIN(read_text(other, text), trial->request.n_prompt - 1);
        int n_same = 0;
        while (n_same < length && text[n_same] == trial->prompt[n_same]) {
            n_same++;
        }
        if (other != trial && other->request.cache_salt == trial->request.cache_salt) {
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
    run.sights[FORK] += fake_device_counts(run.core->forward.device).n_page_copies;
    run.sights[PREEMPTION] += counts.n_preemptions;
    run.sights[ACCEPTED_DRAFT] += counts.n_accepted_tokens;
    run.sights[REJECTED_DRAFT] += counts.n_draft_tokens - counts.n_accepted_tokens;
}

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
    struct proposer *proposer = NULL;
    if (run.features & DRAFT) {
        run.draft_core = open_draft(timing, options);
        proposer = draft_model_open(run.draft_core, FAKE_VOCABULARY);
    }
    struct error error;
    run.core = core_open(run.model, fake_device_open(timing), proposer, options, &error);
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
    trial_close_core(run.core);
    if (run.draft_core != NULL) {
        trial_close_core(run.draft_core);
    }
    fake_model_free(run.draft_model);
    fake_model_free(run.model);
}

static void advance(void) {
    trial_advance(run.trials, run.core);
    check_accounts(run.core, run.features & (CACHE | BEAMS));
    if (run.draft_core != NULL) {
        check_accounts(run.draft_core, true);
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

/* Up to three cache groups, some with padding, and sometimes two layers to a slab. */
static void choose_windows(void) {
    static const int windows[] = {0, 1, 5, PAGE_TOKENS, PAGE_TOKENS + 1, PAGE_TOKENS + 2};
    int usual = windows[1 + pick(COUNT_OF(windows) - 1)];
    for (int i = 0; i < FAKE_LAYERS; i++) {
        run.windows[i] = pick(2) ? usual : windows[pick(COUNT_OF(windows))];
        run.model->layers[i].attention.window = run.windows[i];
        run.draft_model->layers[i].attention.window = run.windows[i];
    }
    int n_heads = 1 + pick(2);
    run.model->layers[0].attention.heads = (struct heads){n_heads, n_heads, 1};
}

static void simulate(enum fake_timing timing) {
    if (run.features & WINDOWS) {
        choose_windows();
    }
    static const int draft_vocabularies[] = {FAKE_VOCABULARY, FAKE_VOCABULARY, 22, 30};
    run.draft_model->vocabulary = draft_vocabularies[pick(COUNT_OF(draft_vocabularies))];
    run.draft_model->max_context = pick(4) == 0 ? 100 : FAKE_CONTEXT;
    int most_draft_tokens = pick(2) ? MAX_DRAFT_TOKENS : 1 + pick(MAX_DRAFT_TOKENS);
    struct engine_options options = {
        .max_batch = pick(5) == 0 ? 1 + pick(3) : 4 + pick(9),
        .kv_tokens = (int64_t)PAGE_TOKENS * (pick(5) == 0 ? 1 + pick(MAX_FULL_PAGES) : 4 + pick(9)),
        .caches_prefixes = run.features & CACHE,
        .max_draft_tokens = run.features & (LOOKUP | DRAFT) ? most_draft_tokens : 0,
    };
    options.max_step_tokens = options.max_batch + pick(pick(2) ? 8 : 200);
    open_cores(timing, &options);
    if (run.draft_core != NULL) {
        fake_device_blur(run.draft_core->forward.device, 8);
    }
    serve_requests();
    check_answers();
    ck_assert_int_eq(fake_device_counts(run.core->forward.device).most_marks_pending,
                     timing == FAKE_HOST ? 1 : 2);
}

/* None, every pair, and all with either proposer. */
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

static const struct proposer_calls *real_calls;

static bool propose_and_compare(struct proposer *proposer, struct draft *const *drafts,
                                int n_drafts, struct error *error) {
    REQUIRE(real_calls->propose(proposer, drafts, n_drafts, error));
    for (int i = 0; i < n_drafts; i++) {
        const struct draft *draft = drafts[i];
        struct request request = *draft->request;
        request.n_prompt = draft->n_tokens;
        request.max_tokens = draft->count;
        request.score_prompt = false;
        struct event expected[FAKE_CONTEXT];
        int count = request.max_tokens > 0 ? fake_answer(&request, run.windows, expected) : 0;
        for (int j = 0; j < count; j++) {
            REQUIRE(draft->tokens[draft->n_tokens + j] == expected[j].result.chosen.token);
        }
    }
    return true;
}

static void spy_on_proposer(void) {
    static struct proposer_calls calls;
    real_calls = run.core->speculation.proposer->calls;
    calls = *real_calls;
    calls.propose = propose_and_compare;
    run.core->speculation.proposer->calls = &calls;
}

/* A draft model's faults change no answer, so they show only here. It is the target model that
 * strays, and after each rejection the draft must again be what the fake model would sample. */
START_TEST(a_draft_model_proposes_its_own_answer) {
    for (int caches = 0; caches < 2; caches++) {
        begin_run(DRAFT, 2 * _i + caches, NULL, NULL);
        open_cores(_i, &(struct engine_options){.max_batch = 3,
                                                .kv_tokens = (int64_t)8 * PAGE_TOKENS,
                                                .caches_prefixes = caches,
                                                .max_draft_tokens = MAX_DRAFT_TOKENS});
        fake_device_blur(run.core->forward.device, 8);
        spy_on_proposer();
        for (; run.n_added < 12; run.n_added++) {
            struct trial *trial = &run.trials[run.n_added];
            trial_init_random(trial, run.n_added, &run.state, FAKE_CONTEXT);
            trial->request.n_stop_tokens = 0;
        }
        trial_run(run.trials, run.core, 0, run.n_added);
        struct scheduler_counts counts = scheduler_counts(run.core->scheduler);
        ck_assert_uint_gt(counts.n_accepted_tokens, 200);
        ck_assert_uint_gt(counts.n_draft_tokens - counts.n_accepted_tokens, 20);
        end_run();
    }
}
END_TEST

START_TEST(a_fault_of_the_draft_device_is_reported) {
    begin_run(DRAFT, 0, NULL, NULL);
    open_cores(_i, &(struct engine_options){.max_draft_tokens = MAX_DRAFT_TOKENS});
    fake_device_break(run.draft_core->forward.device);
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
    tcase_add_loop_test(cases, a_draft_model_proposes_its_own_answer, 0, FAKE_TIMINGS);
    tcase_add_loop_test(cases, a_fault_of_the_draft_device_is_reported, 0, FAKE_TIMINGS);
    suite_add_tcase(suite, cases);
    return suite;
}
