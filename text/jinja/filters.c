/* Jinja's filters of collections, with the tojson of transformers. */
#include <ctype.h>

#include "text/jinja/builtin.h"

enum {
    SELECT_REJECTS = 1,
    SELECT_BY_ATTRIBUTE = 2
};

static struct value length(const struct call *call) {
    return jinja_int((int64_t)jinja_length(call->task, call->self));
}

static struct value list(const struct call *call) {
    struct value result = jinja_collection(call->task, VALUE_LIST);
    *result.items = jinja_iterate(call->task, call->self);
    return result;
}

static struct value items(const struct call *call) {
    return call->self.kind == VALUE_UNDEFINED
               ? jinja_collection(call->task, VALUE_GENERATOR)
               : jinja_pairs(call->task, call->self, VALUE_GENERATOR);
}

static struct value or_default(const struct call *call) {
    if (call->self.kind != VALUE_UNDEFINED &&
        (!jinja_is_true(call->at[1]) || jinja_is_true(call->self))) {
        return call->self;
    }
    return call->at[0].kind == VALUE_ABSENT ? jinja_string(jinja_span("")) : call->at[0];
}

static struct value end_item(const struct call *call) {
    struct items all = jinja_iterate(call->task, call->self);
    if (all.count == 0) {
        return jinja_undefined(jinja_span(call->variant == SIDE_LEFT ? "first" : "last"));
    }
    if (call->self.kind == VALUE_GENERATOR) {
        *call->self.items = (struct items){all.at + 1, all.count - 1, all.count - 1};
    }
    return all.at[call->variant == SIDE_LEFT ? 0 : all.count - 1];
}

static struct value reverse(const struct call *call) {
    const struct value bounds[] = {{0}, {0}, jinja_int(-1)};
    if (call->self.kind == VALUE_STRING) {
        return jinja_slice(call->task, call->self, bounds);
    }
    struct value reversed = jinja_slice(call->task, list(call), bounds);
    reversed.kind = call->self.kind == VALUE_GENERATOR ? VALUE_LIST : VALUE_GENERATOR;
    return reversed;
}

/* Follows a path such as "function.name" or "calls.0". */
static struct value follow(struct task *task, struct value item, struct value path) {
    if (path.kind != VALUE_STRING) {
        return jinja_is_given(path) ? jinja_item(task, item, path) : item;
    }
    for (size_t start = 0; start <= path.text.length;) {
        size_t stop = jinja_find(task, path.text, jinja_span("."), start);
        stop = stop == SIZE_MAX ? path.text.length : stop;
        int64_t index = 0;
        size_t i = start;
        for (; i < stop && index < INT32_MAX && isdigit((unsigned char)path.text.data[i]); i++) {
            index = 10 * index + (path.text.data[i] - '0');
        }
        item = jinja_item(task, item,
                          i == stop && i > start ? jinja_int(index)
                                                 : jinja_string(jinja_cut(path.text, start, stop)));
        start = stop + 1;
    }
    return item;
}

static struct value join(const struct call *call) {
    struct task *task = call->task;
    struct items all = jinja_iterate(task, call->self);
    struct items texts = {0};
    for (size_t i = 0; i < all.count; i++) {
        jinja_push(task, &texts,
                   jinja_string(jinja_text(task, follow(task, all.at[i], call->at[1]))));
    }
    return jinja_join(task, texts,
                      call->at[0].kind == VALUE_ABSENT ? jinja_span("")
                                                       : jinja_text(task, call->at[0]));
}

/* Takes the first positional argument away. */
static struct value shift(struct task *task, struct arguments *arguments) {
    if (arguments->positional.count == 0) {
        jinja_fail(task, "a filter lacks an argument");
    }
    arguments->positional.count--;
    return *arguments->positional.at++;
}

/* select and map give nothing for any false subject, None included. */
static struct items items_if_true(const struct call *call) {
    return jinja_is_true(call->self) ? jinja_iterate(call->task, call->self) : (struct items){0};
}

static struct value select_items(const struct call *call) {
    struct task *task = call->task;
    struct arguments rest = call->arguments;
    struct value path =
        call->variant & SELECT_BY_ATTRIBUTE ? shift(task, &rest) : (struct value){0};
    struct value test = rest.positional.count > 0 ? shift(task, &rest) : (struct value){0};
    struct items all = items_if_true(call);
    struct value chosen = jinja_collection(task, VALUE_GENERATOR);
    jinja_spend(task, all.count);
    for (size_t i = 0; i < all.count; i++) {
        struct value verdict = follow(task, all.at[i], path);
        if (test.kind != VALUE_ABSENT) {
            verdict = jinja_test(task, jinja_need_string(task, test), verdict, rest);
        }
        if (jinja_is_true(verdict) == !(call->variant & SELECT_REJECTS)) {
            jinja_push(task, chosen.items, all.at[i]);
        }
    }
    return chosen;
}

static struct value attribute_of(const struct call *call) {
    struct value found = follow(call->task, call->self, call->at[0]);
    return found.kind == VALUE_UNDEFINED && jinja_is_given(call->at[1]) ? call->at[1] : found;
}

static struct value map(const struct call *call) {
    static const struct builtin BY_ATTRIBUTE = {"map", attribute_of, 0, {"attribute", "default"}};
    struct task *task = call->task;
    struct arguments rest = call->arguments;
    bool by_attribute = rest.positional.count == 0 && rest.named.count > 0;
    struct span name = by_attribute ? jinja_span("") : jinja_need_string(task, shift(task, &rest));
    struct items all = items_if_true(call);
    struct value mapped = jinja_collection(task, VALUE_GENERATOR);
    for (size_t i = 0; i < all.count; i++) {
        jinja_push(task, mapped.items,
                   by_attribute ? jinja_invoke(task, &BY_ATTRIBUTE, all.at[i], rest)
                                : jinja_filter(task, name, all.at[i], rest));
    }
    return mapped;
}

static struct value key_of(struct task *task, struct value item, struct value path,
                           struct value case_sensitive) {
    struct value key = follow(task, item, path);
    return key.kind == VALUE_STRING && !jinja_is_true(case_sensitive)
               ? jinja_string(jinja_change_case(task, key.text, CASING_LOWER))
               : key;
}

static struct value sorted(struct task *task, struct items all, struct value path,
                           struct value case_sensitive, struct value descending) {
    struct value result = jinja_collection(task, VALUE_LIST);
    struct items keys = {0};
    for (size_t i = 0; i < all.count; i++) {
        jinja_push(task, &keys, key_of(task, all.at[i], path, case_sensitive));
        jinja_push(task, result.items, all.at[i]);
    }
    jinja_sort(task, *result.items, keys, jinja_is_true(descending));
    return result;
}

static struct value sort(const struct call *call) {
    return sorted(call->task, jinja_iterate(call->task, call->self), call->at[2], call->at[1],
                  call->at[0]);
}

static struct value dictsort(const struct call *call) {
    struct span by = jinja_is_given(call->at[1]) ? jinja_need_string(call->task, call->at[1])
                                                 : jinja_span("key");
    if (!jinja_spells(by, "key") && !jinja_spells(by, "value")) {
        jinja_fail(call->task, "dictsort sorts by 'key' or by 'value'");
    }
    return sorted(call->task, *jinja_pairs(call->task, call->self, VALUE_LIST).items,
                  jinja_int(jinja_spells(by, "value")), call->at[0], call->at[2]);
}

static struct value unique(const struct call *call) {
    struct task *task = call->task;
    struct items all = jinja_iterate(task, call->self);
    struct value firsts = jinja_collection(task, VALUE_GENERATOR);
    struct items seen = {0};
    for (size_t i = 0; i < all.count; i++) {
        size_t n_before = seen.count;
        jinja_store(task, &seen, key_of(task, all.at[i], call->at[1], call->at[0]), all.at[i]);
        if (seen.count > n_before) {
            jinja_push(task, firsts.items, all.at[i]);
        }
    }
    return firsts;
}

/* The first item that no other is less than, or greater than. */
static struct value extreme(const struct call *call) {
    struct task *task = call->task;
    struct items all = jinja_iterate(task, call->self);
    struct value best =
        jinja_undefined(jinja_span(call->variant == OPERATION_LESS ? "min" : "max"));
    struct value best_key = {0};
    for (size_t i = 0; i < all.count; i++) {
        struct value key = key_of(task, all.at[i], call->at[1], call->at[0]);
        if (i == 0 || jinja_is_true(jinja_operate(task, call->variant, key, best_key))) {
            best = all.at[i];
            best_key = key;
        }
    }
    return best;
}

static struct value sum(const struct call *call) {
    struct items all = jinja_iterate(call->task, call->self);
    struct value total = call->at[1].kind == VALUE_ABSENT ? jinja_int(0) : call->at[1];
    jinja_spend(call->task, all.count);
    for (size_t i = 0; i < all.count; i++) {
        total = jinja_operate(call->task, OPERATION_ADD, total,
                              follow(call->task, all.at[i], call->at[0]));
    }
    return total;
}

static struct value tojson(const struct call *call) {
    struct task *task = call->task;
    struct print_style style = {.json = true,
                                .ascii = jinja_is_true(call->at[0]),
                                .sort_keys = jinja_is_true(call->at[3]),
                                .comma = jinja_span(", "),
                                .colon = jinja_span(": ")};
    struct value indent = call->at[1];
    if (jinja_is_given(indent)) {
        if (indent.kind != VALUE_STRING) {
            indent = jinja_operate(task, OPERATION_MULTIPLY, jinja_string(jinja_span(" ")), indent);
        }
        style.indent = &indent.text;
        style.comma = jinja_span(",");
    }
    if (jinja_is_given(call->at[2])) {
        style.comma = jinja_need_string(task, jinja_item(task, call->at[2], jinja_int(0)));
        style.colon = jinja_need_string(task, jinja_item(task, call->at[2], jinja_int(1)));
    }
    return jinja_string(jinja_print(task, call->self, &style));
}

static const struct builtin FILTERS[] = {
    {"count", length, 0, {0}},
    {"d", or_default, 0, {"default_value", "boolean"}},
    {"default", or_default, 0, {"default_value", "boolean"}},
    {"dictsort", dictsort, 0, {"case_sensitive", "by", "reverse"}},
    {"first", end_item, SIDE_LEFT, {0}},
    {"items", items, 0, {0}},
    {"join", join, 0, {"d", "attribute"}},
    {"last", end_item, SIDE_RIGHT, {0}},
    {"length", length, 0, {0}},
    {"list", list, 0, {0}},
    {"map", map, 0, {"*"}},
    {"max", extreme, OPERATION_GREATER, {"case_sensitive", "attribute"}},
    {"min", extreme, OPERATION_LESS, {"case_sensitive", "attribute"}},
    {"reject", select_items, SELECT_REJECTS, {"*"}},
    {"rejectattr", select_items, SELECT_REJECTS | SELECT_BY_ATTRIBUTE, {"*"}},
    {"reverse", reverse, 0, {0}},
    {"select", select_items, 0, {"*"}},
    {"selectattr", select_items, SELECT_BY_ATTRIBUTE, {"*"}},
    {"sort", sort, 0, {"reverse", "case_sensitive", "attribute"}},
    {"sum", sum, 0, {"attribute", "start"}},
    {"tojson", tojson, 0, {"ensure_ascii", "indent", "separators", "sort_keys"}},
    {"unique", unique, 0, {"case_sensitive", "attribute"}},
    {0},
};

struct value jinja_filter(struct task *task, struct span name, struct value subject,
                          struct arguments arguments) {
    const struct builtin *row = jinja_find_row(FILTERS, name);
    if (row) {
        return jinja_invoke(task, row, subject, arguments);
    }
    row = jinja_find_scalar_filter(name);
    if (!row) {
        jinja_fail(task, "the filter '%.*s' is not supported", SPAN_ARGUMENTS(name));
    }
    struct value result = jinja_invoke(task, row, subject, arguments);
    return jinja_is_number(result) ? jinja_derive(result, subject) : result;
}
