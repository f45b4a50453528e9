/* Filters, tests, methods and global functions. Each is a row of a table that ends with a zeroed
 * row, and the row names its parameters, so that arguments are checked in one place. */
#ifndef GANNET_TEXT_JINJA_BUILTIN_H
#define GANNET_TEXT_JINJA_BUILTIN_H

#include "text/jinja/value.h"

enum {
    BUILTIN_MAX_PARAMETERS = 4
};

struct arguments {
    struct items positional;
    struct items named; /* Names and values by turns. */
};

struct call {
    struct task *task;
    int variant;
    struct value self;
    struct value at[BUILTIN_MAX_PARAMETERS];
    struct arguments arguments;
};

struct builtin {
    const char *name;
    struct value (*run)(const struct call *call);
    int variant; /* Tells apart the rows that share a function. */
    /* A first parameter of "*" takes any arguments and leaves `at` empty. */
    const char *parameters[BUILTIN_MAX_PARAMETERS];
};

/* builtin.c */
const struct builtin *jinja_find_row(const struct builtin *table, struct span name);
const struct builtin *jinja_find_function(struct span name);
struct value jinja_invoke(struct task *task, const struct builtin *row, struct value self,
                          struct arguments arguments);
/* Neither absent nor None. */
bool jinja_is_given(struct value value);

/* methods.c */
const struct builtin *jinja_find_method(enum value_kind kind, struct span name);
struct value jinja_join(struct task *task, struct items items, struct span separator);
struct items jinja_lines(struct task *task, struct span text);

/* case.c */
enum casing {
    CASING_LOWER,
    CASING_UPPER,
    CASING_CAPITALIZE,
    CASING_TITLE,   /* The method: a word is a run of cased letters. */
    CASING_HEADING, /* The title filter: a word follows a space, a hyphen or an opening bracket. */
};

struct span jinja_change_case(struct task *task, struct span text, enum casing casing);

/* format.c */
/* As Python's str.format. */
struct value jinja_format(struct task *task, struct span format, struct arguments arguments);

/* scalar_filters.c */
const struct builtin *jinja_find_scalar_filter(struct span name);

/* filters.c */
struct value jinja_filter(struct task *task, struct span name, struct value subject,
                          struct arguments arguments);

/* predicates.c */
struct value jinja_test(struct task *task, struct span name, struct value subject,
                        struct arguments arguments);

#endif
