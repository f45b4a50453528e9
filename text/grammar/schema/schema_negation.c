/* Negation, pushed one level inwards by De Morgan's laws. A value fails a node by failing any one
 * of its keywords, and each of those ways is an ordinary node, whose subschemas are negations
 * again. They are listed only when a term needs them, so recursive schemas can be negated. */
#include <math.h>

#include "base/memory.h"
#include "text/grammar/schema/schema_node.h"

struct negator {
    struct compiler *compiler;
    const struct node *node; /* to fail */
    struct nodes *ways;
};

struct node *schema_negate(struct compiler *compiler, struct node *node) {
    if (!node->negation) {
        node->negation = schema_node_of_types(compiler, node->source, TYPE_ANY);
        node->negation->negated = node;
        node->negation->negation = node;
    }
    return node->negation;
}

struct node *schema_node_with(struct compiler *compiler, const cJSON *source,
                              struct property property, struct node *value) {
    struct node *node = schema_node_of_types(compiler, source, TYPE_OBJECT);
    property.value = value ? value : compiler->any;
    schema_properties_add(&node->properties, property);
    schema_properties_add(&node->required, property);
    return node;
}

struct node *schema_node_without(struct compiler *compiler, const cJSON *source,
                                 struct property property, unsigned types) {
    struct node *node = schema_node_of_types(compiler, source, types);
    property.value = schema_node_of_types(compiler, source, 0);
    schema_properties_add(&node->properties, property);
    return node;
}

static struct node *add_way(const struct negator *negator, unsigned types) {
    struct node *way = schema_node_of_types(negator->compiler, negator->node->source, types);
    schema_nodes_add(negator->ways, way);
    return way;
}

static void add_other_texts(const struct negator *negator, term texts) {
    struct compiler *compiler = negator->compiler;
    struct node *way = add_way(negator, TYPE_STRING);
    way->has_text = true;
    way->text = rules_except(compiler->rules, schema_any_text(compiler), texts);
}

static struct count_range *count_of(struct limits *limits, unsigned type) {
    return type == TYPE_STRING  ? &limits->n_characters
           : type == TYPE_ARRAY ? &limits->n_items
                                : &limits->n_members;
}

static void fail_count(const struct negator *negator, unsigned type, struct count_range count) {
    if (count.min > 0) {
        count_of(&add_way(negator, type)->limits, type)->max = count.min - 1;
    }
    if (count.max < NO_MAXIMUM - 1) {
        count_of(&add_way(negator, type)->limits, type)->min = count.max + 1;
    }
}

/* An inexact bound is left out of terms as it is. */
static double just_past(double bound, double direction) {
    return fabs(bound) < SCHEMA_LEAST_INEXACT ? nextafter(bound, direction) : bound;
}

static void fail_as_number(const struct negator *negator) {
    const struct node *node = negator->node;
    struct number_range range = node->limits.value;
    if (range.min > -INFINITY) {
        add_way(negator, TYPE_NUMBER)->limits.value.max = just_past(range.min, -INFINITY);
    }
    if (range.max < INFINITY) {
        add_way(negator, TYPE_NUMBER)->limits.value.min = just_past(range.max, INFINITY);
    }
    if (node->divisor.digits > 0) {
        struct node *way = add_way(negator, node->limits.types & TYPE_NUMBER);
        way->divisor = node->divisor;
        way->is_indivisible = true;
    }
}

static void fail_as_string(const struct negator *negator) {
    const struct node *node = negator->node;
    if (!node->limits.constant) {
        fail_count(negator, TYPE_STRING, node->limits.n_characters);
    }
    if (node->limits.constant || node->pattern || node->format_outline) {
        add_other_texts(negator, schema_possible_text(negator->compiler, node));
    }
}

static bool asks_anything(const struct node *node) {
    return node && (node->asserts || node->all.count > 0);
}

static void fail_as_array(const struct negator *negator) {
    struct compiler *compiler = negator->compiler;
    const struct node *node = negator->node;
    fail_count(negator, TYPE_ARRAY, node->limits.n_items);
    for (size_t i = 0; i < node->prefix.count && schema_spend(compiler, 8 * i); i++) {
        struct node *way = add_way(negator, TYPE_ARRAY);
        way->limits.n_items.min = (int)i + 1;
        while (way->prefix.count < i) {
            schema_nodes_add(&way->prefix, compiler->any);
        }
        schema_nodes_add(&way->prefix, schema_negate(compiler, node->prefix.items[i]));
    }
    if (asks_anything(node->items)) {
        struct node *way = add_way(negator, TYPE_ARRAY);
        way->some_item = schema_negate(compiler, node->items);
        way->some_item_from = node->prefix.count;
    }
    if (node->some_item) {
        add_way(negator, TYPE_ARRAY)->items = schema_negate(compiler, node->some_item);
    }
    if (node->has_unique_items) {
        struct node *way = add_way(negator, TYPE_ARRAY);
        way->limits.n_items.min = 2;
        way->has_repeated_item = true;
    }
}

static struct node *add_some_member(const struct negator *negator, term keys, struct node *value) {
    struct node *way = add_way(negator, TYPE_OBJECT);
    way->some_member = (struct key_rule){.keys = keys, .value = value};
    return way;
}

static void fail_by_unnamed_member(const struct negator *negator) {
    struct compiler *compiler = negator->compiler;
    struct rules *rules = compiler->rules;
    const struct node *node = negator->node;
    term covered = TERM_NOTHING;
    for (size_t i = 0; i < node->patterns.count && !compiler->has_failed; i++) {
        const struct key_rule *pattern = &node->patterns.items[i];
        add_some_member(negator, pattern->keys, schema_negate(compiler, pattern->value));
        covered = rules_either(rules, covered, pattern->possible_keys);
    }
    term quote = schema_literal(rules, "\"");
    term any_key = schema_enclose(rules, quote, schema_any_text(compiler), quote);
    if (asks_anything(node->additional)) {
        for (size_t i = 0; i < node->properties.count; i++) {
            covered = rules_either(rules, covered, node->properties.items[i].key);
        }
        add_some_member(negator, rules_except(rules, any_key, covered),
                        schema_negate(compiler, node->additional));
    }
    if (asks_anything(node->names)) {
        add_some_member(negator, any_key, compiler->any)->some_name =
            schema_negate(compiler, node->names);
    }
}

static void fail_as_object(const struct negator *negator) {
    struct compiler *compiler = negator->compiler;
    const struct node *node = negator->node;
    fail_count(negator, TYPE_OBJECT, node->limits.n_members);
    for (size_t i = 0; i < node->required.count && !compiler->has_failed; i++) {
        schema_nodes_add(negator->ways, schema_node_without(compiler, node->source,
                                                            node->required.items[i], TYPE_OBJECT));
    }
    for (size_t i = 0; i < node->properties.count && !compiler->has_failed; i++) {
        struct property property = node->properties.items[i];
        struct node *value = schema_listed_value(compiler, node, property.name);
        if (asks_anything(value)) {
            schema_nodes_add(negator->ways, schema_node_with(compiler, node->source, property,
                                                             schema_negate(compiler, value)));
        }
    }
    fail_by_unnamed_member(negator);
}

/* By meeting no choice. String constants are taken together, so that a long enum is one node. */
static void fail_every_choice(const struct negator *negator) {
    struct compiler *compiler = negator->compiler;
    const struct nodes *choices = &negator->node->choices;
    struct node *way = add_way(negator, TYPE_ANY);
    term texts = TERM_NOTHING;
    for (size_t i = 0; i < choices->count && !compiler->has_failed; i++) {
        struct node *choice = choices->items[i];
        if (cJSON_IsString(choice->limits.constant)) {
            texts = rules_either(compiler->rules, texts, schema_possible_text(compiler, choice));
        } else {
            schema_nodes_add(&way->all, schema_negate(compiler, choice));
        }
    }
    if (texts != TERM_NOTHING) {
        struct node *other = schema_node_of_types(compiler, way->source, TYPE_ANY);
        struct negator strings = {compiler, negator->node, &other->choices};
        add_way(&strings, TYPE_ANY & ~TYPE_STRING);
        add_other_texts(&strings, texts);
        schema_nodes_add(&way->all, other);
    }
}

static void meet_two_choices(const struct negator *negator) {
    const struct nodes *choices = &negator->node->choices;
    for (size_t other = 1; other < choices->count; other++) {
        for (size_t one = 0; one < other && !negator->compiler->has_failed; one++) {
            struct node *way = add_way(negator, TYPE_ANY);
            schema_nodes_add(&way->all, choices->items[one]);
            schema_nodes_add(&way->all, choices->items[other]);
        }
    }
}

static void list_ways(struct compiler *compiler, const struct node *node, struct nodes *ways) {
    static const struct {
        unsigned types;
        void (*fail)(const struct negator *);
    } KINDS[] = {
        {TYPE_NUMBER, fail_as_number},
        {TYPE_STRING, fail_as_string},
        {TYPE_ARRAY, fail_as_array},
        {TYPE_OBJECT, fail_as_object},
    };
    struct negator negator = {compiler, node, ways};
    if (!schema_spend(compiler, 32)) {
        return;
    }
    if (node->negated) {
        schema_nodes_add(ways, node->negated);
        return;
    }
    if (node->limits.types != TYPE_ANY) {
        add_way(&negator, TYPE_ANY & ~node->limits.types);
    }
    for (size_t i = 0; i < COUNT_OF(KINDS); i++) {
        if (node->limits.types & KINDS[i].types) {
            KINDS[i].fail(&negator);
        }
    }
    if (node->choices.count > 0) {
        fail_every_choice(&negator);
    }
    if (node->is_exclusive) {
        meet_two_choices(&negator);
    }
    for (size_t i = 0; i < node->all.count; i++) {
        list_ways(compiler, node->all.items[i], ways);
    }
}

const struct nodes *schema_ways(struct compiler *compiler, struct node *negation) {
    if (!negation->has_ways) {
        negation->has_ways = true;
        list_ways(compiler, negation->negated, &negation->ways);
    }
    return &negation->ways;
}
