#include "base/error.h"

#include <stdlib.h>
#include <string.h>

#include "base/escape.h"
#include "base/log.h"
#include "base/memory.h"

bool error_set(struct error *error, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    char *text = memory_vformat(format, arguments);
    va_end(arguments);

    /* Escaping never shortens, so whatever this first cut spoils lies past the second. */
    struct buffer line = {0};
    escape_append(&line, text, strnlen(text, 2 * sizeof error->message), "");
    size_t length = line.length < sizeof error->message ? line.length : sizeof error->message - 1;
    while ((line.data[length] & 0xC0) == 0x80) {
        length--;
    }
    memcpy(error->message, line.data, length);
    error->message[length] = '\0';
    buffer_free(&line);
    free(text);
    return false;
}

bool error_prefix(struct error *error, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    char *prefix = memory_vformat(format, arguments);
    va_end(arguments);
    error_set(error, "%s: %s", prefix, error->message);
    free(prefix);
    return false;
}

void error_abort(const char *file, int line, const char *condition) {
    log_error("%s:%d: broken invariant: %s", file, line, condition);
    abort();
}
