/* Work is rationed by a token bucket. Each call on a matcher adds to its grammar's allowance, up to
 * a cap, so one hard state can use several calls' worth, but a grammar that is hard everywhere soon
 * runs out. */
#include "text/grammar/grammar.h"

#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "base/memory.h"
#include "text/grammar/masks.h"

enum {
    MAX_FACTORED_TERMS = 320000,
    MAX_OWN_TERMS = 1 << 18,
    MAX_SAVED_WORK = 1200000,
    WORK_PER_CALL = 100000,
    MAX_IDLE_STATES = 3072,
    MIN_TERMS_TO_COMPACT = 24000,
};

struct checkpoint {
    struct terms_checkpoint terms;
    struct dfa_checkpoint dfa;
    size_t n_mask_changes;
};

struct grammar {
    atomic_int n_owners;
    struct grammar *parent; /* of a fork; the first grammar owns `compiled` */
    const struct lexicon *lexicon;
    struct rules *compiled;
    term start;

    struct rules *rules; /* a fork of `compiled`, for the derivatives */
    size_t compact_at_terms;
    struct dfa dfa;
    struct mask_cache masks;
    struct checkpoint *checkpoints;
    int n_checkpoints;
    size_t checkpoint_capacity;
};

static void plan_compaction(struct grammar *grammar) {
    const struct rules *rules = grammar->rules;
    size_t n_own = rules->n_terms - rules->n_shared;
    grammar->compact_at_terms = rules->n_terms + n_own / 2 + MIN_TERMS_TO_COMPACT;
}

static void begin_call(struct grammar *grammar) {
    struct rules *rules = grammar->rules;
    bool is_crowded = grammar->dfa.n_states > MAX_IDLE_STATES;
    rules->is_spent = is_crowded && rules->has_checkpoints;
    if (is_crowded && !rules->has_checkpoints) {
        dfa_clear(&grammar->dfa);
    }
    int64_t work = (rules->work_left > 0 ? rules->work_left : 0) + WORK_PER_CALL;
    rules->work_left = work < MAX_SAVED_WORK ? work : MAX_SAVED_WORK;
}

static struct grammar *open_grammar(struct rules *compiled, term start,
                                    const struct lexicon *lexicon) {
    struct grammar *grammar = memory_new(1, sizeof *grammar);
    atomic_init(&grammar->n_owners, 1);
    grammar->lexicon = lexicon;
    grammar->compiled = compiled;
    grammar->start = start;
    grammar->rules = terms_fork(compiled, MAX_OWN_TERMS);
    grammar->rules->work_left = MAX_SAVED_WORK;
    grammar->dfa.rules = grammar->rules;
    dfa_clear(&grammar->dfa);
    plan_compaction(grammar);
    return grammar;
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
    if (terms_node(grammar->rules, grammar->start)->is_dead) {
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
    struct grammar *grammar = open_grammar(rules, start, lexicon);
    if (!check_start(grammar, error)) {
        grammar_release(grammar);
        return NULL;
    }
    return grammar;
}

struct grammar *grammar_fork(struct grammar *grammar) {
    struct grammar *fork = open_grammar(grammar->compiled, grammar->start, grammar->lexicon);
    fork->parent = grammar_share(grammar);
    return fork;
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
    dfa_free(&grammar->dfa);
    rules_free(grammar->rules);
    free(grammar->checkpoints);
    if (grammar->parent) {
        grammar_release(grammar->parent);
    } else {
        rules_free(grammar->compiled);
    }
    free(grammar);
}

size_t grammar_count_bytes(const struct grammar *grammar) {
    if (!grammar) {
        return 0;
    }
    return (grammar->parent ? 0 : terms_count_bytes(grammar->compiled)) +
           terms_count_bytes(grammar->rules) + dfa_count_bytes(&grammar->dfa) +
           mask_cache_count_bytes(&grammar->masks, grammar->lexicon);
}

int grammar_checkpoint(struct grammar *grammar) {
    grammar->checkpoints = memory_grow(grammar->checkpoints, &grammar->checkpoint_capacity,
                                       grammar->n_checkpoints + 1, sizeof *grammar->checkpoints);
    grammar->checkpoints[grammar->n_checkpoints] = (struct checkpoint){
        .terms = terms_checkpoint(grammar->rules),
        .dfa = dfa_checkpoint(&grammar->dfa),
        .n_mask_changes = grammar->masks.n_changes,
    };
    grammar->rules->has_checkpoints = true;
    return grammar->n_checkpoints++;
}

void grammar_roll_back(struct grammar *grammar, int checkpoint) {
    REQUIRE(checkpoint < grammar->n_checkpoints);
    const struct checkpoint *saved = &grammar->checkpoints[checkpoint];
    mask_cache_roll_back(&grammar->masks, saved->n_mask_changes);
    dfa_roll_back(&grammar->dfa, &saved->dfa);
    terms_roll_back(grammar->rules, &saved->terms);
    grammar->n_checkpoints = checkpoint;
    if (checkpoint == 0) {
        grammar_commit(grammar);
    }
}

void grammar_commit(struct grammar *grammar) {
    grammar->n_checkpoints = 0;
    grammar->rules->has_checkpoints = false;
    grammar->rules->decided.count = 0;
    dfa_drop_journal(&grammar->dfa);
    mask_cache_drop_journal(&grammar->masks);
}

struct matcher matcher_start(struct grammar *grammar) {
    return (struct matcher){grammar, grammar->start, TERM_NOTHING};
}

/* Derives byte by byte with the key at hand, which the DFA's states leave out. */
static struct matcher capture_bytes(struct matcher matcher, const uint8_t *bytes, size_t n_bytes) {
    struct rules *rules = matcher.grammar->rules;
    for (size_t i = 0; i < n_bytes; i++) {
        struct byte_set alike = {0};
        rules->captured = matcher.captured;
        matcher.state = terms_derive(rules, matcher.state, bytes[i], &alike);
        rules->captured = TERM_NOTHING;
        term key = matcher.captured == TERM_NOTHING ? TERM_EMPTY : matcher.captured;
        matcher.captured =
            terms_node(rules, matcher.state)->is_capturing
                ? rules_join(rules, key, rules_bytes(rules, (const char *)bytes + i, 1))
                : TERM_NOTHING;
    }
    return matcher;
}

static struct matcher derive_token(struct matcher from, int32_t token) {
    struct grammar *grammar = from.grammar;
    const struct lexicon *lexicon = grammar->lexicon;
    struct matcher to = {grammar, TERM_NOTHING, TERM_NOTHING};
    if (lexicon->is_special[token]) {
        struct byte_set alike = {0};
        to.state = terms_derive(grammar->rules, from.state, N_BYTES + token, &alike);
        return to;
    }
    const uint8_t *bytes = lexicon->bytes + lexicon->starts[token];
    size_t n_bytes = lexicon->starts[token + 1] - lexicon->starts[token];
    bool captures = from.captured != TERM_NOTHING;
    dfa_state state = dfa_state_of(&grammar->dfa, from.state);
    for (size_t i = 0; i < n_bytes; i++) {
        state = dfa_step(&grammar->dfa, state, bytes[i]);
        to.state = grammar->dfa.states[state].id;
        captures |= terms_node(grammar->rules, to.state)->is_capturing;
    }
    return captures && to.state != TERM_NOTHING ? capture_bytes(from, bytes, n_bytes) : to;
}

bool matcher_advance(struct matcher *matcher, int32_t token) {
    struct grammar *grammar = matcher->grammar;
    if (token < 0 || token >= grammar->lexicon->vocabulary) {
        return false;
    }
    begin_call(grammar);
    struct matcher moved = derive_token(*matcher, token);
    if (moved.state == TERM_NOTHING || grammar->rules->is_spent) {
        return false;
    }
    *matcher = moved;
    return true;
}

bool matcher_may_end(struct matcher matcher) {
    return terms_node(matcher.grammar->rules, matcher.state)->may_be_empty;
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

bool grammar_needs_compaction(const struct grammar *grammar) {
    return grammar->rules->n_terms >= grammar->compact_at_terms ||
           grammar->dfa.n_states > MAX_IDLE_STATES;
}

void matcher_compact(struct matcher *matcher) {
    struct grammar *grammar = matcher->grammar;
    REQUIRE(grammar->n_checkpoints == 0);
    if (grammar_needs_compaction(grammar)) {
        dfa_clear(&grammar->dfa);
    }
    if (grammar->rules->n_terms >= grammar->compact_at_terms) {
        mask_cache_free(&grammar->masks);
        term roots[] = {matcher->state, matcher->captured};
        terms_compact(grammar->rules, roots, COUNT_OF(roots));
        *matcher = (struct matcher){grammar, roots[0], roots[1]};
        plan_compaction(grammar);
    }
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
    mask_fill(&grammar->masks, &grammar->dfa, grammar->lexicon, matcher.state, deadline_seconds,
              progress, mask);
    if (grammar->rules->is_spent) {
        return false;
    }
    bool has_way_on = progress->is_paused || matcher_may_end(matcher);
    for (size_t i = 0; !has_way_on && i < grammar->lexicon->mask_words; i++) {
        has_way_on = mask[i] != 0;
    }
    return has_way_on;
}
