/* Host allocation that aborts when memory runs out, so callers bound sizes that come from input
 * before they ask. Results are never NULL and go back through free(). Any thread. */
#ifndef GANNET_BASE_MEMORY_H
#define GANNET_BASE_MEMORY_H

#include <stdarg.h>
#include <stddef.h>

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

/* Zeroed. */
void *memory_new(size_t count, size_t item_bytes) __attribute__((returns_nonnull));
/* Keeps the old items; new ones are not zeroed. */
void *memory_resize(void *items, size_t count, size_t item_bytes) __attribute__((returns_nonnull));
/* Returns `items` with room for at least `needed`, doubling `*capacity` as it must. */
void *memory_grow(void *items, size_t *capacity, size_t needed, size_t item_bytes)
    __attribute__((returns_nonnull));
void *memory_copy(const void *items, size_t count, size_t item_bytes)
    __attribute__((returns_nonnull));
char *memory_format(const char *format, ...) __attribute__((format(printf, 1, 2), returns_nonnull));
char *memory_vformat(const char *format, va_list arguments)
    __attribute__((format(printf, 1, 0), returns_nonnull));

#endif
