/* Constrained decoding: a compiled grammar, and matchers that give the bit mask of the tokens that
 * may come next. A matcher's state is the Brzozowski derivative of the grammar by the text so far.
 * A token is allowed only if the text can still be completed after it, so there are no dead ends.
 *
 * Matchers fill their grammar's caches and draw on its allowance of work. A fork shares only the
 * compiled terms, so whether a call passes a limit depends on the earlier calls on that fork alone,
 * less those that were rolled back. Pauses make no difference.
 *
 * Any thread may make, share and release a grammar. One thread at a time uses the matchers of a
 * grammar and of all its forks. */
#ifndef GANNET_TEXT_GRAMMAR_GRAMMAR_H
#define GANNET_TEXT_GRAMMAR_GRAMMAR_H

#include "base/error.h"
#include "text/grammar/lexicon.h"
#include "text/grammar/mask_progress.h"
#include "text/grammar/rules.h"

struct grammar;

/* Takes the rules, even on failure. Refuses rules past their limit, and a `start` that matches no
 * text or only the empty one. */
struct grammar *grammar_new(struct rules *rules, term start, const struct lexicon *lexicon,
                            struct error *error);
/* The same language, with empty caches and a full allowance. */
struct grammar *grammar_fork(struct grammar *grammar);
/* One more owner. Harmless for NULL, as is releasing. */
struct grammar *grammar_share(struct grammar *grammar);
void grammar_release(struct grammar *grammar);
/* The memory that it does not share with a parent, before any other thread has a matcher in it; 0
 * for NULL. */
size_t grammar_count_bytes(const struct grammar *grammar);

/* For speculation: a point to which the caches and the allowance can be put back exactly. Until
 * grammar_commit, a call fails where it would have had to flush a cache. */
int grammar_checkpoint(struct grammar *grammar);
/* Drops this checkpoint, the later ones, and the matchers that have moved since. */
void grammar_roll_back(struct grammar *grammar, int checkpoint);
/* Drops all checkpoints, and keeps what was done. */
void grammar_commit(struct grammar *grammar);

/* A position in a grammar: a plain value, which is copied freely. */
struct matcher {
    struct grammar *grammar;
    int32_t state;
    int32_t captured; /* a term: the bytes so far of a key that may not come again */
};

struct matcher matcher_start(struct grammar *grammar);
/* Moves past the token. False, and unmoved, if it is not allowed. */
bool matcher_advance(struct matcher *matcher, int32_t token);
bool matcher_may_end(struct matcher matcher);
/* It may end, and nothing can follow. */
bool matcher_is_complete(struct matcher matcher);
/* Writes (vocabulary + 31) / 32 words: bit i % 32 of word i / 32 allows token i. False if that
 * would pass the grammar's limits on work or memory, or if the text must go on with a byte that no
 * token spells. */
bool matcher_fill_mask(struct matcher matcher, uint32_t *mask);

/* As matcher_fill_mask, but it may pause once system_seconds() has passed the deadline. The next
 * call on the grammar must then have the same matcher, progress and mask, and gets further. */
bool matcher_work_on_mask(struct matcher matcher, double deadline_seconds,
                          struct mask_progress *progress, uint32_t *mask);

/* Whether matcher_compact has anything to do. */
bool grammar_needs_compaction(const struct grammar *grammar);
/* Flushes caches that have grown large, after which the grammar's other matchers are invalid. A
 * long text needs this after each mask to stay within the limit on memory. Not under a checkpoint.
 */
void matcher_compact(struct matcher *matcher);

#endif
