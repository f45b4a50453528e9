/* The "pre_tokenizer" section: cuts normalized text into the words that merges stay within.
 * Read-only once read. */
#ifndef GANNET_TEXT_TOKENIZER_SPLIT_PRE_TOKENIZER_H
#define GANNET_TEXT_TOKENIZER_SPLIT_PRE_TOKENIZER_H

#include "text/tokenizer/split/pattern.h"
#include "text/tokenizer/split/piece.h"
#include "text/tokenizer/split/section.h"

/* A Metaspace step if it has a mark; otherwise it cuts at the pattern, if it has one. */
struct split_step {
    struct metaspace metaspace;
    pcre2_code *pattern;
    bool add_prefix_space;
    bool drop_matches;
    bool drop_gaps;
};

struct pre_tokenizer {
    struct split_step steps[SECTION_MAX_STEPS];
    int n_steps;
    pcre2_match_context *limits;
    bool is_byte_level; /* the vocabulary spells a word byte by byte */
};

/* Takes a zeroed struct, which must be freed even after a failure. */
bool pre_tokenizer_read(struct pre_tokenizer *pre_tokenizer, const cJSON *root,
                        struct error *error);
void pre_tokenizer_free(struct pre_tokenizer *pre_tokenizer);

/* One thread's use of a pre-tokenizer. The caller fills the first three fields, the rest zeroed. */
struct splitter {
    const struct pre_tokenizer *pre_tokenizer;
    void (*on_word)(void *context, struct piece word); /* in order; never an empty one */
    void *context;
    pcre2_match_data *match;
    struct draft drafts[SECTION_MAX_STEPS];
};

/* Fails only if a pattern passes PCRE2's limits. */
bool splitter_run(struct splitter *splitter, struct piece piece, struct error *error);
void splitter_free(struct splitter *splitter);

#endif
