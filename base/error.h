/* Failures. Bad input returns false or NULL with a message that names the cause; a broken
 * invariant aborts. Any thread may call these. */
#ifndef GANNET_BASE_ERROR_H
#define GANNET_BASE_ERROR_H

#include <stdbool.h>

enum {
    ERROR_MESSAGE_BYTES = 768
};

/* One line of valid UTF-8, cut at a character boundary if it would not fit. */
struct error {
    char message[ERROR_MESSAGE_BYTES];
};

/* Both return false, so that a caller can `return error_set(...)`. */
bool error_set(struct error *error, const char *format, ...) __attribute__((format(printf, 2, 3)));
/* Puts "<formatted>: " before the message that is already there. */
bool error_prefix(struct error *error, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

__attribute__((noreturn)) void error_abort(const char *file, int line, const char *condition);

#define REQUIRE(condition) ((condition) ? (void)0 : error_abort(__FILE__, __LINE__, #condition))

#endif
