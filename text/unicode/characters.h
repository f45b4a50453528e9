/* UTF-8: character boundaries, validation, and lossy decoding (U+FFFD for bad bytes) of tokens'
 * bytes, which may end in mid-character. Any thread. */
#ifndef GANNET_TEXT_UNICODE_CHARACTERS_H
#define GANNET_TEXT_UNICODE_CHARACTERS_H

#include <stdbool.h>
#include <stdint.h>

#include "base/buffer.h"

#define REPLACEMENT_CHARACTER "\xEF\xBF\xBD"

/* These take valid text and the position of any byte of a character. */
static inline size_t character_start(const char *text, size_t at) {
    while (((uint8_t)text[at] & 0xC0) == 0x80) {
        at--;
    }
    return at;
}

static inline size_t character_stop(const char *text, size_t at) {
    size_t start = character_start(text, at);
    uint8_t lead = (uint8_t)text[start];
    return start + 1 + (lead >= 0xC0) + (lead >= 0xE0) + (lead >= 0xF0);
}

int32_t character_at(const char *text, size_t at);

/* The count of leading bytes that are valid UTF-8. */
size_t characters_valid_length(const char *bytes, size_t n_bytes);
/* Appends the bytes with one U+FFFD for each broken character, and returns how many it took: all
 * but an unfinished last character, which it takes too if `is_end`. */
size_t characters_mend(const char *bytes, size_t n_bytes, bool is_end, struct buffer *out);

#endif
