/* Objects. Named members come in the schema's order, as a plain sequence. Where other keys are
 * allowed too, a named key that came late would be bent into another, so the object becomes a set,
 * in which only the required members keep their order. */
#include <stdlib.h>

#include "base/memory.h"
#include "text/grammar/schema/schema_node.h"

enum {
    PART_STEPS = 32
};

struct member {
    const struct property *property;
    bool is_required;
    term key;
    term rest; /* the colon and the value */
};

/* Unnamed keys that match the same patterns, and so take the same values. */
struct key_class {
    term keys;
    term rest;
    term witness_keys; /* of a member that meets the object's `witnessed` nodes */
    term witness_rest;
};

struct object {
    const struct conjunction *conjunction;
    uint64_t witnessed; /* by index: the nodes whose `some_member` is to have an unnamed key */
    struct count_range count;
    struct member *members;
    size_t n_members;
    size_t capacity;
    int n_required;
    struct key_class *classes;
    size_t n_classes;
    size_t class_capacity;
    bool takes_unmatched;
    bool limits_keys; /* by `propertyNames` or `patternProperties` */
};

static void list_members(struct compiler *compiler, struct object *object,
                         const struct properties *properties, bool are_required) {
    for (size_t i = 0; i < properties->count && schema_spend(compiler, object->n_members); i++) {
        const struct property *property = &properties->items[i];
        size_t at = 0;
        while (at < object->n_members &&
               !schema_is_same_text(compiler, object->members[at].property->name, property->name)) {
            at++;
        }
        if (at == object->n_members) {
            object->members = memory_grow(object->members, &object->capacity, ++object->n_members,
                                          sizeof *object->members);
            object->members[at] = (struct member){.property = property};
        }
        object->n_required += are_required && !object->members[at].is_required;
        object->members[at].is_required |= are_required;
    }
}

/* The schema's own lists set the order, ahead of names that negations and dependencies bring. */
static void list_all_members(struct compiler *compiler, struct object *object) {
    struct node *const *nodes = object->conjunction->nodes;
    int n_nodes = object->conjunction->count;
    for (int i = 0; i < n_nodes; i++) {
        if (nodes[i]->lists_properties) {
            list_members(compiler, object, &nodes[i]->properties, false);
        }
    }
    for (int i = 0; i < n_nodes; i++) {
        list_members(compiler, object, &nodes[i]->required, true);
    }
    for (int i = 0; i < n_nodes; i++) {
        if (!nodes[i]->lists_properties) {
            list_members(compiler, object, &nodes[i]->properties, false);
        }
    }
}

static term after_key(struct compiler *compiler, const struct conjunction *value) {
    struct rules *rules = compiler->rules;
    return schema_enclose(rules, schema_literal(rules, ":"),
                          schema_optional(rules, schema_literal(rules, " ")),
                          schema_value(compiler, value));
}

static bool takes_unmatched(const struct compiler *compiler, const struct object *object) {
    bool lists_properties = false;
    for (int i = 0; i < object->conjunction->count; i++) {
        if (object->conjunction->nodes[i]->additional) {
            return true;
        }
        lists_properties |= object->conjunction->nodes[i]->lists_properties;
    }
    return compiler->allows_unlisted || !lists_properties || object->witnessed != 0 ||
           (size_t)object->count.min > object->n_members;
}

static term witness_keys(struct compiler *compiler, const struct node *node) {
    if (!node->some_name) {
        return node->some_member.keys;
    }
    struct conjunction name = conjunction_of(compiler, compiler->any_string);
    conjunction_add(compiler, &name, node->some_name);
    return schema_value(compiler, &name);
}

static void add_class(struct compiler *compiler, struct object *object, term keys,
                      struct conjunction value) {
    struct key_class class = {.keys = keys, .rest = after_key(compiler, &value)};
    if (class.rest == TERM_NOTHING) {
        return;
    }
    if (object->witnessed != 0) {
        for (int i = 0; i < object->conjunction->count; i++) {
            if (object->witnessed >> i & 1) {
                const struct node *node = object->conjunction->nodes[i];
                keys = rules_both(compiler->rules, keys, witness_keys(compiler, node));
                conjunction_add(compiler, &value, node->some_member.value);
            }
        }
        class.witness_keys = keys;
        class.witness_rest = after_key(compiler, &value);
    }
    object->classes =
        memory_grow(object->classes, &object->class_capacity, object->n_classes + 1, sizeof class);
    object->classes[object->n_classes++] = class;
}

/* How far the keys have been split: up to this pattern of this node. */
struct split {
    int node;
    size_t pattern;
    bool matches_node;
    bool matches_any;
};

static void split_keys(struct compiler *compiler, struct object *object, term keys,
                       struct conjunction *value, struct split at) {
    if (keys == TERM_NOTHING || !schema_spend(compiler, PART_STEPS) ||
        conjunction_limits(compiler, value).types == 0) {
        return;
    }
    if (at.node == object->conjunction->count) {
        if (at.matches_any || object->takes_unmatched) {
            add_class(compiler, object, keys, *value);
        }
        return;
    }
    const struct node *node = object->conjunction->nodes[at.node];
    int count = value->count;
    for (size_t i = at.pattern; i < node->patterns.count && !compiler->has_failed; i++) {
        const struct key_rule *pattern = &node->patterns.items[i];
        conjunction_add(compiler, value, pattern->value);
        split_keys(compiler, object, rules_both(compiler->rules, keys, pattern->keys), value,
                   (struct split){at.node, i + 1, true, true});
        value->count = count;
        keys = rules_except(compiler->rules, keys, pattern->possible_keys);
    }
    conjunction_add(compiler, value, at.matches_node ? NULL : node->additional);
    split_keys(compiler, object, keys, value,
               (struct split){at.node + 1, 0, false, at.matches_any});
    value->count = count;
}

static bool is_closed(const struct node *node) {
    return node->additional && node->additional->limits.types == 0 && node->patterns.count == 0;
}

static void spell_members(struct compiler *compiler, struct object *object) {
    struct rules *rules = compiler->rules;
    const struct conjunction *conjunction = object->conjunction;
    struct conjunction names = conjunction_of(compiler, compiler->any_string);
    int n_plain = names.count;
    bool has_others = true;
    for (int i = 0; i < conjunction->count; i++) {
        conjunction_add(compiler, &names, conjunction->nodes[i]->names);
        object->limits_keys |= names.count > n_plain || conjunction->nodes[i]->patterns.count > 0;
        has_others &= !is_closed(conjunction->nodes[i]);
    }
    term any_key = schema_value(compiler, &names);
    for (size_t i = 0; i < object->n_members && schema_spend(compiler, PART_STEPS); i++) {
        struct member *member = &object->members[i];
        term key = member->property->key;
        member->key = names.count > n_plain ? rules_both(rules, key, any_key) : key;
        struct conjunction value = conjunction_of_member(compiler, conjunction, member->property);
        member->rest = after_key(compiler, &value);
    }
    object->takes_unmatched = takes_unmatched(compiler, object);
    if (!has_others || !(object->takes_unmatched || object->limits_keys)) {
        return;
    }
    /* A second member of the same name would replace the first, under another schema. */
    term named_keys = TERM_NOTHING;
    for (size_t i = 0; i < object->n_members && schema_spend(compiler, i); i++) {
        named_keys = rules_either(rules, named_keys, object->members[i].property->key);
    }
    struct conjunction value = conjunction_of(compiler, NULL);
    split_keys(compiler, object, rules_except(rules, any_key, named_keys), &value,
               (struct split){0});
}

/* ---- As a sequence */

/* The other members, after `n_written` named ones. The minimum needs one at most. */
static term others_after(struct compiler *compiler, const struct object *object, int n_written) {
    struct rules *rules = compiler->rules;
    int n_missing = object->count.min - n_written;
    if (n_missing > 1) {
        return TERM_NOTHING;
    }
    const struct key_class *class = object->classes;
    term other = class ? rules_join(rules, class->keys, class->rest) : TERM_NOTHING;
    term next = schema_after_comma(compiler, other);
    if (n_written > 0) {
        return schema_repeat(rules, next, n_missing, schema_less_by(object->count.max, n_written));
    }
    return rules_join(rules, other,
                      schema_repeat(rules, next, 0, schema_less_by(object->count.max, 1)));
}

/* One or more members. Works backwards: `rests[n]` is what may follow once n have been written,
 * where counting stops at the last n that makes a difference. */
static term join_members(struct compiler *compiler, const struct object *object) {
    struct rules *rules = compiler->rules;
    int n_members = (int)object->n_members;
    bool is_capped =
        object->count.max < n_members || (object->count.max < NO_MAXIMUM && object->n_classes > 0);
    int top = is_capped ? object->count.max : object->count.min + (object->count.min == 0);
    top = top < n_members ? top : n_members;
    term *rests = memory_new((size_t)top + 1, sizeof *rests);
    for (int n = 0; n <= top; n++) {
        rests[n] = others_after(compiler, object, n);
    }
    for (int i = n_members; i-- > 0 && schema_spend(compiler, PART_STEPS * ((size_t)top + 1));) {
        const struct member *member = &object->members[i];
        term first = rules_join(rules, member->key, member->rest);
        term later = schema_after_comma(compiler, first);
        for (int n = 0; n <= top && n <= i; n++) {
            if (n == top && !is_capped) {
                term text = member->is_required ? later : schema_optional(rules, later);
                rests[n] = rules_join(rules, text, rests[n]);
                continue;
            }
            term rest = n < top ? rests[n + 1] : TERM_NOTHING;
            term written = rules_join(rules, n > 0 ? later : first, rest);
            rests[n] = member->is_required ? written : rules_either(rules, written, rests[n]);
        }
    }
    term members = rests[0];
    free(rests);
    return members;
}

/* ---- As a set */

/* Remembering keys makes masks slower, so free keys may repeat where that cannot make the object
 * invalid. */
static bool needs_distinct_keys(const struct object *object) {
    return object->limits_keys || object->witnessed != 0 ||
           object->count.min > object->n_required + 1;
}

/* `witness` is the class that has the member which some nodes ask for, or NULL. */
static term set_of_members(struct compiler *compiler, const struct object *object,
                           const struct key_class *witness) {
    size_t n_parts = object->n_members + 1 + object->n_classes;
    if (!schema_spend(compiler, PART_STEPS * n_parts)) {
        return TERM_NOTHING;
    }
    struct set_member *parts = memory_new(n_parts, sizeof *parts);
    n_parts = 0;
    for (size_t i = 0; i < object->n_members; i++) {
        const struct member *member = &object->members[i];
        parts[n_parts++] =
            (struct set_member){member->key, member->rest, 1, member->is_required, false};
    }
    if (object->witnessed != 0) {
        parts[n_parts++] =
            (struct set_member){witness->witness_keys, witness->witness_rest, 1, true, true};
    }
    for (size_t i = 0; i < object->n_classes; i++) {
        const struct key_class *class = &object->classes[i];
        struct set_member part = {class->keys, class->rest, NO_MAXIMUM, false,
                                  needs_distinct_keys(object)};
        if (part.is_distinct) {
            int n_keys = schema_count_keys(compiler, class->keys, object->count.min);
            part.max_count = schema_less_by(n_keys, class == witness && n_keys > 0);
        }
        parts[n_parts++] = part;
    }
    term members =
        rules_set(compiler->rules, parts, n_parts, schema_after_comma(compiler, TERM_EMPTY),
                  object->count.min, object->count.max);
    free(parts);
    return members;
}

static term spell_object(struct compiler *compiler, struct object *object) {
    spell_members(compiler, object);
    term members = TERM_NOTHING;
    if (object->witnessed != 0) {
        for (size_t i = 0; i < object->n_classes; i++) {
            members = rules_either(compiler->rules, members,
                                   set_of_members(compiler, object, &object->classes[i]));
        }
    } else if (object->n_classes > 0 &&
               (needs_distinct_keys(object) || (size_t)object->n_required < object->n_members)) {
        members = set_of_members(compiler, object, NULL);
    } else {
        members = join_members(compiler, object);
    }
    bool may_be_empty = object->count.min == 0 && object->n_required == 0 && object->witnessed == 0;
    return schema_bracket(compiler, "{}", members, may_be_empty);
}

/* Whether the node only asks for a key that a closed object lacks, and such a key is required. */
static bool has_witness(struct compiler *compiler, const struct object *object,
                        const struct node *node) {
    const struct node *failed = node->some_member.value->negated;
    if (!failed || failed->limits.types != 0) {
        return false;
    }
    for (size_t i = 0; i < object->n_members && schema_spend(compiler, PART_STEPS); i++) {
        const struct member *member = &object->members[i];
        if (member->is_required && rules_both(compiler->rules, member->property->key,
                                              node->some_member.keys) != TERM_NOTHING) {
            return true;
        }
    }
    return false;
}

/* Each node from `start` on that asks for some member gets a named one, or shares an unnamed one
 * with the others that are `witnessed`. */
static term choose_witnesses(struct compiler *compiler, const struct conjunction *conjunction,
                             struct count_range count, int start, uint64_t witnessed) {
    struct rules *rules = compiler->rules;
    if (!schema_spend(compiler, PART_STEPS)) {
        return TERM_NOTHING;
    }
    struct object object = {.conjunction = conjunction, .witnessed = witnessed, .count = count};
    list_all_members(compiler, &object);
    while (start < conjunction->count &&
           (!conjunction->nodes[start]->some_member.value ||
            has_witness(compiler, &object, conjunction->nodes[start]))) {
        start++;
    }
    term result;
    if (start == conjunction->count) {
        result = spell_object(compiler, &object);
    } else {
        const struct node *node = conjunction->nodes[start];
        result = choose_witnesses(compiler, conjunction, count, start + 1,
                                  witnessed | UINT64_C(1) << start);
        for (size_t i = 0; i < object.n_members && schema_spend(compiler, PART_STEPS); i++) {
            const struct property *property = object.members[i].property;
            if (rules_both(rules, property->key, witness_keys(compiler, node)) != TERM_NOTHING) {
                struct conjunction with = *conjunction;
                conjunction_add(
                    compiler, &with,
                    schema_node_with(compiler, node->source, *property, node->some_member.value));
                result = rules_either(
                    rules, result, choose_witnesses(compiler, &with, count, start + 1, witnessed));
            }
        }
    }
    free(object.members);
    free(object.classes);
    return result;
}

term schema_object(struct compiler *compiler, const struct conjunction *conjunction,
                   const struct limits *limits) {
    return choose_witnesses(compiler, conjunction, limits->n_members, 0, 0);
}
