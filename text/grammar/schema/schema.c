/* Builds the term for a conjunction of schemas. Results are memoized, and meeting one that is still
 * being built makes a recursive term. */
#include "text/grammar/schema/schema.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "base/memory.h"
#include "text/grammar/schema/schema_node.h"

enum {
    /* Of values and choices inside each other, through references too. */
    MAX_DEPTH = 256,
    VALUE_STEPS = 128,
    /* Of the ways in which an object can fail all the rivals of a `oneOf` branch. Few of a rival's
     * ways survive, however many it has. */
    MAX_COMBINATIONS = 512,
    MAX_LIKELY_WAYS = 8,
};

/* Hand-written schemas often leave out `type`. Any number would then be valid where properties are
 * listed, but nobody asked for one. */
static unsigned wanted_types(const struct conjunction *conjunction, unsigned types) {
    unsigned described = 0;
    for (int i = 0; i < conjunction->count; i++) {
        const struct node *node = conjunction->nodes[i];
        if (node->states_type) {
            return types;
        }
        described |= (node->lists_properties ? TYPE_OBJECT : 0) |
                     (node->items || node->prefix.count > 0 ? TYPE_ARRAY : 0) |
                     (node->has_text ? TYPE_STRING : 0);
    }
    return types & described ? types & described : types;
}

static term of_each_type(struct compiler *compiler, const struct conjunction *conjunction,
                         const struct limits *limits) {
    static const struct {
        unsigned types;
        const char *word;
        term (*build)(struct compiler *, const struct conjunction *, const struct limits *);
    } KINDS[] = {
        {TYPE_NULL, "null", NULL},          {TYPE_FALSE, "false", NULL},
        {TYPE_TRUE, "true", NULL},          {TYPE_NUMBER, NULL, schema_number},
        {TYPE_STRING, NULL, schema_string}, {TYPE_ARRAY, NULL, schema_array},
        {TYPE_OBJECT, NULL, schema_object},
    };
    unsigned types = wanted_types(conjunction, limits->types);
    term result = TERM_NOTHING;
    for (size_t i = 0; i < COUNT_OF(KINDS); i++) {
        if (types & KINDS[i].types) {
            term kind = KINDS[i].build ? KINDS[i].build(compiler, conjunction, limits)
                                       : schema_literal(compiler->rules, KINDS[i].word);
            result = rules_either(compiler->rules, result, kind);
        }
    }
    return result;
}

static term make_choices(struct compiler *compiler, struct conjunction *conjunction, int start);

/* The choice that the node at `index` offers. */
struct fork {
    int index;
    const struct nodes *choices;
    bool *overlaps; /* of a `oneOf`: [choices][choices], whether a value may meet both */
};

static bool *find_overlaps(struct compiler *compiler, struct conjunction *conjunction,
                           const struct fork *fork) {
    size_t n_choices = fork->choices->count;
    if (!schema_spend(compiler, n_choices * n_choices)) {
        return NULL;
    }
    bool *overlaps = memory_new(n_choices * n_choices, sizeof *overlaps);
    int count = conjunction->count;
    for (size_t other = 1; other < n_choices && !compiler->has_failed; other++) {
        for (size_t one = 0; one < other; one++) {
            conjunction_add(compiler, conjunction, fork->choices->items[one]);
            conjunction_add(compiler, conjunction, fork->choices->items[other]);
            overlaps[one * n_choices + other] = overlaps[other * n_choices + one] =
                conjunction_may_be_met(compiler, conjunction, fork->index + 1);
            conjunction->count = count;
        }
    }
    return overlaps;
}

/* A choice about one property often clashes with what is settled. Seeing that at once keeps it from
 * multiplying with all the later choices. */
static bool is_hopeless(struct compiler *compiler, struct conjunction *conjunction,
                        const struct node *choice) {
    if (choice->lists_properties || choice->properties.count != 1) {
        return false;
    }
    if (!conjunction_may_be_met(compiler, conjunction, conjunction->count)) {
        return true;
    }
    if (choice->required.count == 0) {
        return false;
    }
    struct conjunction value = conjunction_of_member(compiler, conjunction, choice->required.items);
    return schema_value(compiler, &value) == TERM_NOTHING;
}

/* Adds the negation of each branch that may overlap the chosen one. */
static void exclude_rivals(struct compiler *compiler, struct conjunction *conjunction,
                           const struct fork *fork, size_t chosen) {
    const struct nodes *choices = fork->choices;
    size_t n_combinations = 1;
    uint64_t added = 0;
    for (size_t i = 0; i < choices->count && !compiler->has_failed; i++) {
        if (!fork->overlaps[chosen * choices->count + i]) {
            continue;
        }
        struct node *negation = schema_negate(compiler, choices->items[i]);
        int index = conjunction->count;
        conjunction_add(compiler, conjunction, negation);
        added |= conjunction->count > index ? UINT64_C(1) << index : 0;
        const struct nodes *ways = schema_ways(compiler, negation);
        size_t n_ways = 0;
        for (size_t j = 0; j < ways->count && n_ways < MAX_LIKELY_WAYS; j++) {
            n_ways += ways->items[j]->limits.types == TYPE_OBJECT;
        }
        n_combinations = MIN(n_combinations * MAX(n_ways, 1), MAX_COMBINATIONS + 1);
    }
    conjunction->greedy |= n_combinations > MAX_COMBINATIONS ? added : 0;
}

/* Joins by halves, so that a long enum makes no long chain. */
static term of_each_choice(struct compiler *compiler, struct conjunction *conjunction,
                           const struct fork *fork, size_t first, size_t n_choices) {
    if (compiler->has_failed || n_choices == 0) {
        return TERM_NOTHING;
    }
    if (n_choices > 1) {
        size_t half = n_choices / 2;
        term one = of_each_choice(compiler, conjunction, fork, first, half);
        term other = of_each_choice(compiler, conjunction, fork, first + half, n_choices - half);
        return rules_either(compiler->rules, one, other);
    }
    const struct nodes *choices = fork->choices;
    int count = conjunction->count;
    uint64_t greedy = conjunction->greedy;
    conjunction_add(compiler, conjunction, choices->items[first]);
    if (fork->overlaps) {
        exclude_rivals(compiler, conjunction, fork, first);
    }
    term result = is_hopeless(compiler, conjunction, choices->items[first])
                      ? TERM_NOTHING
                      : make_choices(compiler, conjunction, fork->index + 1);
    conjunction->count = count;
    conjunction->greedy = greedy;
    return result;
}

static term of_negation(struct compiler *compiler, struct conjunction *conjunction, int index) {
    struct node *negation = conjunction->nodes[index];
    if (conjunction_has(conjunction, negation->negated)) {
        return TERM_NOTHING;
    }
    int count = conjunction->count;
    conjunction_add(compiler, conjunction, negation->negated);
    bool holds_already = !conjunction_may_be_met(compiler, conjunction, count);
    conjunction->count = count;
    if (holds_already) {
        return make_choices(compiler, conjunction, index + 1);
    }
    struct fork fork = {.index = index, .choices = schema_ways(compiler, negation)};
    if (!(conjunction->greedy >> index & 1)) {
        return of_each_choice(compiler, conjunction, &fork, 0, fork.choices->count);
    }
    term objects = TERM_NOTHING;
    term others = TERM_NOTHING;
    for (size_t i = 0; i < fork.choices->count && schema_spend(compiler, 1); i++) {
        if (fork.choices->items[i]->limits.types != TYPE_OBJECT) {
            term way = of_each_choice(compiler, conjunction, &fork, i, 1);
            others = rules_either(compiler->rules, others, way);
        } else if (objects == TERM_NOTHING) {
            objects = of_each_choice(compiler, conjunction, &fork, i, 1);
        }
    }
    return rules_either(compiler->rules, objects, others);
}

static term of_branches(struct compiler *compiler, struct conjunction *conjunction, int index) {
    const struct node *node = conjunction->nodes[index];
    struct fork fork = {.index = index, .choices = &node->choices};
    if (node->is_exclusive) {
        conjunction_add(compiler, conjunction, node->tag);
        fork.overlaps = find_overlaps(compiler, conjunction, &fork);
    }
    const struct node *outer = compiler->splitting;
    compiler->splitting = node->is_exclusive ? node : outer;
    term result = of_each_choice(compiler, conjunction, &fork, 0, node->choices.count);
    compiler->splitting = outer;
    free(fork.overlaps);
    return result;
}

/* The choices before `start` are made. May leave more nodes in the conjunction. */
static term make_choices(struct compiler *compiler, struct conjunction *conjunction, int start) {
    struct limits limits = conjunction_limits(compiler, conjunction);
    if (compiler->depth == MAX_DEPTH) {
        schema_fail(compiler, conjunction->nodes[conjunction->count - 1]->source,
                    "it lies more than %d schemas deep", MAX_DEPTH);
    }
    if (!schema_spend(compiler, 16 + 2 * (size_t)conjunction->count) || limits.types == 0) {
        return TERM_NOTHING;
    }
    compiler->depth++;
    term result;
    int index = start;
    while (index < conjunction->count && conjunction->nodes[index]->choices.count == 0 &&
           !conjunction->nodes[index]->negated) {
        index++;
    }
    if (index == conjunction->count) {
        schema_spend(compiler, VALUE_STEPS);
        result = of_each_type(compiler, conjunction, &limits);
    } else if (conjunction->nodes[index]->negated) {
        result = of_negation(compiler, conjunction, index);
    } else {
        result = of_branches(compiler, conjunction, index);
    }
    compiler->depth--;
    return result;
}

static bool are_same(const struct conjunction *one, const struct conjunction *other) {
    return one->count == other->count &&
           memcmp(one->nodes, other->nodes, (size_t)one->count * sizeof(struct node *)) == 0;
}

term schema_value(struct compiler *compiler, const struct conjunction *conjunction) {
    struct node *last = conjunction->nodes[conjunction->count - 1];
    for (struct memo *memo = last->memos; memo && schema_spend(compiler, 4); memo = memo->next) {
        if (are_same(&memo->conjunction, conjunction)) {
            if (!memo->is_built && memo->result == TERM_NOTHING) {
                memo->result = rules_declare(compiler->rules);
            }
            return memo->result;
        }
    }
    if (!schema_spend(compiler, sizeof(struct memo))) {
        return TERM_NOTHING;
    }
    struct memo *memo = memory_new(1, sizeof *memo);
    *memo = (struct memo){.conjunction = *conjunction, .result = TERM_NOTHING, .next = last->memos};
    last->memos = memo;

    struct conjunction chosen = *conjunction;
    term result = make_choices(compiler, &chosen, 0);
    if (memo->result == TERM_NOTHING) {
        memo->result = result;
    } else {
        rules_define(compiler->rules, memo->result, result);
    }
    memo->is_built = true;
    return memo->result;
}

/* The texts of `part` that are of one of the types. `compiler` holds only its settings. */
static bool compile(struct compiler compiler, const cJSON *part, unsigned types, term *out) {
    compiler.gap = schema_gap(compiler.rules);
    compiler.any = schema_node_of_types(&compiler, part, TYPE_ANY);
    compiler.any_string = schema_node_of_types(&compiler, part, TYPE_STRING);
    struct conjunction start = conjunction_of(&compiler, schema_read_nodes(&compiler, part));
    if (types != TYPE_ANY) {
        conjunction_add(&compiler, &start, schema_node_of_types(&compiler, part, types));
    }
    *out = schema_value(&compiler, &start);
    bool ok = schema_spend(&compiler, 0);
    schema_nodes_free(&compiler);
    return ok;
}

static bool read_whole(struct compiler compiler, term *out) {
    compiler.spelling = SPELLING_JSON;
    return compile(compiler, compiler.root, TYPE_ANY, out) &&
           (*out != TERM_NOTHING ||
            schema_fail(&compiler, compiler.root, "no value can be written that meets it"));
}

bool schema_read(struct rules *rules, const cJSON *schema, term *out, struct error *error) {
    return read_whole((struct compiler){.rules = rules, .root = schema, .error = error}, out);
}

bool schema_read_open(struct rules *rules, const cJSON *schema, term *out, struct error *error) {
    struct compiler compiler = {.rules = rules, .root = schema, .error = error};
    compiler.allows_unlisted = true;
    return read_whole(compiler, out);
}

bool schema_read_part(struct rules *rules, const cJSON *root, const cJSON *part,
                      enum schema_form form, term *out, struct error *error) {
    static const unsigned TYPES[] = {
        [SCHEMA_JSON] = TYPE_ANY,
        [SCHEMA_JSON_BUT_STRINGS] = TYPE_ANY & ~TYPE_STRING,
        [SCHEMA_RAW_STRING] = TYPE_STRING,
    };
    struct compiler compiler = {.rules = rules, .root = root, .error = error};
    compiler.spelling = form == SCHEMA_RAW_STRING ? SPELLING_PLAIN : SPELLING_JSON;
    return compile(compiler, part, TYPES[form], out);
}

term schema_any_object(struct rules *rules) {
    static const cJSON ANYTHING = {.type = cJSON_True};
    /* Only full rules can fail this, and grammar_new reports those. */
    struct error error;
    struct compiler compiler = {
        .rules = rules, .root = &ANYTHING, .spelling = SPELLING_JSON, .error = &error};
    term object;
    return compile(compiler, &ANYTHING, TYPE_OBJECT, &object) ? object : TERM_NOTHING;
}
