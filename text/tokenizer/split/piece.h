/* Text with alignments, as NormalizedString is in `tokenizers`: each byte knows its offset in the
 * original text, through normalizing and splitting. One thread at a time. */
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
struct piece_buffer {
    struct buffer text;
    uint32_t *origins;
    size_t capacity;
};

void piece_buffer_clear(struct piece_buffer *buffer);
void piece_buffer_free(struct piece_buffer *buffer);
/* Appends bytes that all stand for the original character at `origin`. */
void piece_buffer_insert(struct piece_buffer *buffer, const char *bytes, size_t n_bytes,
                         uint32_t origin);
void piece_buffer_copy(struct piece_buffer *buffer, struct piece piece);
/* Appends the piece with `content` for each `pattern`, which is not empty. */
void piece_buffer_replace(struct piece_buffer *buffer, struct piece piece, const char *pattern,
                          const char *content);
/* Lasts until the buffer changes. */
struct piece piece_buffer_view(const struct piece_buffer *buffer);

#endif
