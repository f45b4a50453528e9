/* Subexpressions with anchors. Terms have no ^ or $, so a fragment keeps four terms: its matches
 * that are anchored at neither end of the text, at the start, at the end, and at both. One thread
 * at a time. */
#ifndef GANNET_TEXT_GRAMMAR_REGEX_REGEX_FRAGMENT_H
#define GANNET_TEXT_GRAMMAR_REGEX_REGEX_FRAGMENT_H

#include "text/grammar/rules.h"

enum regex_tie {
    TIE_NONE = 0,
    TIE_START = 1,
    TIE_END = 2,
    TIE_BOTH = TIE_START | TIE_END,
    N_TIES,
};

/* A zeroed struct matches nothing. */
struct fragment {
    term texts[N_TIES];
    bool may_be_empty[N_TIES];
};

/* The empty text, tied: an anchor, unless that is TIE_NONE. */
struct fragment fragment_empty(enum regex_tie tie);
struct fragment fragment_character(term character);
struct fragment fragment_join(struct rules *rules, struct fragment first, struct fragment second);
struct fragment fragment_either(struct rules *rules, struct fragment one, struct fragment other);
struct fragment fragment_repeat(struct rules *rules, struct fragment item, int min_count,
                                int max_count);
/* The whole texts, with `padding` at each end that is not tied. */
term fragment_finish(struct rules *rules, struct fragment fragment, term padding);

#endif
