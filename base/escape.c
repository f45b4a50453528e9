#include "base/escape.h"

#include <stdbool.h>
#include <string.h>
#include <utf8proc.h>

/* Python's splitlines, and so some clients of event streams, break at U+0085, U+2028 and U+2029. */
static bool is_control(int32_t code) {
    return code < 0x20 || (code >= 0x7F && code < 0xA0) || code == 0x2028 || code == 0x2029;
}

static void append_control(struct buffer *out, int32_t code) {
    switch (code) {
    case '\n':
        buffer_append_text(out, "\\n");
        break;
    case '\r':
        buffer_append_text(out, "\\r");
        break;
    case '\t':
        buffer_append_text(out, "\\t");
        break;
    default: {
        static const char HEX[] = "0123456789abcdef";
        const char escape[] = {
            '\\',           'u', HEX[code >> 12], HEX[code >> 8 & 0xF], HEX[code >> 4 & 0xF],
            HEX[code & 0xF]};
        buffer_append(out, escape, sizeof escape);
    }
    }
}

void escape_append(struct buffer *out, const char *text, size_t n_bytes, const char *quoted) {
    size_t plain = 0; /* where the run of bytes that need no escape begins */
    for (size_t at = 0; at < n_bytes;) {
        int32_t code;
        ptrdiff_t width =
            utf8proc_iterate((const uint8_t *)text + at, (ptrdiff_t)(n_bytes - at), &code);
        if (width > 0 && !is_control(code) && (width > 1 || !strchr(quoted, code))) {
            at += (size_t)width;
            continue;
        }
        buffer_append(out, text + plain, at - plain);
        if (width < 0) {
            buffer_append_text(out, "\uFFFD");
            width = 1;
        } else if (is_control(code)) {
            append_control(out, code);
        } else {
            buffer_append(out, (const char[]){'\\', (char)code}, 2);
        }
        at += (size_t)width;
        plain = at;
    }
    buffer_append(out, plain < n_bytes ? text + plain : "", n_bytes - plain);
}
