/* The inside of a lexicon, private to this folder: the tokens' bytes, byte tries of them in flat
 * arrays, and precomputed masks by token length. Read-only once made. */
#ifndef GANNET_TEXT_GRAMMAR_TOKEN_TRIE_H
#define GANNET_TEXT_GRAMMAR_TOKEN_TRIE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    MAX_SHORT_BYTES = 40,
    MAX_TOKEN_BYTES = 1024, /* a longer token is never allowed */
};

/* A trie is its nodes in depth-first order. Tokens with the same bytes are siblings. */
struct trie_node {
    uint32_t after; /* the first node that is not below this one */
    uint32_t token : 31;
    uint32_t is_token : 1;
    uint16_t depth; /* the number of bytes before this one */
    uint8_t byte;
    uint8_t longest_bytes; /* of the tokens from here down; UINT8_MAX stands for more too */
};

struct trie {
    struct trie_node *nodes;
    uint32_t n_nodes;
};

struct lexicon {
    int vocabulary;
    size_t mask_words;
    int longest_bytes;
    uint8_t *bytes;   /* of the tokens that are text, one after another */
    uint32_t *starts; /* [vocabulary + 1] */
    bool *is_special; /* [vocabulary] */
    struct trie all;
    struct trie not_plain;
    uint32_t *plain_masks; /* [MAX_PLAIN_LENGTH + 1][mask_words]: plain tokens up to each length */
    uint32_t *short_masks; /* [MAX_SHORT_BYTES + 1][mask_words]: all text tokens, likewise */
};

static inline void mask_allow(uint32_t *mask, uint32_t token) {
    mask[token / 32] |= 1U << token % 32;
}

#endif
