/* A vocabulary for testing masks. Ids below 256 are single bytes, and the longer tokens are seeded
 * runs of letters, punctuation and wide characters, some cut in mid-character. */
#ifndef GANNET_TESTS_SUPPORT_RANDOM_LEXICON_H
#define GANNET_TESTS_SUPPORT_RANDOM_LEXICON_H

#include "text/grammar/grammar.h"

enum {
    SPECIAL = 256,
    N_TOKENS = 2400,
    VOCABULARY = N_TOKENS + 9,
    MASK_WORDS = (VOCABULARY + 31) / 32,
};

struct lexicon *random_lexicon_new(void);

#endif
