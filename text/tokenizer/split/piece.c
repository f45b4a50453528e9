#include "text/tokenizer/split/piece.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

void draft_clear(struct draft *draft) {
    buffer_clear(&draft->text);
}

void draft_free(struct draft *draft) {
    buffer_free(&draft->text);
    free(draft->origins);
}

/* Returns the place for the new bytes' origins. */
static uint32_t *append(struct draft *draft, const char *bytes, size_t n_bytes) {
    size_t start = draft->text.length;
    buffer_append(&draft->text, bytes, n_bytes);
    draft->origins =
        memory_grow(draft->origins, &draft->capacity, start + n_bytes + 1, sizeof *draft->origins);
    return draft->origins + start;
}

void draft_insert(struct draft *draft, const char *bytes, size_t n_bytes, uint32_t origin) {
    uint32_t *origins = append(draft, bytes, n_bytes);
    for (size_t i = 0; i < n_bytes; i++) {
        origins[i] = origin;
    }
}

void draft_copy(struct draft *draft, struct piece piece) {
    uint32_t *origins = append(draft, piece.data, piece.length);
    for (size_t i = 0; i < piece.length; i++) {
        origins[i] = piece_origin(piece, i);
    }
}

void draft_replace(struct draft *draft, struct piece piece, const char *pattern,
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
        draft_copy(draft, piece_slice(piece, copied, at));
        at += n_pattern;
        draft_insert(draft, content, n_content, piece_origin(piece, at - 1));
        copied = at;
    }
    draft_copy(draft, piece_slice(piece, copied, piece.length));
}

struct piece draft_piece(const struct draft *draft) {
    return (struct piece){draft->text.data, draft->text.length, draft->origins, 0};
}
