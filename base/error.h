/* Failures. Bad input returns false or NULL with a message that names the cause; a broken
 * invariant aborts. Any thread may call these. */
#ifndef GANNET_BASE_ERROR_H
#define GANNET_BASE_ERROR_H

#include <stdbool.h>

enum {
    ERROR_MESSAGE_BYTES = 768,
    ERROR_PARAM_BYTES = 48,
};

/* Each string is one line of valid UTF-8, cut at a character boundary if it would not fit. */
struct error {
    char message[ERROR_MESSAGE_BYTES];
    char param[ERROR_PARAM_BYTES]; /* the field of the input that is at fault; empty if none is */
};

/* All return false, so that a caller can `return error_set(...)`. This one clears `param`. */
bool error_set(struct error *error, const char *format, ...) __attribute__((format(printf, 2, 3)));
bool error_set_param(struct error *error, const char *param, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
/* Sets `param`, and keeps the message.
 */
bool error_blame(struct error *error, const char *param);
/* Puts "<formatted>: " before the message that is already there, and keeps `param`. */
bool error_prefix(struct error *error, const char *format, ...)
    __attribute__((format(printf, 2, 3)));
/* Makes an error about a part of the field `param` one about that field, in message and `param`. */
bool error_within(struct error *error, const char *param);

__attribute__((noreturn)) void error_abort(const char *file, int line, const char *condition);

#define REQUIRE(condition) ((condition) ? (void)0 : error_abort(__FILE__, __LINE__, #condition))

#endif
