/* Tokenizers for unit tests, opened from text in memory. */
#ifndef GANNET_TESTS_SUPPORT_TINY_TOKENIZER_H
#define GANNET_TESTS_SUPPORT_TINY_TOKENIZER_H

#include "text/tokenizer/tokenizer.h"

/* The tiny tokenizer is SentencePiece-style, with NFC. Ids below 256 are the fallback bytes. */
enum tiny_id {
    TINY_BOS = 256,
    TINY_EOS,
    TINY_SPACE,
    TINY_O,
    TINY_N,
    TINY_ON,
    TINY_SPACE_ON,
    TINY_AB,
    TINY_CD,
    TINY_EF,
    TINY_TAG, /* "<t>", an added token that strips spaces to its right */
    TINY_SIZE,
};

void tiny_tokenizer_json(struct buffer *out);
struct tokenizer *tiny_tokenizer_open(void);
/* Opens a tokenizer.json with these bytes. */
struct tokenizer *tokenizer_from_bytes(const char *json, size_t n_bytes, struct error *error);

#endif
