/* The "pre_tokenizer" section of tokenizer.json: splits normalized text into words. BPE merges
 * never cross a word's edge. Read-only once read. */
#ifndef GANNET_TEXT_TOKENIZER_SPLIT_PRE_TOKENIZER_H
#define GANNET_TEXT_TOKENIZER_SPLIT_PRE_TOKENIZER_H

#include "text/tokenizer/split/pattern.h"
#include "text/tokenizer/split/piece.h"
#include "text/tokenizer/split/section.h"

/* What becomes of a pattern's matches: SplitDelimiterBehavior in `tokenizers`. */
enum split_behavior {
    SPLIT_ISOLATED,
    SPLIT_REMOVED,
    SPLIT_MERGED_WITH_PREVIOUS,
    SPLIT_MERGED_WITH_NEXT,
    SPLIT_CONTIGUOUS,
};

/* A Metaspace step if it has a mark; otherwise it splits at the pattern, if it has one. */
struct split_step {
    struct metaspace metaspace;
    pcre2_code *pattern;
    enum split_behavior behavior;
    bool invert; /* the text between the matches takes their part */
    bool add_prefix_space;
};

struct pre_tokenizer {
    struct split_step steps[SECTION_MAX_STEPS];
    int n_steps;
    pcre2_match_context *limits;
    bool is_byte_level; /* the vocabulary spells a word byte by byte */
    /* The index of the first step after ByteLevel, or 0. Such steps see words in its alphabet. */
    int first_spelled_step;
};

/* Takes a zeroed struct, which must be freed even after a failure. */
bool pre_tokenizer_read(struct pre_tokenizer *pre_tokenizer, const cJSON *root,
                        struct error *error);
void pre_tokenizer_free(struct pre_tokenizer *pre_tokenizer);

/* One thread's use of a pre-tokenizer. The caller fills the first three fields, the rest zeroed. */
struct splitter {
    const struct pre_tokenizer *pre_tokenizer;
    /* Called in order, and never with an empty word. */
    bool (*on_word)(void *context, struct piece word, struct error *error);
    void *context;
    pcre2_match_data *match;
    struct piece_buffer buffers[SECTION_MAX_STEPS];
    struct piece_buffer spelled;
    struct piece_buffer unspelled;
};

/* Fails if `on_word` does, or a pattern passes PCRE2's limits. */
bool splitter_run(struct splitter *splitter, struct piece piece, struct error *error);
void splitter_free(struct splitter *splitter);

#endif
