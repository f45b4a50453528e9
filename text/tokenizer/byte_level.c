#include "text/tokenizer/byte_level.h"

#include <utf8proc.h>

#include "text/unicode/characters.h"

/* A printable Latin-1 byte is its own character. The others take U+0100 and up, in order: the
 * controls with the space, then DEL to the no-break space, then the soft hyphen. */
enum {
    DELETE = 0x7F,
    NO_BREAK_SPACE = 0xA0,
    SOFT_HYPHEN = 0xAD,
    CODE_OF_NUL = 0x100,
    CODE_OF_DELETE = CODE_OF_NUL + ' ' + 1,
    CODE_OF_SOFT_HYPHEN = CODE_OF_DELETE + NO_BREAK_SPACE - DELETE + 1,
};

static int32_t code_of(uint8_t byte) {
    if (byte <= ' ') {
        return CODE_OF_NUL + byte;
    }
    if (byte >= DELETE && byte <= NO_BREAK_SPACE) {
        return CODE_OF_DELETE + byte - DELETE;
    }
    return byte == SOFT_HYPHEN ? CODE_OF_SOFT_HYPHEN : byte;
}

/* Any byte for a code outside the alphabet. */
static uint8_t byte_of(int32_t code) {
    if (code == CODE_OF_SOFT_HYPHEN) {
        return SOFT_HYPHEN;
    }
    return (uint8_t)(code >= CODE_OF_DELETE ? code - CODE_OF_DELETE + DELETE : code);
}

void byte_level_spell(const char *bytes, size_t n_bytes, struct buffer *out) {
    for (size_t i = 0; i < n_bytes; i++) {
        uint8_t character[4];
        size_t length = (size_t)utf8proc_encode_char(code_of((uint8_t)bytes[i]), character);
        buffer_append(out, character, length);
    }
}

bool byte_level_read(const char *spelling, size_t length, struct buffer *out) {
    for (size_t at = 0; at < length; at = character_stop(spelling, at)) {
        int32_t code = character_at(spelling, at);
        if (code_of(byte_of(code)) != code) {
            return false;
        }
    }
    for (size_t at = 0; at < length; at = character_stop(spelling, at)) {
        uint8_t byte = byte_of(character_at(spelling, at));
        buffer_append(out, &byte, 1);
    }
    return true;
}
