/* Incremental detokenizer: turns one sequence's generated tokens into UTF-8 as they come, holding
 * back the first bytes of a character that is split between tokens. One thread at a time. */
#ifndef GANNET_TEXT_TOKENIZER_DETOKENIZER_H
#define GANNET_TEXT_TOKENIZER_DETOKENIZER_H

#include "text/tokenizer/tokenizer.h"

/* Valid UTF-8, which may hold NULs and need not end in one. `data` is never NULL. */
struct text_view {
    const char *data;
    size_t length;
};

/* The caller fills the first field, the rest zeroed. */
struct detokenizer {
    const struct tokenizer *tokenizer;
    struct buffer unfinished; /* the first bytes of a character */
    struct buffer text;
    struct buffer skipped;
};

/* The views last until the next push. */
struct detokenized {
    /* The characters that this token completes: "", "", "€" for the bytes E2, 82, AC, and U+FFFD
     * for a broken one. */
    struct text_view text;
    struct text_view skipped; /* the spelling of a token that is skipped */
};

/* An id that the tokenizer lacks has no text. With `is_last`, nothing is held back. */
struct detokenized detokenizer_push(struct detokenizer *detokenizer, int32_t id, bool is_skipped,
                                    bool is_last);
void detokenizer_free(struct detokenizer *detokenizer);

#endif
