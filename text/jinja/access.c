/* Attributes, subscripts and slices. As in Jinja, a dot prefers a method and brackets a key. */
#include "base/memory.h"
#include "text/jinja/builtin.h"

static struct value loop_attribute(struct value loop, struct span name) {
    const struct value *at = loop.loop.items->at;
    int64_t index = (int64_t)loop.loop.index;
    int64_t count = (int64_t)loop.loop.items->count;
    const struct {
        const char *name;
        struct value value;
    } rows[] = {
        {"index", jinja_int(index + 1)},
        {"index0", jinja_int(index)},
        {"revindex", jinja_int(count - index)},
        {"revindex0", jinja_int(count - index - 1)},
        {"first", jinja_bool(index == 0)},
        {"last", jinja_bool(index == count - 1)},
        {"length", jinja_int(count)},
        {"depth", jinja_int(1)},
        {"depth0", jinja_int(0)},
        {"previtem", index > 0 ? at[index - 1] : jinja_undefined(name)},
        {"nextitem", index + 1 < count ? at[index + 1] : jinja_undefined(name)},
    };
    for (size_t i = 0; i < COUNT_OF(rows); i++) {
        if (jinja_spells(name, rows[i].name)) {
            return rows[i].value;
        }
    }
    return jinja_undefined(name);
}

struct value jinja_attribute(struct task *task, struct value object, struct span name) {
    if (object.kind == VALUE_UNDEFINED) {
        jinja_refuse(task, "look inside", object);
    }
    const struct builtin *method = jinja_find_method(object.kind, name);
    if (method) {
        struct value *self = jinja_allocate(task, sizeof *self);
        *self = object;
        return (struct value){.kind = VALUE_BUILTIN, .builtin = {method, self}};
    }
    if (object.kind == VALUE_LOOP) {
        return loop_attribute(object, name);
    }
    struct value found = {0};
    if (object.kind == VALUE_DICT || object.kind == VALUE_NAMESPACE) {
        found = jinja_lookup(task, object.items, jinja_string(name));
    }
    return found.kind == VALUE_ABSENT ? jinja_undefined(name) : found;
}

static bool is_indexed(struct value value) {
    return value.kind == VALUE_STRING || value.kind == VALUE_LIST || value.kind == VALUE_TUPLE ||
           value.kind == VALUE_RANGE;
}

/* The characters from `start` up to `stop`. */
static struct value substring(struct task *task, struct span text, int64_t start, int64_t stop) {
    jinja_spend(task, (size_t)stop / DECODED_BYTES_PER_STEP);
    size_t first = 0;
    size_t offset = 0;
    for (int64_t i = 0; i < stop; i++) {
        jinja_next_character(text, &offset);
        first = i < start ? offset : first;
    }
    return jinja_string(jinja_cut(text, first, offset));
}

struct value jinja_item(struct task *task, struct value object, struct value key) {
    if (object.kind == VALUE_UNDEFINED) {
        jinja_refuse(task, "look inside", object);
    }
    if (object.kind == VALUE_DICT) {
        struct value found = jinja_lookup(task, object.items, key);
        if (found.kind != VALUE_ABSENT) {
            return found;
        }
    }
    if (is_indexed(object) && jinja_is_integer(key)) {
        int64_t count = (int64_t)jinja_length(task, object);
        int64_t index = key.integer < 0 ? key.integer + count : key.integer;
        if (index >= 0 && index < count) {
            return object.kind == VALUE_STRING ? substring(task, object.text, index, index + 1)
                                               : object.items->at[index];
        }
    }
    if (key.kind == VALUE_STRING) {
        return jinja_attribute(task, object, key.text);
    }
    return jinja_undefined(jinja_is_integer(key) ? jinja_text(task, key) : jinja_span("item"));
}

static int64_t clamp_bound(struct task *task, struct value bound, int64_t count, int64_t step,
                           bool is_start) {
    int64_t low = step < 0 ? -1 : 0;
    int64_t high = count + low;
    if (!jinja_is_given(bound)) {
        return is_start == (step > 0) ? low : high;
    }
    int64_t index = jinja_need_int(task, bound);
    index += index < 0 ? count : 0;
    return index < low ? low : index > high ? high : index;
}

struct value jinja_slice(struct task *task, struct value object, const struct value bounds[3]) {
    if (!is_indexed(object)) {
        jinja_refuse(task, "slice", object);
    }
    int64_t step = jinja_is_given(bounds[2]) ? jinja_need_int(task, bounds[2]) : 1;
    if (step == 0) {
        jinja_fail(task, "a slice's step cannot be zero");
    }
    int64_t count = (int64_t)jinja_length(task, object);
    int64_t start = clamp_bound(task, bounds[0], count, step, true);
    int64_t stop = clamp_bound(task, bounds[1], count, step, false);
    if (object.kind == VALUE_STRING && step == 1) {
        return substring(task, object.text, start, stop);
    }
    struct items items = jinja_iterate(task, object);
    struct value result = jinja_collection(task, object.kind);
    for (int64_t i = start; step > 0 ? i < stop : i > stop;) {
        jinja_push(task, result.items, items.at[i]);
        if (__builtin_add_overflow(i, step, &i)) {
            break;
        }
    }
    return object.kind == VALUE_STRING ? jinja_join(task, *result.items, jinja_span("")) : result;
}
