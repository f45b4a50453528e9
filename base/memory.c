#include "base/memory.h"

#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    LEAST_CAPACITY = 16
};

/* Writes past the log, which itself allocates. */
static void *granted(void *items, size_t count, size_t item_bytes) {
    if (!items) {
        fprintf(stderr, "error: out of memory for %zu items of %zu bytes\n", count, item_bytes);
        abort();
    }
    return items;
}

void *memory_new(size_t count, size_t item_bytes) {
    void *items = count && item_bytes ? calloc(count, item_bytes) : calloc(1, 1);
    return granted(items, count, item_bytes);
}

void *memory_resize(void *items, size_t count, size_t item_bytes) {
    void *resized =
        count && item_bytes ? reallocarray(items, count, item_bytes) : realloc(items, 1);
    return granted(resized, count, item_bytes);
}

void *memory_grow(void *items, size_t *capacity, size_t needed, size_t item_bytes) {
    if (items && needed <= *capacity) {
        return items;
    }
    size_t grown = *capacity > LEAST_CAPACITY ? *capacity : LEAST_CAPACITY;
    while (grown < needed) {
        grown = grown <= SIZE_MAX / 2 ? grown * 2 : needed;
    }
    *capacity = grown;
    return memory_resize(items, grown, item_bytes);
}

void *memory_copy(const void *items, size_t count, size_t item_bytes) {
    void *copy = memory_resize(NULL, count, item_bytes);
    if (count && item_bytes) {
        memcpy(copy, items, count * item_bytes);
    }
    return copy;
}

char *memory_vformat(const char *format, va_list arguments) {
    char *text = NULL;
    int length = vasprintf(&text, format, arguments);
    return granted(length < 0 ? NULL : text, 1, strlen(format));
}

char *memory_format(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    char *text = memory_vformat(format, arguments);
    va_end(arguments);
    return text;
}
