/* The values of a template and Python's rules for them. They live in a task's arena, and whatever
 * Python would raise fails that task. */
#ifndef GANNET_TEXT_JINJA_VALUE_H
#define GANNET_TEXT_JINJA_VALUE_H

#include "base/json.h"
#include "text/jinja/task.h"

enum value_kind {
    VALUE_ABSENT,    /* An argument that was not given, or a key that was not found. */
    VALUE_UNDEFINED, /* `text` is the missing name. */
    VALUE_NONE,
    VALUE_BOOL,
    VALUE_INT,
    VALUE_HUGE_INT, /* From JSON, past 64 bits: `text` is a C string, and can only be shown. */
    VALUE_FLOAT,
    VALUE_STRING,
    VALUE_LIST,
    VALUE_TUPLE,
    VALUE_RANGE,
    VALUE_VIEW,      /* What a dict's keys(), values() and items() give. */
    VALUE_GENERATOR, /* Always true, without a length, and empty once it has been read. */
    VALUE_DICT,      /* `items` holds keys and values by turns, as for a namespace. */
    VALUE_NAMESPACE,
    VALUE_LOOP,
    VALUE_MACRO,
    VALUE_BUILTIN,
};

struct items {
    struct value *at;
    size_t count;
    size_t capacity;
};

struct value {
    enum value_kind kind;
    bool is_markup; /* A string from `safe`, which escapes for HTML what is added to it. */
    /* An enum origin, for what printing adds: digits, quotes, brackets. Text has its own. */
    uint8_t origin;
    union {
        int64_t integer;
        double real;
        struct span text;
        struct items *items;
        struct {
            const struct items *items;
            size_t index;
        } loop;
        struct {
            const struct node *node;
            struct scope *scope;
        } macro;
        /* `self` is NULL unless it is a method. */
        struct {
            const struct builtin *row;
            const struct value *self;
        } builtin;
    };
};

enum operation {
    OPERATION_ADD,
    OPERATION_SUBTRACT,
    OPERATION_MULTIPLY,
    OPERATION_DIVIDE,
    OPERATION_FLOOR_DIVIDE,
    OPERATION_MODULO,
    OPERATION_POWER,
    OPERATION_JOIN,
    OPERATION_EQUAL,
    OPERATION_UNEQUAL,
    OPERATION_LESS,
    OPERATION_AT_MOST,
    OPERATION_GREATER,
    OPERATION_AT_LEAST,
    OPERATION_IN,
    OPERATION_NOT_IN,
};

/* value.c */
struct value jinja_bool(bool truth);
struct value jinja_int(int64_t integer);
struct value jinja_float(double real);
struct value jinja_string(struct span text);
struct value jinja_undefined(struct span name);
struct value jinja_collection(struct task *task, enum value_kind kind);
struct value jinja_from_json(struct task *task, const cJSON *json, struct origin_rule rule);
/* `result`, as trusted as `source` at most. For a number that is computed from it. */
struct value jinja_derive(struct value result, struct value source);
void jinja_push(struct task *task, struct items *items, struct value value);
struct value jinja_lookup(struct task *task, const struct items *pairs, struct value key);
void jinja_store(struct task *task, struct items *pairs, struct value key, struct value value);
/* Fails because `value` does not suit `use`. */
__attribute__((noreturn)) void jinja_refuse(struct task *task, const char *use, struct value value);
bool jinja_is_integer(struct value value);
bool jinja_is_number(struct value value);
bool jinja_is_true(struct value value);
int64_t jinja_need_int(struct task *task, struct value value);
double jinja_need_real(struct task *task, struct value value);
struct span jinja_need_string(struct task *task, struct value value);
size_t jinja_length(struct task *task, struct value value);
struct items jinja_iterate(struct task *task, struct value value);
/* A dict's (key, value) tuples, in a collection of this kind. */
struct value jinja_pairs(struct task *task, struct value dict, enum value_kind kind);

/* access.c */
struct value jinja_attribute(struct task *task, struct value object, struct span name);
struct value jinja_item(struct task *task, struct value object, struct value key);
/* `bounds` are the start, the stop and the step. */
struct value jinja_slice(struct task *task, struct value object, const struct value bounds[3]);

/* operators.c */
bool jinja_equal(struct task *task, struct value left, struct value right);
struct value jinja_operate(struct task *task, enum operation operation, struct value left,
                           struct value right);
/* Sorts `items` stably by the matching `keys`, which move with them. */
void jinja_sort(struct task *task, struct items items, struct items keys, bool reverse);

/* print.c */
struct print_style {
    bool json; /* As json.dumps, or else as repr. */
    bool ascii;
    bool sort_keys;
    const struct span *indent;
    struct span comma;
    struct span colon;
};

struct span jinja_print(struct task *task, struct value value, const struct print_style *style);
/* As Python's str. */
struct span jinja_text(struct task *task, struct value value);
/* The value's text as markup: escaped for HTML, unless it is markup already. */
struct value jinja_escape(struct task *task, struct value value);

/* format.c */
/* As Python's % on a string. */
struct value jinja_percent(struct task *task, struct span format, struct value values);

#endif
