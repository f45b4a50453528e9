#include "text/tokenizer/split/piece.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

void piece_buffer_clear(struct piece_buffer *buffer) {
    buffer_clear(&buffer->text);
}

void piece_buffer_free(struct piece_buffer *buffer) {
    buffer_free(&buffer->text);
    free(buffer->origins);
}

/* Returns the place for the new bytes' origins. */
static uint32_t *append(struct piece_buffer *buffer, const char *bytes, size_t n_bytes) {
    size_t start = buffer->text.length;
    buffer_append(&buffer->text, bytes, n_bytes);
    buffer->origins = memory_grow(buffer->origins, &buffer->capacity, start + n_bytes + 1,
                                  sizeof *buffer->origins);
    return buffer->origins + start;
}

void piece_buffer_insert(struct piece_buffer *buffer, const char *bytes, size_t n_bytes,
                         uint32_t origin) {
    uint32_t *origins = append(buffer, bytes, n_bytes);
    for (size_t i = 0; i < n_bytes; i++) {
        origins[i] = origin;
    }
}

void piece_buffer_copy(struct piece_buffer *buffer, struct piece piece) {
    uint32_t *origins = append(buffer, piece.data, piece.length);
    for (size_t i = 0; i < piece.length; i++) {
        origins[i] = piece_origin(piece, i);
    }
}

void piece_buffer_replace(struct piece_buffer *buffer, struct piece piece, const char *pattern,
                          const char *content) {
    size_t n_pattern = strlen(pattern);
    size_t n_content = strlen(content);
    size_t copied = 0;
    size_t at = 0;
    while (at + n_pattern <= piece.length) {
        if (piece.data[at] != pattern[0] || memcmp(piece.data + at, pattern, n_pattern) != 0) {
            at++;
            continue;
        }
        piece_buffer_copy(buffer, piece_slice(piece, copied, at));
        at += n_pattern;
        piece_buffer_insert(buffer, content, n_content, piece_origin(piece, at - 1));
        copied = at;
    }
    piece_buffer_copy(buffer, piece_slice(piece, copied, piece.length));
}

struct piece piece_buffer_view(const struct piece_buffer *buffer) {
    return (struct piece){buffer->text.data, buffer->text.length, buffer->origins, 0};
}
