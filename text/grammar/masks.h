/* Builds a term's token mask by walking the token trie and the lazy DFA together, skipping each
 * subtree whose prefix is dead. Two shortcuts avoid most of the walk: the precomputed masks of
 * plain.h, and copying short tokens from a similar state's mask. An LRU cache keeps the masks that
 * took long. One thread at a time. */
#ifndef GANNET_TEXT_GRAMMAR_MASKS_H
#define GANNET_TEXT_GRAMMAR_MASKS_H

#include "text/grammar/dfa.h"
#include "text/grammar/mask_progress.h"
#include "text/grammar/token_trie.h"

enum {
    N_CACHED_MASKS = 32
};

struct cached_mask {
    term id;
    uint64_t last_use;
    uint32_t *words;
};

/* A cache entry as it was before one mask. */
struct mask_change {
    struct cached_mask *entry;
    struct cached_mask before;
    const struct cached_mask *last_walked;
    bool was_replaced; /* so the journal owns the old words */
};

/* A zeroed one is empty. */
struct mask_cache {
    struct cached_mask masks[N_CACHED_MASKS];
    uint64_t n_uses;
    const struct cached_mask *last_walked; /* the latest that had no help from plain masks */
    dfa_state path[MAX_TOKEN_BYTES + 1];   /* by depth in the trie; it outlasts a pause */
    struct mask_change *journal;
    size_t n_changes; /* which serves as a checkpoint */
    size_t journal_capacity;
};

/* Leaves it empty and usable. */
void mask_cache_free(struct mask_cache *cache);
void mask_cache_roll_back(struct mask_cache *cache, size_t n_changes);
void mask_cache_drop_journal(struct mask_cache *cache);
size_t mask_cache_count_bytes(const struct mask_cache *cache, const struct lexicon *lexicon);

/* The mask is wrong if this spends the rules. */
void mask_fill(struct mask_cache *cache, struct dfa *dfa, const struct lexicon *lexicon, term id,
               double deadline_seconds, struct mask_progress *progress, uint32_t *mask);

#endif
