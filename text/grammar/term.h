/* A term is a node of a grammar's expression graph, named by its id. It stands for a language: a
 * set of texts. */
#ifndef GANNET_TEXT_GRAMMAR_TERM_H
#define GANNET_TEXT_GRAMMAR_TERM_H

#include <stdbool.h>
#include <stdint.h>

/* Belongs to the rules that made it. */
typedef int32_t term;

enum {
    TERM_NOTHING = 0, /* matches no text */
    TERM_EMPTY = 1,   /* matches the empty text */
    REPEAT_UNBOUNDED = -1,
};

/* A part of a set: a key, and what follows it. */
struct set_member {
    term key; /* not empty, and reaches no declared term */
    term rest;
    int max_count;    /* INT_MAX for any number */
    bool is_required; /* it must come, and before any member that is listed after it */
    /* Its key differs from all earlier keys of such members, so it must have `max_count` texts to
     * spare. Two such keys never overlap or touch in a text. */
    bool is_distinct;
};

#endif
