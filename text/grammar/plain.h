/* A shortcut for masks in free text, such as a JSON string. Plain characters are all but controls,
 * quotes, backslashes, U+2028, U+2029 and those from U+40000 on, and nearly all tokens are made of
 * them. If a search of the DFA proves that a state accepts any n plain characters, a precomputed
 * mask allows those tokens at once, and only the others need the trie walk. */
#ifndef GANNET_TEXT_GRAMMAR_PLAIN_H
#define GANNET_TEXT_GRAMMAR_PLAIN_H

#include "text/grammar/dfa.h"

enum {
    MAX_PLAIN_LENGTH = 48,
    NOT_PLAIN = -1,
};

/* In characters, of which the last may be cut short. NOT_PLAIN past MAX_PLAIN_LENGTH too. */
int plain_length(const uint8_t *bytes, size_t n_bytes);
/* The n for which the state takes a text that has a plain_length exactly if that is at most n.
 * NOT_PLAIN if there is none, or if it would take long to find. */
int plain_reach(struct dfa *dfa, dfa_state from);

#endif
