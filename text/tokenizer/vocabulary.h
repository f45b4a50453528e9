/* The "vocab" of a BPE model: a hash table from each token, as the file spells it, to its id.
 * Read-only once read. */
#ifndef GANNET_TEXT_TOKENIZER_VOCABULARY_H
#define GANNET_TEXT_TOKENIZER_VOCABULARY_H

#include "base/json.h"

enum {
    VOCABULARY_MAX_ID = (1 << 22) - 1,
    NO_TOKEN = -1,
};

struct vocabulary_entry {
    uint32_t offset; /* in `spellings` */
    uint32_t length;
    int32_t id;
};

struct vocabulary {
    struct buffer spellings;
    struct vocabulary_entry *entries;
    size_t n_entries;
    uint32_t *slots; /* a hash table of entry numbers, counted from 1 */
    size_t mask;
};

/* Takes a zeroed struct, which must be freed even after a failure. */
bool vocabulary_read(struct vocabulary *vocabulary, const cJSON *vocab, struct error *error);
void vocabulary_free(struct vocabulary *vocabulary);
/* An id, or NO_TOKEN. */
int32_t vocabulary_find(const struct vocabulary *vocabulary, const char *spelling, size_t length);

#endif
