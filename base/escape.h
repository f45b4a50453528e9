/* Turns untrusted bytes into valid UTF-8 on one line: control characters and line separators take
 * JSON's escapes, and each byte that is not UTF-8 becomes U+FFFD. Any thread. */
#ifndef GANNET_BASE_ESCAPE_H
#define GANNET_BASE_ESCAPE_H

#include "base/buffer.h"

/* Also puts a backslash before each of the ASCII characters in `quoted`. */
void escape_append(struct buffer *out, const char *text, size_t n_bytes, const char *quoted);

#endif
