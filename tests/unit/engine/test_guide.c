#include <math.h>
#include <string.h>

#include "base/memory.h"
#include "engine/decode/guide.h"
#include "tests/support/random_lexicon.h"
#include "tests/support/trial.h"
#include "tests/unit/suite.h"
#include "text/grammar/regex/regex.h"

enum {
    MAX_TOKENS = 50,
    MAX_DRAFTS = 4,
    N_SIBLINGS = 2,
};

static const struct {
    const char *pattern;
    enum finish finish;
} CASES[] = {
    {"(\\[[a-c ]{1,30}\\]|\"[^\"]*\")*", FINISH_NONE},
    {"(?=.*\\]n\\[).{300,3000}", FINISH_NONE},
    {"(.{1,100} ){1,30}", FINISH_GRAMMAR_LIMIT},
    {"(\\S+\\s*){1,200}", FINISH_NONE},
    {"(.{1,100}\\]){1,40}", FINISH_NONE},
};

static const struct request REQUEST;
static struct lexicon *lexicon;

/* Term ids are given out in order, so equal states show that the caches had the same history. */
struct run {
    int32_t tokens[MAX_TOKENS];
    int32_t states[MAX_TOKENS];
    uint32_t masks[MAX_TOKENS][MASK_WORDS];
    int n_tokens;
    enum finish finish;
};

static void open_lexicon(void) {
    lexicon = random_lexicon_new();
}

static void close_lexicon(void) {
    lexicon_free(lexicon);
}

static struct grammar *compile(const char *pattern) {
    struct rules *rules = rules_new();
    struct error error;
    term start;
    REQUIRE(regex_read(rules, pattern, strlen(pattern), (struct regex_options){0}, &start, &error));
    return grammar_new(rules, start, lexicon, &error);
}

static bool allows(const uint32_t *mask, int32_t token) {
    return mask[token / 32] >> token % 32 & 1;
}

static int32_t sample(const uint32_t *mask, uint64_t *seed) {
    int32_t token = trial_random(seed, VOCABULARY);
    while (!allows(mask, token)) {
        token = (token + 1) % VOCABULARY;
    }
    return token;
}

static void run_alone(struct grammar *grammar, struct run *run) {
    struct guide *guide = guide_new(grammar);
    uint64_t seed = 1;
    for (int i = 0; i < MAX_TOKENS && run->finish == FINISH_NONE; i++) {
        if (!guide_fill_mask(guide, &REQUEST, INFINITY, run->masks[i], MASK_WORDS)) {
            run->finish = guide->failure;
            break;
        }
        run->tokens[i] = sample(run->masks[i], &seed);
        run->finish = guide_accept(guide, run->tokens[i]);
        run->states[run->n_tokens++] = guide->matcher.state;
    }
    ck_assert_uint_lt(grammar_count_bytes(guide->matcher.grammar), 32 << 20);
    guide_free(guide);
}

/* One step of the engine, with drafts that are mostly right. Returns the drafts that were used. */
static int take_step(struct guide *guide, const struct run *alone, struct run *run,
                     uint64_t *seed) {
    int32_t drafts[MAX_DRAFTS] = {0};
    int n_drafts = trial_random(seed, MAX_DRAFTS + 1);
    for (int i = 0; i < n_drafts; i++) {
        bool is_right = run->n_tokens + i < alone->n_tokens && trial_random(seed, 3) > 0;
        drafts[i] = is_right ? alone->tokens[run->n_tokens + i] : trial_random(seed, N_TOKENS);
    }
    n_drafts = guide_count_allowed(guide, drafts, n_drafts);
    uint32_t masks[1 + MAX_DRAFTS][MASK_WORDS];
    double deadline = trial_random(seed, 2) ? 0 : INFINITY;
    if (!guide_fill_mask(guide, &REQUEST, deadline, masks[0], MASK_WORDS)) {
        run->finish = guide->failure;
        return 0;
    }
    deadline = trial_random(seed, 8) ? INFINITY : 0;
    guide_fill_draft_masks(guide, &REQUEST, drafts, n_drafts, deadline, masks[1], MASK_WORDS);
    int n_used = 0;
    /* A step may also be thrown away, or end at any row. */
    for (int i = 0; run->n_tokens < alone->n_tokens && trial_random(seed, 8) > 0; i++) {
        int32_t token = alone->tokens[run->n_tokens];
        if (i > 0 && !allows(masks[i], token)) {
            break;
        }
        n_used = i;
        run->tokens[run->n_tokens] = token;
        memcpy(run->masks[run->n_tokens], masks[i], sizeof masks[i]);
        run->finish = guide_accept(guide, token);
        run->states[run->n_tokens++] = guide->matcher.state;
        if (run->finish != FINISH_NONE || i == n_drafts || drafts[i] != token) {
            break;
        }
    }
    return n_used;
}

static void step_sibling(struct guide *guide, uint64_t *seed) {
    uint32_t mask[MASK_WORDS];
    if (guide_fill_mask(guide, &REQUEST, 0, mask, MASK_WORDS)) {
        guide_accept(guide, sample(mask, seed));
    }
}

START_TEST(test_siblings_drafts_and_pauses_change_nothing) {
    static struct run alone;
    static struct run run;
    alone = run = (struct run){0};
    struct grammar *grammar = compile(CASES[_i].pattern);
    run_alone(grammar, &alone);
    ck_assert_int_eq(alone.finish, CASES[_i].finish);

    struct guide *guides[1 + N_SIBLINGS];
    for (size_t i = 0; i < COUNT_OF(guides); i++) {
        guides[i] = guide_new(grammar);
    }
    grammar_release(grammar);
    uint64_t seed = 2;
    int n_used = 0;
    for (int step = 0; run.n_tokens < MAX_TOKENS && run.finish == FINISH_NONE; step++) {
        REQUIRE(step < 100 * MAX_TOKENS);
        step_sibling(guides[1 + step % N_SIBLINGS], &seed);
        n_used += take_step(guides[0], &alone, &run, &seed);
    }
    ck_assert(n_used > 0 || alone.finish != FINISH_NONE);
    ck_assert_int_eq(run.finish, alone.finish);
    ck_assert_int_eq(run.n_tokens, alone.n_tokens);
    ck_assert_mem_eq(run.states, alone.states, sizeof run.states);
    ck_assert(memcmp(run.masks, alone.masks, run.n_tokens * sizeof run.masks[0]) == 0);
    for (size_t i = 0; i < COUNT_OF(guides); i++) {
        guide_free(guides[i]);
    }
}
END_TEST

Suite *test_suite(void) {
    Suite *suite = suite_create("guide");
    TCase *cases = tcase_create("all");
    tcase_add_unchecked_fixture(cases, open_lexicon, close_lexicon);
    tcase_add_loop_test(cases, test_siblings_drafts_and_pauses_change_nothing, 0, COUNT_OF(CASES));
    suite_add_tcase(suite, cases);
    return suite;
}
