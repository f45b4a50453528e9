/* A matcher's state is the term for the text that may still follow. Each call on a matcher draws
 * on the grammar's allowance of work, which every call tops up: one hard place can take several
 * calls' worth, but a grammar that is hard everywhere soon runs out. */
#include "text/grammar/grammar.h"

#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "base/memory.h"
#include "text/grammar/masks.h"

enum {
    MAX_TERMS = 1 << 19,
    MAX_FACTORED_TERMS = 320000,
    MAX_SAVED_WORK = 1200000,
    WORK_PER_CALL = 100000,
    MAX_IDLE_ROWS = 3072,
    MIN_TERMS_TO_COLLECT = 24000,
};

struct grammar {
    atomic_int n_owners;
    const struct lexicon *lexicon;
    struct rules *rules;
    term start;
    size_t n_built_terms;
    size_t collect_at_terms;
    struct automaton automaton;
    struct mask_cache masks;
};

static void plan_collection(struct grammar *grammar) {
    size_t n_terms = grammar->rules->n_terms;
    grammar->collect_at_terms = n_terms + n_terms / 2 + MIN_TERMS_TO_COLLECT;
}

/* Between calls only matchers' states matter, so this is when the caches can be dropped. */
static void begin_call(struct grammar *grammar) {
    struct rules *rules = grammar->rules;
    bool collects = rules->n_terms >= grammar->collect_at_terms;
    if (collects || grammar->automaton.n_rows > MAX_IDLE_ROWS) {
        automaton_clear(&grammar->automaton);
    }
    if (collects) {
        mask_cache_free(&grammar->masks);
        terms_collect(rules, grammar->n_built_terms);
        plan_collection(grammar);
    }
    int64_t work = (rules->work_left > 0 ? rules->work_left : 0) + WORK_PER_CALL;
    rules->work_left = work < MAX_SAVED_WORK ? work : MAX_SAVED_WORK;
    rules->is_spent = false;
}

static bool check_rules(struct rules *rules, const struct lexicon *lexicon, struct error *error) {
    if (!rules_spend(rules, 0)) {
        return error_set(error, "the grammar is too large or too complex");
    }
    if (rules->intersects_declared) {
        return error_set(error, "the grammar intersects a recursive part with another");
    }
    for (size_t i = 0; i < rules->n_tokens; i++) {
        int32_t id = rules->tokens[i];
        if (id < 0 || id >= lexicon->vocabulary || !lexicon->is_special[id]) {
            return error_set(error, "the grammar names %d, which is not a special token", id);
        }
    }
    return true;
}

static bool check_start(struct grammar *grammar, struct error *error) {
    if (grammar->rules->nodes[grammar->start].is_dead) {
        return error_set(error, "the grammar matches no text");
    }
    if (matcher_is_complete(matcher_start(grammar))) {
        return error_set(error, "the grammar matches only the empty text");
    }
    return true;
}

struct grammar *grammar_new(struct rules *rules, term start, const struct lexicon *lexicon,
                            struct error *error) {
    if (!check_rules(rules, lexicon, error) || !terms_settle(rules, error)) {
        rules_free(rules);
        return NULL;
    }
    rules->max_terms = MAX_FACTORED_TERMS;
    terms_factor(rules, start);
    rules->is_cancelled = NULL;
    struct grammar *grammar = memory_new(1, sizeof *grammar);
    atomic_init(&grammar->n_owners, 1);
    grammar->lexicon = lexicon;
    grammar->rules = rules;
    grammar->start = start;
    grammar->n_built_terms = rules->n_nodes;
    grammar->automaton.rules = rules;
    automaton_clear(&grammar->automaton);
    plan_collection(grammar);
    rules->max_terms = MAX_TERMS;
    rules->work_left = MAX_SAVED_WORK;
    if (!check_start(grammar, error)) {
        grammar_release(grammar);
        return NULL;
    }
    return grammar;
}

struct grammar *grammar_share(struct grammar *grammar) {
    if (grammar) {
        atomic_fetch_add(&grammar->n_owners, 1);
    }
    return grammar;
}

void grammar_release(struct grammar *grammar) {
    if (!grammar || atomic_fetch_sub(&grammar->n_owners, 1) > 1) {
        return;
    }
    mask_cache_free(&grammar->masks);
    automaton_free(&grammar->automaton);
    rules_free(grammar->rules);
    free(grammar);
}

size_t grammar_count_bytes(const struct grammar *grammar) {
    if (!grammar) {
        return 0;
    }
    const struct rules *rules = grammar->rules;
    const struct automaton *automaton = &grammar->automaton;
    return rules->node_capacity * sizeof *rules->nodes + rules->n_slots * sizeof *rules->slots +
           rules->token_capacity * sizeof *rules->tokens +
           (rules->pending.capacity + rules->found.capacity) * sizeof(struct term_pair) +
           automaton->row_capacity * (sizeof *automaton->rows + sizeof *automaton->next);
}

struct matcher matcher_start(struct grammar *grammar) {
    return (struct matcher){grammar, grammar->start};
}

static term derive_token(struct grammar *grammar, term from, int32_t token) {
    const struct lexicon *lexicon = grammar->lexicon;
    if (lexicon->is_special[token]) {
        struct byte_set alike = {0};
        return terms_derive(grammar->rules, from, N_BYTES + token, &alike);
    }
    if (lexicon->starts[token] == lexicon->starts[token + 1]) {
        return TERM_NOTHING;
    }
    row_id row = automaton_row(&grammar->automaton, from);
    for (uint32_t i = lexicon->starts[token]; i < lexicon->starts[token + 1]; i++) {
        row = automaton_step(&grammar->automaton, row, lexicon->bytes[i]);
    }
    return grammar->automaton.rows[row].id;
}

bool matcher_advance(struct matcher *matcher, int32_t token) {
    struct grammar *grammar = matcher->grammar;
    if (token < 0 || token >= grammar->lexicon->vocabulary) {
        return false;
    }
    begin_call(grammar);
    term rest = derive_token(grammar, matcher->state, token);
    if (rest == TERM_NOTHING) {
        return false;
    }
    grammar->rules->nodes[rest].is_held = true;
    matcher->state = rest;
    return true;
}

bool matcher_may_end(struct matcher matcher) {
    return matcher.grammar->rules->nodes[matcher.state].may_be_empty;
}

bool matcher_is_complete(struct matcher matcher) {
    if (!matcher_may_end(matcher)) {
        return false;
    }
    begin_call(matcher.grammar);
    struct rules *rules = matcher.grammar->rules;
    struct symbols untried = terms_first_symbols(rules, matcher.state);
    term next = TERM_NOTHING;
    while (terms_try_symbol(rules, matcher.state, terms_derive, &untried, &next)) {
        if (next != TERM_NOTHING || rules->is_spent) {
            return false;
        }
    }
    return true;
}

bool matcher_fill_mask(struct matcher matcher, uint32_t *mask) {
    return matcher_work_on_mask(matcher, INFINITY, &(struct mask_progress){0}, mask);
}

bool matcher_work_on_mask(struct matcher matcher, double deadline_seconds,
                          struct mask_progress *progress, uint32_t *mask) {
    struct grammar *grammar = matcher.grammar;
    /* A pause earns no work, or load would decide which grammars pass their limit. */
    if (!progress->is_paused) {
        begin_call(grammar);
    }
    grammar->rules->is_spent = false;
    mask_fill(&grammar->masks, &grammar->automaton, grammar->lexicon, matcher.state,
              deadline_seconds, progress, mask);
    if (grammar->rules->is_spent) {
        return false;
    }
    bool has_way_on = progress->is_paused || matcher_may_end(matcher);
    for (size_t i = 0; !has_way_on && i < grammar->lexicon->mask_words; i++) {
        has_way_on = mask[i] != 0;
    }
    return has_way_on;
}
