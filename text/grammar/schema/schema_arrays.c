/* Arrays: plain ones, those whose items are unique, and those that must contain some item. */
#include <sys/param.h>

#include "base/memory.h"
#include "text/grammar/schema/schema_node.h"

enum {
    ITEM_STEPS = 32,
    MAX_DEMANDS = 4,
    N_SUBSETS = 1 << MAX_DEMANDS,
    MAX_UNROLLED_ITEMS = 256,
};

/* The nodes that each ask for some item. A subset of them is a bit mask. */
struct demands {
    const struct node *nodes[MAX_DEMANDS];
    int count;
};

static term item_at(struct compiler *compiler, const struct conjunction *array, int index) {
    struct conjunction item = conjunction_of_item(compiler, array, (size_t)index);
    return schema_value(compiler, &item);
}

static term plain_items(struct compiler *compiler, const struct conjunction *conjunction,
                        struct count_range count) {
    struct rules *rules = compiler->rules;
    /* The first item stands alone even with no prefix, since it has no comma. */
    int n_single = (int)conjunction_prefix_length(conjunction);
    n_single = n_single > count.max ? count.max : n_single + (n_single == 0);
    term rest = TERM_EMPTY;
    if (n_single < count.max) {
        term item = schema_after_comma(compiler, item_at(compiler, conjunction, n_single));
        rest =
            schema_repeat(rules, item, count.min - n_single, schema_less_by(count.max, n_single));
    }
    for (int i = n_single - 1; i > 0 && schema_spend(compiler, ITEM_STEPS); i--) {
        rest = rules_join(rules, schema_after_comma(compiler, item_at(compiler, conjunction, i)),
                          rest);
        rest = i >= count.min ? schema_optional(rules, rest) : rest;
    }
    return rules_join(rules, item_at(compiler, conjunction, 0), rest);
}

/* Items are compared as texts, so each value must have one spelling. Strings do, numbers are held
 * to one, and arrays and objects have too many. */
static term unique_items(struct compiler *compiler, const struct conjunction *array,
                         const struct node *unique, struct count_range count) {
    static const char OTHER_SPELLINGS[] =
        "-0|[0-9.-]+[eE].*|[0-9-]+\\.[0-9]*0|(?=.*\\.)-?[0-9.]{17,}";
    struct rules *rules = compiler->rules;
    struct conjunction item = conjunction_of_item(compiler, array, 0);
    term any_item = schema_value(compiler, &item);
    if (!compiler->any_scalar) {
        unsigned types = TYPE_ANY & ~(TYPE_ARRAY | TYPE_OBJECT);
        compiler->any_scalar = schema_node_of_types(compiler, compiler->root, types);
    }
    conjunction_add(compiler, &item, compiler->any_scalar);
    if (conjunction_prefix_length(array) > 0 || schema_value(compiler, &item) != any_item) {
        schema_fail(
            compiler, unique->source,
            "the keyword \"uniqueItems\" cannot be enforced beside prefixItems, or on items "
            "that may be arrays or objects");
        return TERM_NOTHING;
    }
    struct set_member member = {.key = any_item, .rest = TERM_EMPTY, .is_distinct = true};
    if (conjunction_limits(compiler, &item).types & TYPE_NUMBER) {
        member.key = rules_except(rules, any_item, schema_regex(compiler, OTHER_SPELLINGS));
    }
    member.max_count = schema_count_keys(compiler, member.key, count.min);
    return rules_set(rules, &member, 1, schema_after_comma(compiler, TERM_EMPTY), count.min,
                     count.max);
}

static term item_meeting(struct compiler *compiler, const struct conjunction *array, int index,
                         const struct demands *demands, unsigned subset) {
    struct conjunction item = conjunction_of_item(compiler, array, (size_t)index);
    for (int i = 0; i < demands->count; i++) {
        if (subset >> i & 1) {
            if ((size_t)index < demands->nodes[i]->some_item_from) {
                return TERM_NOTHING;
            }
            conjunction_add(compiler, &item, demands->nodes[i]->some_item);
        }
    }
    term text = schema_value(compiler, &item);
    return index > 0 ? schema_after_comma(compiler, text) : text;
}

/* An item that meets some of the `unmet` demands, and then what `rests` has for the others. */
static term meet_some(struct compiler *compiler, const struct conjunction *array, int index,
                      const struct demands *demands, unsigned unmet, const term *rests) {
    term choice = TERM_NOTHING;
    for (unsigned met = 0; met <= unmet && schema_spend(compiler, ITEM_STEPS); met++) {
        if ((met & ~unmet) == 0 && rests[unmet & ~met] != TERM_NOTHING) {
            term item = item_meeting(compiler, array, index, demands, met);
            choice = rules_either(compiler->rules, choice,
                                  rules_join(compiler->rules, item, rests[unmet & ~met]));
        }
    }
    return choice;
}

/* Works backwards from the last index that makes a difference: `rests[s]` is what may follow while
 * the demands s are unmet. */
static term demanded_items(struct compiler *compiler, const struct conjunction *array,
                           const struct demands *demands, struct count_range count) {
    struct rules *rules = compiler->rules;
    int n_unrolled = MAX(MAX(count.min, 1), (int)conjunction_prefix_length(array));
    for (int i = 0; i < demands->count; i++) {
        n_unrolled = MAX(n_unrolled, (int)demands->nodes[i]->some_item_from);
    }
    n_unrolled = count.max < NO_MAXIMUM ? count.max : n_unrolled;
    if (n_unrolled > MAX_UNROLLED_ITEMS) {
        schema_fail(compiler, demands->nodes[0]->source,
                    "contains, or negated items, cannot be enforced with a count above %d",
                    MAX_UNROLLED_ITEMS);
        return TERM_NOTHING;
    }
    unsigned all = (1U << demands->count) - 1;
    term rests[N_SUBSETS] = {TERM_EMPTY};
    if (count.max == NO_MAXIMUM) {
        term item = item_meeting(compiler, array, n_unrolled, demands, 0);
        rests[0] = schema_repeat(rules, item, 0, NO_MAXIMUM);
        for (unsigned unmet = 1; unmet <= all; unmet++) {
            rests[unmet] = rules_join(
                rules, rests[0], meet_some(compiler, array, n_unrolled, demands, unmet, rests));
        }
    }
    for (int index = n_unrolled; index-- > 0;) {
        for (unsigned unmet = all + 1; unmet-- > 0;) {
            rests[unmet] = meet_some(compiler, array, index, demands, unmet, rests);
        }
        rests[0] = index >= count.min ? schema_optional(rules, rests[0]) : rests[0];
    }
    return rests[all];
}

term schema_array(struct compiler *compiler, const struct conjunction *conjunction,
                  const struct limits *limits) {
    struct count_range count = limits->n_items;
    struct demands demands = {0};
    const struct node *unique = NULL;
    for (int i = 0; i < conjunction->count; i++) {
        const struct node *node = conjunction->nodes[i];
        unique = node->has_unique_items && count.max > 1 ? node : unique;
        if (node->has_repeated_item) {
            schema_fail(compiler, node->source,
                        "the keyword \"uniqueItems\" cannot be enforced under not, if or oneOf");
        } else if (node->some_item && demands.count == MAX_DEMANDS) {
            schema_fail(compiler, node->source,
                        "contains, or negated items, cannot be enforced more than %d times on one "
                        "array",
                        MAX_DEMANDS);
        } else if (node->some_item) {
            demands.nodes[demands.count++] = node;
        }
    }
    term items = TERM_NOTHING;
    if (unique && demands.count > 0) {
        schema_fail(
            compiler, unique->source,
            "the keyword \"uniqueItems\" cannot be enforced beside contains, or negated items");
    } else if (unique) {
        items = unique_items(compiler, conjunction, unique, count);
    } else if (demands.count > 0) {
        items = demanded_items(compiler, conjunction, &demands, count);
    } else if (count.max > 0) {
        items = plain_items(compiler, conjunction, count);
    }
    return schema_bracket(compiler, "[]", items, count.min == 0 && demands.count == 0);
}
