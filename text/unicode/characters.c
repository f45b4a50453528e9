#include "text/unicode/characters.h"

#include <string.h>
#include <utf8proc.h>

enum {
    MAX_CHARACTER_BYTES = 4
};

int32_t character_at(const char *text, size_t at) {
    size_t start = character_start(text, at);
    int32_t code = 0;
    utf8proc_iterate((const uint8_t *)text + start,
                     (utf8proc_ssize_t)(character_stop(text, at) - start), &code);
    return code;
}

size_t characters_valid_length(const char *bytes, size_t n_bytes) {
    size_t at = 0;
    while (at < n_bytes) {
        int32_t code = 0;
        utf8proc_ssize_t length =
            utf8proc_iterate((const uint8_t *)bytes + at, (utf8proc_ssize_t)(n_bytes - at), &code);
        if (length < 0) {
            break;
        }
        at += (size_t)length;
    }
    return at;
}

/* Whether more bytes could make a character of these. Only a second byte has a narrowed range,
 * and that range always includes the lowest or the highest continuation byte. */
static bool is_unfinished(const char *bytes, size_t n_bytes) {
    static const uint8_t fillers[] = {0x80, 0xBF};
    for (size_t i = 0; i < sizeof fillers && n_bytes < MAX_CHARACTER_BYTES; i++) {
        uint8_t filled[MAX_CHARACTER_BYTES];
        memset(filled, fillers[i], sizeof filled);
        memcpy(filled, bytes, n_bytes);
        int32_t code = 0;
        if (utf8proc_iterate(filled, sizeof filled, &code) > 0) {
            return true;
        }
    }
    return false;
}

size_t characters_mend(const char *bytes, size_t n_bytes, bool is_end, struct buffer *out) {
    size_t at = 0;
    for (;;) {
        size_t n_valid = characters_valid_length(bytes + at, n_bytes - at);
        buffer_append(out, bytes + at, n_valid);
        at += n_valid;
        if (at == n_bytes || (!is_end && is_unfinished(bytes + at, n_bytes - at))) {
            return at;
        }
        size_t n_broken = 1;
        while (at + n_broken < n_bytes && is_unfinished(bytes + at, n_broken + 1)) {
            n_broken++;
        }
        buffer_append_text(out, REPLACEMENT_CHARACTER);
        at += n_broken;
    }
}
