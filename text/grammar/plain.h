/* Plain characters are those that nearly every free text takes as they are: all but controls,
 * quotes, backslashes, the two Unicode line ends and the planes past the fourth. Nearly all tokens
 * are made of them, so a place that is shown to take any n of them takes those tokens without a
 * look at each. */
#ifndef GANNET_TEXT_GRAMMAR_PLAIN_H
#define GANNET_TEXT_GRAMMAR_PLAIN_H

#include "text/grammar/dfa.h"

enum {
    MAX_PLAIN_LENGTH = 48,
    NOT_PLAIN = -1,
};

/* In characters, of which the last may be cut short. NOT_PLAIN past MAX_PLAIN_LENGTH too. */
int plain_length(const uint8_t *bytes, size_t n_bytes);
/* The n for which the row takes a text that has a plain_length exactly if that is at most n.
 * NOT_PLAIN if there is none, or if it would take long to find. */
int plain_reach(struct automaton *automaton, row_id from);

#endif
