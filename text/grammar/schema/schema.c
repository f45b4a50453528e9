/* Builds the term for a conjunction of schemas. Results are memoized, and meeting one that is still
 * being built makes a recursive term. */
#include "text/grammar/schema/schema.h"

#include <string.h>

#include "base/memory.h"
#include "text/grammar/schema/schema_node.h"

enum {
    /* Of values and choices inside each other, through references too. */
    MAX_DEPTH = 256,
    VALUE_STEPS = 128,
};

/* Hand-written schemas often leave out `type`. Any number would then be valid where properties are
 * listed, but nobody asked for one. */
static unsigned wanted_types(const struct conjunction *conjunction, unsigned types) {
    unsigned described = 0;
    for (int i = 0; i < conjunction->count; i++) {
        const struct node *node = conjunction->nodes[i];
        described |= (node->lists_properties ? TYPE_OBJECT : 0) |
                     (node->items || node->prefix.count > 0 ? TYPE_ARRAY : 0) |
                     (node->has_text ? TYPE_STRING : 0);
    }
    return types == TYPE_ANY && described != 0 ? described : types;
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

/* Joins by halves, so that a long enum makes no long chain. */
static term of_each_choice(struct compiler *compiler, struct conjunction *conjunction, int index,
                           struct node **choices, size_t n_choices) {
    if (compiler->has_failed) {
        return TERM_NOTHING;
    }
    if (n_choices > 1) {
        size_t half = n_choices / 2;
        term one = of_each_choice(compiler, conjunction, index, choices, half);
        term other = of_each_choice(compiler, conjunction, index, choices + half, n_choices - half);
        return rules_either(compiler->rules, one, other);
    }
    int count = conjunction->count;
    conjunction_add(compiler, conjunction, choices[0]);
    term result = make_choices(compiler, conjunction, index + 1);
    conjunction->count = count;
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
    int index = conjunction_next_choice(conjunction, start);
    if (index == conjunction->count) {
        schema_spend(compiler, VALUE_STEPS);
        result = of_each_type(compiler, conjunction, &limits);
    } else {
        const struct node *node = conjunction->nodes[index];
        if (node->is_exclusive) {
            conjunction_add(compiler, conjunction, node->tag);
            conjunction_check_exclusive(compiler, conjunction, index);
        }
        result =
            of_each_choice(compiler, conjunction, index, node->choices.items, node->choices.count);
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

/* The texts of the schema that are of one of the types. */
static bool compile(struct rules *rules, const cJSON *schema, unsigned types, term *out,
                    struct error *error) {
    struct compiler compiler = {
        .rules = rules, .root = schema, .gap = schema_gap(rules), .error = error};
    compiler.any = schema_node_of_types(&compiler, schema, TYPE_ANY);
    compiler.any_string = schema_node_of_types(&compiler, schema, TYPE_STRING);
    struct conjunction root = conjunction_of(&compiler, schema_read_nodes(&compiler));
    if (types != TYPE_ANY) {
        conjunction_add(&compiler, &root, schema_node_of_types(&compiler, schema, types));
    }
    *out = schema_value(&compiler, &root);
    if (schema_spend(&compiler, 0) && *out == TERM_NOTHING) {
        schema_fail(&compiler, schema, "no value can be written that meets it");
    }
    schema_nodes_free(&compiler);
    return !compiler.has_failed;
}

bool schema_read(struct rules *rules, const cJSON *schema, term *out, struct error *error) {
    return compile(rules, schema, TYPE_ANY, out, error);
}

term schema_any_object(struct rules *rules) {
    static const cJSON ANYTHING = {.type = cJSON_True};
    /* Only full rules can fail this, and grammar_new reports those. */
    struct error error;
    term object;
    return compile(rules, &ANYTHING, TYPE_OBJECT, &object, &error) ? object : TERM_NOTHING;
}
