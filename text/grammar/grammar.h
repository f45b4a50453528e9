/* Holds generated tokens to a language: which tokens may come next, as a bit mask. A token is
 * allowed only if the text can still be completed after it, so a matcher never meets a dead end.
 *
 * Any thread may make a grammar, share it and release it. Its matchers fill its caches, so one
 * thread at a time uses all of them. */
#ifndef GANNET_TEXT_GRAMMAR_GRAMMAR_H
#define GANNET_TEXT_GRAMMAR_GRAMMAR_H

#include "base/error.h"
#include "text/grammar/rules.h"

/* A model's tokens, arranged for building masks. Read-only, and outlives its grammars. */
struct lexicon;
struct tokenizer;

/* `vocabulary` is the model's. An id that has no bytes, or over 1024, is never allowed. */
struct lexicon *lexicon_new(const struct tokenizer *tokenizer, int vocabulary);
void lexicon_free(struct lexicon *lexicon);

struct grammar;

/* Takes the rules, even on failure. Refuses rules past their limit, and a `start` that matches no
 * text or only the empty one. */
struct grammar *grammar_new(struct rules *rules, term start, const struct lexicon *lexicon,
                            struct error *error);
/* One more owner. Harmless for NULL, as is releasing. */
struct grammar *grammar_share(struct grammar *grammar);
void grammar_release(struct grammar *grammar);
/* The memory of its tables, before any other thread has a matcher in it; 0 for NULL. */
size_t grammar_count_bytes(const struct grammar *grammar);

/* A place in a grammar: a plain value, which lasts as long as the grammar and is copied freely. */
struct matcher {
    struct grammar *grammar;
    int32_t state;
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

/* How far an unfinished mask has come. A zeroed one has not begun. */
struct mask_progress {
    bool is_paused;
    bool is_plain;
    int known_bytes;
    uint32_t next_node;
};

/* As matcher_fill_mask, but it may pause once system_seconds() has passed the deadline. A call with
 * the same matcher, progress and mask then goes on, and always gets further. */
bool matcher_work_on_mask(struct matcher matcher, double deadline_seconds,
                          struct mask_progress *progress, uint32_t *mask);

#endif
