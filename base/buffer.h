/* A growing run of bytes. A zeroed struct is empty; after any append, `data` has a NUL past
 * `length`. One thread at a time. */
#ifndef GANNET_BASE_BUFFER_H
#define GANNET_BASE_BUFFER_H

#include <stddef.h>
#include <stdint.h>

struct buffer {
    char *data;
    size_t length;
    size_t capacity;
};

void buffer_append(struct buffer *buffer, const void *bytes, size_t n_bytes);
void buffer_append_text(struct buffer *buffer, const char *text);
void buffer_format(struct buffer *buffer, const char *format, ...)
    __attribute__((format(printf, 2, 3)));
/* For hot paths, where buffer_format is too slow. The last `n_decimals` digits, at most 19, follow
 * a point. */
void buffer_append_number(struct buffer *buffer, uint64_t number, int n_decimals);
/* Drops the first `n_bytes`. */
void buffer_consume(struct buffer *buffer, size_t n_bytes);
/* Empties it and keeps its memory. */
void buffer_clear(struct buffer *buffer);
/* Leaves it empty and usable. */
void buffer_free(struct buffer *buffer);

#endif
