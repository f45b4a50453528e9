/* The "added_tokens" section of tokenizer.json: strings, such as special tokens, that become one
 * token wherever they occur, before BPE sees the text. A byte trie finds the leftmost-longest
 * match. Read-only once read. */
#ifndef GANNET_TEXT_TOKENIZER_ADDED_TOKENS_H
#define GANNET_TEXT_TOKENIZER_ADDED_TOKENS_H

#include "text/tokenizer/pair_map.h"
#include "text/tokenizer/split/normalizer.h"
#include "text/tokenizer/vocabulary.h"

struct added_token {
    int32_t id;
    struct buffer content; /* as the file has it */
    struct buffer pattern; /* as it is looked for: normalized, if `is_normalized` */
    bool is_special;
    bool is_normalized;
    bool single_word;
    bool strip_left;
    bool strip_right;
};

/* Edges are (node, byte) pairs, and the root is node 0. */
struct added_trie {
    struct pair_map edges;
    const struct added_token **token_at; /* by node */
    int32_t n_nodes;
    bool can_start[UINT8_MAX + 1];
};

struct added_tokens {
    struct added_token *tokens;
    size_t n_tokens;
    struct added_trie raw;        /* to look for in the original text */
    struct added_trie normalized; /* to look for in what is left, once that is normalized */
};

/* Takes a zeroed struct, which must be freed even after a failure. */
bool added_tokens_read(struct added_tokens *added, const cJSON *root,
                       const struct vocabulary *vocabulary, const struct normalizer *normalizer,
                       struct error *error);
void added_tokens_free(struct added_tokens *added);

/* A pass over one piece. The caller fills the first four fields, the rest zeroed. */
struct added_scan {
    const struct added_trie *trie;
    struct piece piece;
    bool (*allows)(void *context, int32_t id, struct piece token); /* false skips a match */
    void *context;
    size_t searched;  /* the search goes on from here */
    size_t given;     /* the text up to here has been handed out */
    size_t space_end; /* of the last run of spaces that a token stripped to its right */
    bool is_done;
};

struct added_match {
    struct piece before; /* plain text, maybe empty */
    struct piece token;  /* with the spaces that it strips */
    int32_t id;          /* NO_TOKEN on the last match, which has only the rest of the text */
};

/* Finds the leftmost token, and there the longest. False when the piece is used up. */
bool added_scan_next(struct added_scan *scan, struct added_match *match);

#endif
