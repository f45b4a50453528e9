/* The "model" section of tokenizer.json: byte-pair encoding (BPE) of one word. A min-heap of merge
 * ranks over a linked list of symbols makes it O(n log n). Read-only once read. */
#ifndef GANNET_TEXT_TOKENIZER_BPE_H
#define GANNET_TEXT_TOKENIZER_BPE_H

#include "text/tokenizer/pair_map.h"
#include "text/tokenizer/vocabulary.h"

struct bpe {
    struct vocabulary vocabulary;
    struct pair_map ranks;           /* of the merge of two ids */
    int32_t *merged_ids;             /* by rank */
    int32_t byte_ids[UINT8_MAX + 1]; /* the byte-level alphabet, or the <0xAB> tokens */
    int32_t unknown_id;              /* if NO_TOKEN, what cannot be spelled is dropped */
    bool is_byte_level;
    bool fuse_unknown;
    bool ignore_merges; /* for a word that is itself a token */
};

/* Takes a zeroed struct, which must be freed even after a failure. */
bool bpe_read(struct bpe *bpe, const cJSON *root, bool is_byte_level, struct error *error);
void bpe_free(struct bpe *bpe);

struct bpe_symbol {
    int32_t id;
    uint32_t start; /* in bytes of the word; it ends where the next begins */
    int32_t previous;
    int32_t next;
    int32_t rank; /* of its merge with the next */
};

/* One word's tokens, and memory to use again for the next. A zeroed struct is ready. */
struct bpe_word {
    struct bpe_symbol *symbols;
    size_t n_symbols;
    size_t symbol_capacity;
    uint64_t *heap; /* possible merges, as rank and position, the least first */
    size_t n_heap;
    size_t heap_capacity;
    struct buffer spelling;
};

/* `text` is valid UTF-8 and not empty. */
void bpe_encode(const struct bpe *bpe, const char *text, size_t n_bytes, struct bpe_word *word);
void bpe_word_free(struct bpe_word *word);

#endif
