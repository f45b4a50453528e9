/* A token's offsets: the bytes of the original text that it came from. */
#ifndef GANNET_TEXT_TOKENIZER_TOKEN_RANGE_H
#define GANNET_TEXT_TOKENIZER_TOKEN_RANGE_H

#include <stdint.h>

/* Empty for a token that the post-processor added. */
struct token_range {
    uint32_t start;
    uint32_t stop;
};

#endif
