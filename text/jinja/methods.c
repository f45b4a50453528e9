/* The methods of Python's strings, lists and dicts, and of Jinja's loop. */
#include <string.h>

#include "text/jinja/builtin.h"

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

static size_t find_last(struct task *task, struct span text, struct span part) {
    size_t last = SIZE_MAX;
    for (size_t start = 0; start <= text.length; start = last + 1) {
        size_t offset = jinja_find(task, text, part, start);
        if (offset == SIZE_MAX) {
            break;
        }
        last = offset;
    }
    return last;
}

static struct value find(const struct call *call) {
    struct span text = call->self.text;
    struct span part = jinja_need_string(call->task, call->at[0]);
    size_t offset = call->variant == SIDE_LEFT ? jinja_find(call->task, text, part, 0)
                                               : find_last(call->task, text, part);
    if (offset == SIZE_MAX) {
        return jinja_int(-1);
    }
    return jinja_int((int64_t)jinja_length(call->task, jinja_string(jinja_cut(text, 0, offset))));
}

/* Mirrors the text, splits that, and mirrors the result. */
static struct value split_from_right(const struct call *call) {
    const struct value backwards[] = {{0}, {0}, jinja_int(-1)};
    struct call mirrored = *call;
    mirrored.self = jinja_slice(call->task, call->self, backwards);
    if (call->at[0].kind == VALUE_STRING) {
        mirrored.at[0] = jinja_slice(call->task, call->at[0], backwards);
    }
    struct value parts = jinja_slice(call->task, split(&mirrored), backwards);
    for (size_t i = 0; i < parts.items->count; i++) {
        parts.items->at[i] = jinja_slice(call->task, parts.items->at[i], backwards);
    }
    return parts;
}

static struct value remove_affix(const struct call *call) {
    struct span text = call->self.text;
    size_t length = jinja_need_string(call->task, call->at[0]).length;
    if (!jinja_is_true(has_affix(call))) {
        return call->self;
    }
    return jinja_string(call->variant == SIDE_LEFT ? jinja_cut(text, length, text.length)
                                                   : jinja_cut(text, 0, text.length - length));
}

static bool is_line_break(int character) {
    return (character >= '\n' && character <= '\r') || (character >= 0x1C && character <= 0x1E) ||
           character == 0x85 || character == 0x2028 || character == 0x2029;
}

struct items jinja_lines(struct task *task, struct span text) {
    struct items lines = {0};
    size_t start = 0;
    jinja_spend(task, text.length / DECODED_BYTES_PER_STEP);
    for (size_t offset = 0; offset < text.length;) {
        size_t stop = offset;
        int character = jinja_next_character(text, &offset);
        if (is_line_break(character)) {
            jinja_push(task, &lines, jinja_string(jinja_cut(text, start, stop)));
            offset += character == '\r' && offset < text.length && text.data[offset] == '\n';
            start = offset;
        }
    }
    if (start < text.length) {
        jinja_push(task, &lines, jinja_string(jinja_cut(text, start, text.length)));
    }
    return lines;
}

static struct value split_lines(const struct call *call) {
    struct value lines = jinja_collection(call->task, VALUE_LIST);
    *lines.items = jinja_lines(call->task, call->self.text);
    return lines;
}

static struct value change_case(const struct call *call) {
    return jinja_string(jinja_change_case(call->task, call->self.text, call->variant));
}

static struct value format(const struct call *call) {
    return jinja_format(call->task, call->self.text, call->arguments);
}

static struct value index_of(const struct call *call) {
    for (size_t i = 0; i < call->self.items->count; i++) {
        if (jinja_equal(call->task, call->self.items->at[i], call->at[0])) {
            return jinja_int((int64_t)i);
        }
    }
    jinja_fail(call->task, "index does not find the item");
}

static struct value cycle(const struct call *call) {
    struct items choices = call->arguments.positional;
    if (choices.count == 0) {
        jinja_fail(call->task, "loop.cycle needs an argument");
    }
    return choices.at[call->self.loop.index % choices.count];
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
    {"find", find, SIDE_LEFT, {"sub"}},
    {"format", format, 0, {"*"}},
    {"join", join, 0, {"iterable"}},
    {"lower", change_case, CASING_LOWER, {0}},
    {"lstrip", strip, SIDE_LEFT, {"chars"}},
    {"removeprefix", remove_affix, SIDE_LEFT, {"prefix"}},
    {"removesuffix", remove_affix, SIDE_RIGHT, {"suffix"}},
    {"replace", replace, 0, {"old", "new", "count"}},
    {"rfind", find, SIDE_RIGHT, {"sub"}},
    {"rsplit", split_from_right, 0, {"sep", "maxsplit"}},
    {"rstrip", strip, SIDE_RIGHT, {"chars"}},
    {"split", split, 0, {"sep", "maxsplit"}},
    {"splitlines", split_lines, 0, {0}},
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

static const struct builtin LIST_METHODS[] = {{"index", index_of, 0, {"value"}}, {0}};
static const struct builtin LOOP_METHODS[] = {{"cycle", cycle, 0, {"*"}}, {0}};

const struct builtin *jinja_find_method(enum value_kind kind, struct span name) {
    switch (kind) {
    case VALUE_STRING:
        return jinja_find_row(STRING_METHODS, name);
    case VALUE_DICT:
        return jinja_find_row(DICT_METHODS, name);
    case VALUE_LIST:
    case VALUE_TUPLE:
        return jinja_find_row(LIST_METHODS, name);
    case VALUE_LOOP:
        return jinja_find_row(LOOP_METHODS, name);
    default:
        return NULL;
    }
}
