/* Arrays and objects, and the white space inside them. */
#include <stdlib.h>

#include "base/memory.h"
#include "text/grammar/schema/schema_node.h"

enum {
    MAX_INDENT = 64,
    PART_STEPS = 32,
};

struct member {
    const struct property *property;
    bool is_required;
    term text; /* the key, the colon and the value */
};

/* Named members come once each and in order, and the others after them. */
struct object {
    struct member *members;
    size_t n_members;
    size_t capacity;
    term other;
    struct count_range count;
};

term schema_gap(struct rules *rules) {
    static const struct character_range BLANKS[] = {{' ', ' '}, {'\t', '\t'}};
    term blank = rules_character(rules, BLANKS, COUNT_OF(BLANKS), SPELLING_PLAIN);
    term line =
        rules_join(rules, schema_literal(rules, "\n"), rules_repeat(rules, blank, 0, MAX_INDENT));
    return schema_optional(rules, rules_either(rules, schema_literal(rules, " "), line));
}

static term after_comma(struct compiler *compiler, term part) {
    return schema_enclose(compiler->rules, schema_literal(compiler->rules, ","), compiler->gap,
                          part);
}

/* `parts` matches one or more. Even an empty container has one gap only. */
static term bracket(struct compiler *compiler, const char *pair, term parts, bool may_be_empty) {
    struct rules *rules = compiler->rules;
    term inside = rules_join(rules, parts, compiler->gap);
    inside = may_be_empty ? schema_optional(rules, inside) : inside;
    return schema_enclose(rules, rules_bytes(rules, pair, 1), compiler->gap,
                          rules_join(rules, inside, rules_bytes(rules, pair + 1, 1)));
}

static int less_by(int max_count, int n_taken) {
    return max_count == NO_MAXIMUM ? NO_MAXIMUM : max_count - n_taken;
}

static term item_at(struct compiler *compiler, const struct conjunction *array, int index) {
    struct conjunction item = conjunction_of_item(compiler, array, (size_t)index);
    return schema_value(compiler, &item);
}

term schema_array(struct compiler *compiler, const struct conjunction *conjunction,
                  const struct limits *limits) {
    struct rules *rules = compiler->rules;
    struct count_range count = limits->n_items;
    if (count.max == 0) {
        return bracket(compiler, "[]", TERM_NOTHING, true);
    }
    /* The first item stands alone even with no prefix, since it has no comma. */
    int n_single = (int)conjunction_prefix_length(conjunction);
    n_single = n_single > count.max ? count.max : n_single + (n_single == 0);
    term rest = TERM_EMPTY;
    if (n_single < count.max) {
        term item = after_comma(compiler, item_at(compiler, conjunction, n_single));
        rest = schema_repeat(rules, item, count.min - n_single, less_by(count.max, n_single));
    }
    for (int i = n_single - 1; i > 0 && schema_spend(compiler, PART_STEPS); i--) {
        rest = rules_join(rules, after_comma(compiler, item_at(compiler, conjunction, i)), rest);
        rest = i >= count.min ? schema_optional(rules, rest) : rest;
    }
    term items = rules_join(rules, item_at(compiler, conjunction, 0), rest);
    return bracket(compiler, "[]", items, count.min == 0);
}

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
        object->members[at].is_required |= are_required;
    }
}

static term member_text(struct compiler *compiler, const struct conjunction *conjunction, term key,
                        const char *name) {
    struct rules *rules = compiler->rules;
    struct conjunction value = conjunction_of_member(compiler, conjunction, name);
    term colon = rules_join(rules, schema_literal(rules, ":"),
                            schema_optional(rules, schema_literal(rules, " ")));
    return schema_enclose(rules, key, colon, schema_value(compiler, &value));
}

/* A schema that lists properties and is silent on others gets none, unless it needs them: they
 * would be valid, but nobody asked for them. */
static bool wants_others(const struct conjunction *conjunction, const struct object *object) {
    bool lists_properties = false;
    for (int i = 0; i < conjunction->count; i++) {
        if (conjunction->nodes[i]->additional) {
            return true;
        }
        lists_properties |= conjunction->nodes[i]->lists_properties;
    }
    return !lists_properties || (size_t)object->count.min > object->n_members;
}

static void spell_members(struct compiler *compiler, const struct conjunction *conjunction,
                          struct object *object) {
    struct rules *rules = compiler->rules;
    struct conjunction names = conjunction_of(compiler, compiler->any_string);
    int n_plain = names.count;
    for (int i = 0; i < conjunction->count; i++) {
        conjunction_add(compiler, &names, conjunction->nodes[i]->names);
    }
    term any_key = schema_value(compiler, &names);
    for (size_t i = 0; i < object->n_members && schema_spend(compiler, PART_STEPS); i++) {
        const struct property *property = object->members[i].property;
        term key =
            names.count > n_plain ? rules_both(rules, property->key, any_key) : property->key;
        object->members[i].text = member_text(compiler, conjunction, key, property->name);
    }
    struct conjunction other = conjunction_of_member(compiler, conjunction, NULL);
    if (!wants_others(conjunction, object) || conjunction_limits(compiler, &other).types == 0) {
        return;
    }
    /* A second member of the same name would replace the first, under another schema. */
    term named_keys = TERM_NOTHING;
    for (size_t i = 0; i < object->n_members && schema_spend(compiler, i); i++) {
        named_keys = rules_either(rules, named_keys, object->members[i].property->key);
    }
    object->other =
        member_text(compiler, conjunction, rules_except(rules, any_key, named_keys), NULL);
}

/* The other members, after `n_written` named ones. Their keys may repeat, so however many there
 * are, they count as one towards the minimum. */
static term others_after(struct compiler *compiler, const struct object *object, int n_written) {
    struct rules *rules = compiler->rules;
    int n_missing = object->count.min - n_written;
    if (n_missing > 1) {
        return TERM_NOTHING;
    }
    term next = after_comma(compiler, object->other);
    if (n_written > 0) {
        return schema_repeat(rules, next, n_missing, less_by(object->count.max, n_written));
    }
    return rules_join(rules, object->other,
                      schema_repeat(rules, next, 0, less_by(object->count.max, 1)));
}

/* One or more members. Works backwards: `rests[n]` is what may follow once n have been written,
 * where counting stops at the last n that makes a difference. */
static term join_members(struct compiler *compiler, const struct object *object) {
    struct rules *rules = compiler->rules;
    int n_members = (int)object->n_members;
    bool is_capped = object->count.max < n_members ||
                     (object->count.max < NO_MAXIMUM && object->other != TERM_NOTHING);
    int top = is_capped ? object->count.max : object->count.min + (object->count.min == 0);
    top = top < n_members ? top : n_members;
    term *rests = memory_new((size_t)top + 1, sizeof *rests);
    for (int n = 0; n <= top; n++) {
        rests[n] = others_after(compiler, object, n);
    }
    for (int i = n_members; i-- > 0 && schema_spend(compiler, PART_STEPS * ((size_t)top + 1));) {
        const struct member *member = &object->members[i];
        term later = after_comma(compiler, member->text);
        for (int n = 0; n <= top && n <= i; n++) {
            if (n == top && !is_capped) {
                term text = member->is_required ? later : schema_optional(rules, later);
                rests[n] = rules_join(rules, text, rests[n]);
                continue;
            }
            term rest = n < top ? rests[n + 1] : TERM_NOTHING;
            term written = rules_join(rules, n > 0 ? later : member->text, rest);
            rests[n] = member->is_required ? written : rules_either(rules, written, rests[n]);
        }
    }
    term members = rests[0];
    free(rests);
    return members;
}

static void refuse_minimum(struct compiler *compiler, const struct conjunction *conjunction,
                           int minimum) {
    for (int i = 0; i < conjunction->count; i++) {
        if (conjunction->nodes[i]->limits.n_members.min == minimum) {
            schema_fail(compiler, conjunction->nodes[i]->source,
                        "minProperties cannot be enforced when it needs more than one property "
                        "that the schema does not name");
        }
    }
}

term schema_object(struct compiler *compiler, const struct conjunction *conjunction,
                   const struct limits *limits) {
    struct object object = {.other = TERM_NOTHING, .count = limits->n_members};
    bool may_be_empty = object.count.min == 0;
    for (int i = 0; i < conjunction->count; i++) {
        list_members(compiler, &object, &conjunction->nodes[i]->properties, false);
    }
    for (int i = 0; i < conjunction->count; i++) {
        list_members(compiler, &object, &conjunction->nodes[i]->required, true);
        may_be_empty &= conjunction->nodes[i]->required.count == 0;
    }
    spell_members(compiler, conjunction, &object);
    if (object.other != TERM_NOTHING && (size_t)object.count.min > object.n_members + 1) {
        refuse_minimum(compiler, conjunction, object.count.min);
    }
    term members = join_members(compiler, &object);
    free(object.members);
    return bracket(compiler, "{}", members, may_be_empty);
}
