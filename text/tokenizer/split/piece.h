/* A stretch of text on its way through the tokenizer, which remembers where in the original text
 * each of its bytes came from. One thread at a time. */
#ifndef GANNET_TEXT_TOKENIZER_SPLIT_PIECE_H
#define GANNET_TEXT_TOKENIZER_SPLIT_PIECE_H

#include <stdint.h>

#include "base/buffer.h"

/* A view of valid UTF-8. */
struct piece {
    const char *data;
    size_t length;
    const uint32_t *origins; /* one a byte, or NULL if the bytes are the original's from `offset` */
    uint32_t offset;
};

/* A position inside the original character that the byte `at` came from. */
static inline uint32_t piece_origin(struct piece piece, size_t at) {
    return piece.origins ? piece.origins[at] : piece.offset + (uint32_t)at;
}

static inline struct piece piece_slice(struct piece piece, size_t start, size_t stop) {
    return (struct piece){piece.data + start, stop - start,
                          piece.origins ? piece.origins + start : NULL,
                          piece.offset + (uint32_t)start};
}

/* The memory of a piece that has been rewritten. A zeroed struct is empty. */
struct draft {
    struct buffer text;
    uint32_t *origins;
    size_t capacity;
};

void draft_clear(struct draft *draft);
void draft_free(struct draft *draft);
/* Appends bytes that all stand for the original character at `origin`. */
void draft_insert(struct draft *draft, const char *bytes, size_t n_bytes, uint32_t origin);
void draft_copy(struct draft *draft, struct piece piece);
/* Appends the piece with `content` for each `pattern`, which is not empty. */
void draft_replace(struct draft *draft, struct piece piece, const char *pattern,
                   const char *content);
/* Lasts until the draft changes. */
struct piece draft_piece(const struct draft *draft);

#endif
