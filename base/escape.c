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
    default:
        buffer_format(out, "\\u%04x", (unsigned)code);
    }
}

void escape_append(struct buffer *out, const char *text, size_t n_bytes, const char *quoted) {
    buffer_append(out, "", 0);
    for (size_t at = 0; at < n_bytes;) {
        int32_t code;
        ptrdiff_t width =
            utf8proc_iterate((const uint8_t *)text + at, (ptrdiff_t)(n_bytes - at), &code);
        if (width < 0) {
            buffer_append_text(out, "\uFFFD");
            width = 1;
        } else if (is_control(code)) {
            append_control(out, code);
        } else {
            if (width == 1 && strchr(quoted, code)) {
                buffer_append_text(out, "\\");
            }
            buffer_append(out, text + at, (size_t)width);
        }
        at += (size_t)width;
    }
}
