/* A term is a node of a grammar's expression graph, named by its id. It stands for a language: a
 * set of texts. */
#ifndef GANNET_TEXT_GRAMMAR_TERM_H
#define GANNET_TEXT_GRAMMAR_TERM_H

#include <stdint.h>

/* Belongs to the rules that made it. */
typedef int32_t term;

enum {
    TERM_NOTHING = 0, /* matches no text */
    TERM_EMPTY = 1,   /* matches the empty text */
    REPEAT_UNBOUNDED = -1,
};

#endif
