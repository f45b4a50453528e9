#include "text/jinja/value.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "base/json_tree.h"

enum {
    COUNTED_BYTES_PER_STEP = 16
};

static const char *const KIND_NAMES[] = {"a missing argument",
                                         "an undefined value",
                                         "None",
                                         "a bool",
                                         "an int",
                                         "an integer of more than 64 bits",
                                         "a float",
                                         "a string",
                                         "a list",
                                         "a tuple",
                                         "a range",
                                         "a dict view",
                                         "a generator",
                                         "a dict",
                                         "a namespace",
                                         "a loop",
                                         "a macro",
                                         "a function"};

struct value jinja_bool(bool truth) {
    return (struct value){.kind = VALUE_BOOL, .integer = truth};
}

struct value jinja_int(int64_t integer) {
    return (struct value){.kind = VALUE_INT, .integer = integer};
}

struct value jinja_float(double real) {
    return (struct value){.kind = VALUE_FLOAT, .real = real};
}

struct value jinja_string(struct span text) {
    return (struct value){.kind = VALUE_STRING, .text = text};
}

struct value jinja_undefined(struct span name) {
    return (struct value){.kind = VALUE_UNDEFINED, .text = name};
}

struct value jinja_collection(struct task *task, enum value_kind kind) {
    return (struct value){.kind = kind, .items = jinja_allocate(task, sizeof(struct items))};
}

static struct value take_scratch(struct task *task, enum origin origin) {
    struct writer text = {0};
    jinja_write(task, &text, (struct span){task->scratch.data, task->scratch.length, NULL});
    jinja_mark(task, &text, 0, origin);
    buffer_clear(&task->scratch);
    return (struct value){.kind = VALUE_STRING, .origin = origin, .text = jinja_written(&text)};
}

/* Where the tree has not kept the spelling, a whole number counts as an int. */
static struct value number_from_json(const cJSON *json) {
    double real = json->valuedouble;
    if (!json->valuestring) {
        bool whole = fabs(real) < JSON_LEAST_LARGE_NUMBER && real == floor(real);
        return whole ? jinja_int((int64_t)real) : jinja_float(real);
    }
    if (strpbrk(json->valuestring, ".eE")) {
        return jinja_float(real);
    }
    errno = 0;
    int64_t integer = strtoll(json->valuestring, NULL, 10);
    return errno ? (struct value){.kind = VALUE_HUGE_INT, .text = jinja_span(json->valuestring)}
                 : jinja_int(integer);
}

static struct value scalar_from_json(struct task *task, const cJSON *json, enum origin origin) {
    if (cJSON_IsString(json)) {
        json_text(json, &task->scratch, task->error);
        return take_scratch(task, origin);
    }
    struct value value = {.kind = VALUE_NONE};
    if (cJSON_IsNumber(json)) {
        value = number_from_json(json);
    } else if (cJSON_IsBool(json)) {
        value = jinja_bool(cJSON_IsTrue(json));
    }
    value.origin = origin;
    return value;
}

/* Without its children, and with a guess at its quotes and separators. */
static size_t count_json_bytes(const cJSON *json) {
    return strlen("\"\":,") + (json->string ? strlen(json->string) : 0) +
           (json->valuestring ? strlen(json->valuestring) : 0);
}

static struct value from_json(struct task *task, const struct origin_path *path,
                              struct origin_rule rule) {
    const cJSON *json = path->json;
    task->n_input_bytes += count_json_bytes(json);
    if (!cJSON_IsArray(json) && !cJSON_IsObject(json)) {
        return scalar_from_json(task, json, path->origin);
    }
    struct value result = jinja_collection(task, cJSON_IsArray(json) ? VALUE_LIST : VALUE_DICT);
    result.origin = path->origin;
    jinja_enter(task);
    for (const cJSON *child = json->child; child; child = child->next) {
        struct origin_path inner = {child, path, path->depth + 1, path->origin};
        if (rule.find) {
            inner.origin = rule.find(rule.context, &inner);
        }
        struct value value = from_json(task, &inner, rule);
        if (result.kind == VALUE_LIST) {
            jinja_push(task, result.items, value);
        } else {
            json_key(child, &task->scratch);
            jinja_store(task, result.items, take_scratch(task, inner.origin), value);
        }
    }
    jinja_leave(task);
    return result;
}

struct value jinja_from_json(struct task *task, const cJSON *json, struct origin_rule rule) {
    return from_json(task, &(struct origin_path){.json = json, .origin = ORIGIN_REQUEST}, rule);
}

struct value jinja_derive(struct value result, struct value source) {
    enum origin origin = source.kind == VALUE_STRING ? jinja_origin(source.text) : source.origin;
    result.origin = MAX(result.origin, origin);
    return result;
}

void jinja_push(struct task *task, struct items *items, struct value value) {
    if (items->count == items->capacity) {
        items->capacity = items->capacity > 0 ? 2 * items->capacity : 2;
        struct value *grown = jinja_allocate(task, items->capacity * sizeof *grown);
        for (size_t i = 0; i < items->count; i++) {
            grown[i] = items->at[i];
        }
        items->at = grown;
    }
    items->at[items->count++] = value;
}

static struct value *find_slot(struct task *task, const struct items *pairs, struct value key) {
    size_t n_skipped = 0;
    size_t i = 0;
    for (; i < pairs->count; i += 2) {
        /* Every variable is looked up here, and most names differ in length. */
        if (key.kind == VALUE_STRING && pairs->at[i].kind == VALUE_STRING &&
            pairs->at[i].text.length != key.text.length) {
            n_skipped++;
        } else if (jinja_equal(task, pairs->at[i], key)) {
            break;
        }
    }
    jinja_spend(task, n_skipped);
    return i < pairs->count ? &pairs->at[i + 1] : NULL;
}

struct value jinja_lookup(struct task *task, const struct items *pairs, struct value key) {
    const struct value *slot = find_slot(task, pairs, key);
    return slot ? *slot : (struct value){0};
}

void jinja_store(struct task *task, struct items *pairs, struct value key, struct value value) {
    struct value *slot = find_slot(task, pairs, key);
    if (slot) {
        *slot = value;
        return;
    }
    jinja_push(task, pairs, key);
    jinja_push(task, pairs, value);
}

void jinja_refuse(struct task *task, const char *use, struct value value) {
    if (value.kind == VALUE_UNDEFINED) {
        jinja_fail(task, "'%.*s' is undefined", SPAN_ARGUMENTS(value.text));
    }
    jinja_fail(task, "cannot %s %s", use, KIND_NAMES[value.kind]);
}

bool jinja_is_integer(struct value value) {
    return value.kind == VALUE_INT || value.kind == VALUE_BOOL;
}

bool jinja_is_number(struct value value) {
    return jinja_is_integer(value) || value.kind == VALUE_FLOAT;
}

bool jinja_is_true(struct value value) {
    switch (value.kind) {
    case VALUE_ABSENT:
    case VALUE_UNDEFINED:
    case VALUE_NONE:
        return false;
    case VALUE_BOOL:
    case VALUE_INT:
        return value.integer != 0;
    case VALUE_FLOAT:
        return value.real != 0;
    case VALUE_STRING:
        return value.text.length > 0;
    case VALUE_LIST:
    case VALUE_TUPLE:
    case VALUE_RANGE:
    case VALUE_VIEW:
    case VALUE_DICT:
        return value.items->count > 0;
    default:
        return true;
    }
}

int64_t jinja_need_int(struct task *task, struct value value) {
    if (!jinja_is_integer(value)) {
        jinja_refuse(task, "take an integer from", value);
    }
    return value.integer;
}

double jinja_need_real(struct task *task, struct value value) {
    if (!jinja_is_number(value)) {
        jinja_refuse(task, "do arithmetic on", value);
    }
    return value.kind == VALUE_FLOAT ? value.real : (double)value.integer;
}

struct span jinja_need_string(struct task *task, struct value value) {
    if (value.kind != VALUE_STRING) {
        jinja_refuse(task, "use in place of a string", value);
    }
    return value.text;
}

size_t jinja_length(struct task *task, struct value value) {
    size_t n_characters = 0;
    switch (value.kind) {
    case VALUE_UNDEFINED:
        return 0;
    case VALUE_STRING:
        jinja_spend(task, value.text.length / COUNTED_BYTES_PER_STEP);
        for (size_t i = 0; i < value.text.length; i++) {
            n_characters += (value.text.data[i] & 0xC0) != 0x80;
        }
        return n_characters;
    case VALUE_LIST:
    case VALUE_TUPLE:
    case VALUE_RANGE:
    case VALUE_VIEW:
        return value.items->count;
    case VALUE_DICT:
        return value.items->count / 2;
    default:
        jinja_refuse(task, "take the length of", value);
    }
}

struct items jinja_iterate(struct task *task, struct value value) {
    struct items items = {0};
    switch (value.kind) {
    case VALUE_UNDEFINED:
        return items;
    case VALUE_STRING:
        for (size_t offset = 0; offset < value.text.length;) {
            size_t start = offset;
            jinja_next_character(value.text, &offset);
            jinja_push(task, &items, jinja_string(jinja_cut(value.text, start, offset)));
        }
        return items;
    case VALUE_LIST:
    case VALUE_TUPLE:
    case VALUE_RANGE:
    case VALUE_VIEW:
        return *value.items;
    case VALUE_GENERATOR:
        items = *value.items;
        value.items->count = 0;
        return items;
    case VALUE_DICT:
        for (size_t i = 0; i < value.items->count; i += 2) {
            jinja_push(task, &items, value.items->at[i]);
        }
        return items;
    default:
        jinja_refuse(task, "iterate over", value);
    }
}

struct value jinja_pairs(struct task *task, struct value dict, enum value_kind kind) {
    if (dict.kind != VALUE_DICT) {
        jinja_refuse(task, "take the items of", dict);
    }
    struct value pairs = jinja_collection(task, kind);
    for (size_t i = 0; i < dict.items->count; i += 2) {
        struct value pair = jinja_collection(task, VALUE_TUPLE);
        jinja_push(task, pair.items, dict.items->at[i]);
        jinja_push(task, pair.items, dict.items->at[i + 1]);
        jinja_push(task, pairs.items, pair);
    }
    return pairs;
}
