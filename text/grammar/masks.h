/* Finds the tokens that a term may start with, and remembers the answers that took longest.
 * One thread at a time. */
#ifndef GANNET_TEXT_GRAMMAR_MASKS_H
#define GANNET_TEXT_GRAMMAR_MASKS_H

#include "text/grammar/automaton.h"
#include "text/grammar/lexicon.h"

enum {
    N_CACHED_MASKS = 32
};

/* A zeroed one is empty. */
struct mask_cache {
    struct cached_mask {
        term id;
        uint64_t last_use;
        uint32_t *words;
    } masks[N_CACHED_MASKS];
    uint64_t n_uses;
    const struct cached_mask *last_walked; /* the latest that had no help from plain masks */
};

/* Leaves it empty and usable. */
void mask_cache_free(struct mask_cache *cache);
/* The mask is wrong if this spends the rules. */
void mask_fill(struct mask_cache *cache, struct automaton *automaton, const struct lexicon *lexicon,
               term id, double deadline_seconds, struct mask_progress *progress, uint32_t *mask);

#endif
