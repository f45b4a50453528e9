/* What several schemas ask of one value together, and proofs that nothing meets them all. */
#include <math.h>

#include "text/grammar/schema/schema_node.h"

enum {
    /* How far into arrays and objects a proof looks. */
    MAX_PROOF_DEPTH = 3,
    PROOF_STEPS = 16,
};

bool conjunction_has(const struct conjunction *conjunction, const struct node *node) {
    for (int i = 0; i < conjunction->count; i++) {
        if (conjunction->nodes[i] == node) {
            return true;
        }
    }
    return false;
}

void conjunction_add(struct compiler *compiler, struct conjunction *conjunction,
                     struct node *node) {
    if (!node || !schema_spend(compiler, 1 + (size_t)conjunction->count) ||
        conjunction_has(conjunction, node)) {
        return;
    }
    if (node->asserts && conjunction->count == MAX_CONJUNCTION) {
        schema_fail(compiler, node->source, "more than %d schemas apply to one value",
                    MAX_CONJUNCTION);
        return;
    }
    if (node->asserts) {
        conjunction->nodes[conjunction->count++] = node;
    }
    for (size_t i = 0; i < node->all.count && !compiler->has_failed; i++) {
        conjunction_add(compiler, conjunction, node->all.items[i]);
    }
}

static void narrow(struct count_range *range, struct count_range other) {
    range->min = other.min > range->min ? other.min : range->min;
    range->max = other.max < range->max ? other.max : range->max;
}

static bool are_different_strings(struct compiler *compiler, const cJSON *one, const cJSON *other) {
    return cJSON_IsString(one) && cJSON_IsString(other) &&
           !schema_is_same_text(compiler, one->valuestring, other->valuestring);
}

/* A type whose bounds cross is left out of `types`. */
struct limits conjunction_limits(struct compiler *compiler, const struct conjunction *conjunction) {
    struct limits all = conjunction->nodes[0]->limits;
    for (int i = 1; i < conjunction->count; i++) {
        const struct limits *limits = &conjunction->nodes[i]->limits;
        all.types &=
            are_different_strings(compiler, all.constant, limits->constant) ? 0 : limits->types;
        all.constant = all.constant ? all.constant : limits->constant;
        all.value.min = fmax(all.value.min, limits->value.min);
        all.value.max = fmin(all.value.max, limits->value.max);
        narrow(&all.n_characters, limits->n_characters);
        narrow(&all.n_items, limits->n_items);
        narrow(&all.n_members, limits->n_members);
    }
    unsigned crossed = (all.value.min > all.value.max ? TYPE_NUMBER : 0) |
                       (all.n_characters.min > all.n_characters.max ? TYPE_STRING : 0) |
                       (all.n_items.min > all.n_items.max ? TYPE_ARRAY : 0) |
                       (all.n_members.min > all.n_members.max ? TYPE_OBJECT : 0);
    all.types &= ~crossed;
    return all;
}

/* The first node with choices from `start` on, or the count. */
static int next_choice(const struct conjunction *conjunction, int start) {
    while (start < conjunction->count && conjunction->nodes[start]->choices.count == 0) {
        start++;
    }
    return start;
}

size_t conjunction_prefix_length(const struct conjunction *conjunction) {
    size_t length = 0;
    for (int i = 0; i < conjunction->count; i++) {
        size_t count = conjunction->nodes[i]->prefix.count;
        length = count > length ? count : length;
    }
    return length;
}

struct conjunction conjunction_of(struct compiler *compiler, struct node *node) {
    struct conjunction conjunction = {.nodes = {compiler->any}, .count = 1};
    conjunction_add(compiler, &conjunction, node);
    return conjunction;
}

struct conjunction conjunction_of_item(struct compiler *compiler, const struct conjunction *array,
                                       size_t index) {
    struct conjunction item = conjunction_of(compiler, NULL);
    for (int i = 0; i < array->count; i++) {
        const struct node *node = array->nodes[i];
        conjunction_add(compiler, &item,
                        index < node->prefix.count ? node->prefix.items[index] : node->items);
    }
    return item;
}

struct node *schema_listed_value(struct compiler *compiler, const struct node *object,
                                 const char *name) {
    schema_spend(compiler, 1 + object->properties.count);
    /* Backwards, because the last of a repeated key counts. */
    for (size_t i = object->properties.count; i-- > 0;) {
        if (schema_is_same_text(compiler, object->properties.items[i].name, name)) {
            return object->properties.items[i].value;
        }
    }
    return NULL;
}

static bool matches(struct compiler *compiler, const struct key_rule *pattern, term key) {
    if (!schema_spend(compiler, PROOF_STEPS) ||
        rules_both(compiler->rules, key, pattern->possible_keys) == TERM_NOTHING) {
        return false;
    }
    return rules_both(compiler->rules, key, pattern->keys) != TERM_NOTHING ||
           !schema_spend(compiler, 0) ||
           schema_fail(compiler, pattern->value->source,
                       "patternProperties cannot be enforced, because Python and ECMA-262 may "
                       "differ on whether a named property matches");
}

struct conjunction conjunction_of_member(struct compiler *compiler,
                                         const struct conjunction *object,
                                         const struct property *property) {
    struct conjunction member = conjunction_of(compiler, NULL);
    for (int i = 0; i < object->count; i++) {
        const struct node *node = object->nodes[i];
        struct node *listed = schema_listed_value(compiler, node, property->name);
        conjunction_add(compiler, &member, listed);
        bool is_additional = !listed;
        for (size_t j = 0; j < node->patterns.count && !compiler->has_failed; j++) {
            if (matches(compiler, &node->patterns.items[j], property->key)) {
                conjunction_add(compiler, &member, node->patterns.items[j].value);
                is_additional = false;
            }
        }
        conjunction_add(compiler, &member, is_additional ? node->additional : NULL);
    }
    return member;
}

/* ---- Proofs. Each "may" is false only when it is sure. */

static bool may_be_met(struct compiler *compiler, struct conjunction *conjunction, int start,
                       int depth);

static bool may_be_array(struct compiler *compiler, const struct conjunction *array, int min_items,
                         int depth) {
    size_t n_prefix = conjunction_prefix_length(array);
    for (size_t i = 0; i < (size_t)min_items && i <= n_prefix && !compiler->has_failed; i++) {
        struct conjunction item = conjunction_of_item(compiler, array, i);
        if (!may_be_met(compiler, &item, 0, depth - 1)) {
            return false;
        }
    }
    return true;
}

static bool may_be_object(struct compiler *compiler, const struct conjunction *object, int depth) {
    for (int i = 0; i < object->count; i++) {
        const struct properties *required = &object->nodes[i]->required;
        for (size_t j = 0; j < required->count && !compiler->has_failed; j++) {
            struct conjunction member =
                conjunction_of_member(compiler, object, &required->items[j]);
            if (!may_be_met(compiler, &member, 0, depth - 1)) {
                return false;
            }
        }
    }
    return true;
}

static bool may_have_a_type(struct compiler *compiler, const struct conjunction *conjunction,
                            int depth) {
    struct limits limits = conjunction_limits(compiler, conjunction);
    if (depth == 0 || limits.types & ~(unsigned)(TYPE_ARRAY | TYPE_OBJECT)) {
        return limits.types != 0;
    }
    return (limits.types & TYPE_ARRAY &&
            may_be_array(compiler, conjunction, limits.n_items.min, depth)) ||
           (limits.types & TYPE_OBJECT && may_be_object(compiler, conjunction, depth));
}

/* The choices before `start` are made. */
static bool may_be_met(struct compiler *compiler, struct conjunction *conjunction, int start,
                       int depth) {
    if (!schema_spend(compiler, PROOF_STEPS + 2 * (size_t)conjunction->count)) {
        return true;
    }
    int count = conjunction->count;
    int index = next_choice(conjunction, start);
    if (index == count) {
        return may_have_a_type(compiler, conjunction, depth);
    }
    if (!may_have_a_type(compiler, conjunction, 0)) {
        return false;
    }
    const struct nodes *choices = &conjunction->nodes[index]->choices;
    bool may = false;
    for (size_t i = 0; i < choices->count && !may; i++) {
        conjunction_add(compiler, conjunction, choices->items[i]);
        may = may_be_met(compiler, conjunction, index + 1, depth);
        conjunction->count = count;
    }
    return may;
}

/* Shallow proofs come first, since a tag is found far sooner than deep members are ruled out. */
bool conjunction_may_be_met(struct compiler *compiler, struct conjunction *conjunction, int start) {
    for (int depth = 1; depth <= MAX_PROOF_DEPTH; depth++) {
        if (!may_be_met(compiler, conjunction, start, depth)) {
            return false;
        }
    }
    return true;
}
