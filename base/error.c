#include "base/error.h"

#include <stdlib.h>
#include <string.h>

#include "base/escape.h"
#include "base/log.h"
#include "base/memory.h"

static void copy_line(char *out, size_t capacity, const char *text) {
    /* Escaping never shortens, so whatever this first cut spoils lies past the second. */
    struct buffer line = {0};
    escape_append(&line, text, strnlen(text, 2 * capacity), "");
    size_t length = line.length < capacity ? line.length : capacity - 1;
    while ((line.data[length] & 0xC0) == 0x80) {
        length--;
    }
    memcpy(out, line.data, length);
    out[length] = '\0';
    buffer_free(&line);
}

__attribute__((format(printf, 2, 0))) static void
set_message(struct error *error, const char *format, va_list arguments) {
    char *text = memory_vformat(format, arguments);
    copy_line(error->message, sizeof error->message, text);
    free(text);
}

bool error_set(struct error *error, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    set_message(error, format, arguments);
    va_end(arguments);
    error->param[0] = '\0';
    return false;
}

bool error_set_param(struct error *error, const char *param, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    set_message(error, format, arguments);
    va_end(arguments);
    return error_blame(error, param);
}

bool error_blame(struct error *error, const char *param) {
    copy_line(error->param, sizeof error->param, param);
    return false;
}

bool error_prefix(struct error *error, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    char *prefix = memory_vformat(format, arguments);
    va_end(arguments);
    char *text = memory_format("%s: %s", prefix, error->message);
    copy_line(error->message, sizeof error->message, text);
    free(text);
    free(prefix);
    return false;
}

bool error_within(struct error *error, const char *param) {
    error_blame(error, param);
    return error_prefix(error, "%s", param);
}

void error_abort(const char *file, int line, const char *condition) {
    log_error("%s:%d: broken invariant: %s", file, line, condition);
    abort();
}
