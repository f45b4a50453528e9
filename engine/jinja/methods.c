/* The methods of Python's strings and dicts. */
#include <ctype.h>
#include <string.h>

#include "engine/jinja/builtin.h"

enum casing {
    CASING_LOWER,
    CASING_UPPER,
    CASING_CAPITALIZE,
    CASING_TITLE
};

struct value jinja_join(struct task *task, struct items items, struct span separator) {
    struct writer out = {0};
    jinja_spend(task, items.count);
    for (size_t i = 0; i < items.count; i++) {
        if (i > 0) {
            jinja_write(task, &out, separator);
        }
        jinja_write(task, &out, jinja_need_string(task, items.at[i]));
    }
    return jinja_string(jinja_written(&out));
}

static struct value join(const struct call *call) {
    return jinja_join(call->task, jinja_iterate(call->task, call->at[0]), call->self.text);
}

static struct value strip(const struct call *call) {
    if (!jinja_is_given(call->at[0])) {
        return jinja_string(jinja_strip(call->task, call->self.text, NULL, call->variant));
    }
    struct span set = jinja_need_string(call->task, call->at[0]);
    return jinja_string(jinja_strip(call->task, call->self.text, &set, call->variant));
}

static struct value has_affix(const struct call *call) {
    struct span text = call->self.text;
    struct value only = call->at[0];
    struct items choices = only.kind == VALUE_TUPLE ? *only.items : (struct items){&only, 1, 1};
    jinja_spend(call->task, choices.count);
    for (size_t i = 0; i < choices.count; i++) {
        size_t length = jinja_need_string(call->task, choices.at[i]).length;
        if (length > text.length) {
            continue;
        }
        size_t start = call->variant == SIDE_LEFT ? 0 : text.length - length;
        if (jinja_equal(call->task, jinja_string(jinja_cut(text, start, start + length)),
                        choices.at[i])) {
            return jinja_bool(true);
        }
    }
    return jinja_bool(false);
}

/* A negative limit is none. */
static int64_t read_limit(struct task *task, struct value limit) {
    return jinja_is_given(limit) ? jinja_need_int(task, limit) : -1;
}

static struct value split_at(struct task *task, struct span text, struct value separator,
                             int64_t limit) {
    struct span mark = jinja_need_string(task, separator);
    if (mark.length == 0) {
        jinja_fail(task, "searching for an empty string is not supported");
    }
    struct value parts = jinja_collection(task, VALUE_LIST);
    size_t start = 0;
    while ((int64_t)parts.items->count != limit) {
        size_t offset = jinja_find(task, text, mark, start);
        if (offset == SIZE_MAX) {
            break;
        }
        jinja_push(task, parts.items, jinja_string(jinja_cut(text, start, offset)));
        start = offset + mark.length;
    }
    jinja_push(task, parts.items, jinja_string(jinja_cut(text, start, text.length)));
    return parts;
}

static struct value split(const struct call *call) {
    struct task *task = call->task;
    int64_t limit = read_limit(task, call->at[1]);
    if (jinja_is_given(call->at[0])) {
        return split_at(task, call->self.text, call->at[0], limit);
    }
    struct value words = jinja_collection(task, VALUE_LIST);
    struct span rest = jinja_strip(task, call->self.text, NULL, SIDE_LEFT);
    while (rest.length > 0) {
        size_t stop = (int64_t)words.items->count == limit ? rest.length : 0;
        for (size_t next = stop;
             stop < rest.length && !jinja_is_space(jinja_next_character(rest, &next));
             stop = next) {
            jinja_spend(task, 1);
        }
        jinja_push(task, words.items, jinja_string(jinja_cut(rest, 0, stop)));
        rest = jinja_strip(task, jinja_cut(rest, stop, rest.length), NULL, SIDE_LEFT);
    }
    return words;
}

static struct value replace(const struct call *call) {
    struct value parts =
        split_at(call->task, call->self.text, call->at[0], read_limit(call->task, call->at[2]));
    return jinja_join(call->task, *parts.items, jinja_need_string(call->task, call->at[1]));
}

static struct value count(const struct call *call) {
    return jinja_int((int64_t)split_at(call->task, call->self.text, call->at[0], -1).items->count -
                     1);
}

static struct value find(const struct call *call) {
    size_t offset =
        jinja_find(call->task, call->self.text, jinja_need_string(call->task, call->at[0]), 0);
    if (offset == SIZE_MAX) {
        return jinja_int(-1);
    }
    return jinja_int(
        (int64_t)jinja_length(call->task, jinja_string(jinja_cut(call->self.text, 0, offset))));
}

/* Beyond ASCII, Python's mappings depend on context and can change the length. */
static struct value change_case(const struct call *call) {
    struct span text = call->self.text;
    char *changed = jinja_allocate(call->task, text.length);
    for (size_t i = 0; i < text.length; i++) {
        unsigned char byte = text.data[i];
        if (!isascii(byte)) {
            jinja_fail(call->task, "changing the case of text that is not ASCII is not supported");
        }
        bool starts =
            i == 0 || (call->variant == CASING_TITLE && !isalpha((unsigned char)text.data[i - 1]));
        bool upper = call->variant == CASING_UPPER || (call->variant != CASING_LOWER && starts);
        changed[i] = (char)(upper ? toupper(byte) : tolower(byte));
    }
    return jinja_string((struct span){changed, text.length});
}

static struct value get(const struct call *call) {
    struct value found = jinja_lookup(call->task, call->self.items, call->at[0]);
    found = found.kind == VALUE_ABSENT ? call->at[1] : found;
    return found.kind == VALUE_ABSENT ? (struct value){.kind = VALUE_NONE} : found;
}

static struct value items(const struct call *call) {
    return jinja_pairs(call->task, call->self, VALUE_VIEW);
}

static struct value keys_or_values(const struct call *call) {
    struct value view = jinja_collection(call->task, VALUE_VIEW);
    for (size_t i = (size_t)call->variant; i < call->self.items->count; i += 2) {
        jinja_push(call->task, view.items, call->self.items->at[i]);
    }
    return view;
}

static const struct builtin STRING_METHODS[] = {
    {"capitalize", change_case, CASING_CAPITALIZE, {0}},
    {"count", count, 0, {"sub"}},
    {"endswith", has_affix, SIDE_RIGHT, {"suffix"}},
    {"find", find, 0, {"sub"}},
    {"join", join, 0, {"iterable"}},
    {"lower", change_case, CASING_LOWER, {0}},
    {"lstrip", strip, SIDE_LEFT, {"chars"}},
    {"replace", replace, 0, {"old", "new", "count"}},
    {"rstrip", strip, SIDE_RIGHT, {"chars"}},
    {"split", split, 0, {"sep", "maxsplit"}},
    {"startswith", has_affix, SIDE_LEFT, {"prefix"}},
    {"strip", strip, SIDE_BOTH, {"chars"}},
    {"title", change_case, CASING_TITLE, {0}},
    {"upper", change_case, CASING_UPPER, {0}},
    {0},
};

static const struct builtin DICT_METHODS[] = {
    {"get", get, 0, {"key", "default"}},
    {"items", items, 0, {0}},
    {"keys", keys_or_values, 0, {0}},
    {"values", keys_or_values, 1, {0}},
    {0},
};

const struct builtin *jinja_find_method(enum value_kind kind, struct span name) {
    if (kind == VALUE_STRING) {
        return jinja_find_row(STRING_METHODS, name);
    }
    return kind == VALUE_DICT ? jinja_find_row(DICT_METHODS, name) : NULL;
}
