/* Checks with assert, because REQUIRE logs, and the log is written with buffers. */
#include "base/buffer.h"

#include <assert.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

void buffer_append(struct buffer *buffer, const void *bytes, size_t n_bytes) {
    assert(n_bytes < SIZE_MAX - buffer->length);
    buffer->data = memory_grow(buffer->data, &buffer->capacity, buffer->length + n_bytes + 1, 1);
    if (n_bytes > 0) {
        memcpy(buffer->data + buffer->length, bytes, n_bytes);
    }
    buffer->length += n_bytes;
    buffer->data[buffer->length] = '\0';
}

void buffer_append_text(struct buffer *buffer, const char *text) {
    buffer_append(buffer, text, strlen(text));
}

void buffer_format(struct buffer *buffer, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    char *text = memory_vformat(format, arguments);
    va_end(arguments);
    buffer_append_text(buffer, text);
    free(text);
}

void buffer_append_number(struct buffer *buffer, uint64_t number, int n_decimals) {
    char digits[sizeof "18446744073709551615."];
    size_t at = sizeof digits;
    for (int place = 0; number > 0 || place <= n_decimals; place++) {
        if (place == n_decimals && place > 0) {
            digits[--at] = '.';
        }
        digits[--at] = (char)('0' + number % 10);
        number /= 10;
    }
    buffer_append(buffer, digits + at, sizeof digits - at);
}

void buffer_consume(struct buffer *buffer, size_t n_bytes) {
    assert(n_bytes <= buffer->length);
    if (n_bytes > 0) {
        buffer->length -= n_bytes;
        memmove(buffer->data, buffer->data + n_bytes, buffer->length);
        buffer->data[buffer->length] = '\0';
    }
}

void buffer_clear(struct buffer *buffer) {
    buffer_consume(buffer, buffer->length);
}

void buffer_free(struct buffer *buffer) {
    free(buffer->data);
    *buffer = (struct buffer){0};
}
