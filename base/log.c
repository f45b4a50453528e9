#include "base/log.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "base/escape.h"
#include "base/memory.h"

__attribute__((format(printf, 2, 0))) static void write_line(const char *level, const char *format,
                                                             va_list arguments) {
    char *text = memory_vformat(format, arguments);
    time_t now = time(NULL);
    struct tm utc;
    char stamp[sizeof "2000-01-01T00:00:00Z"];
    strftime(stamp, sizeof stamp, "%Y-%m-%dT%H:%M:%SZ", gmtime_r(&now, &utc));

    struct buffer line = {0};
    buffer_format(&line, "%s %s: ", stamp, level);
    escape_append(&line, text, strlen(text), "");
    buffer_append_text(&line, "\n");
    /* One call holds the stream's lock throughout, so lines never mix. */
    fwrite(line.data, 1, line.length, stderr);
    buffer_free(&line);
    free(text);
}

void log_info(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    write_line("info", format, arguments);
    va_end(arguments);
}

void log_warning(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    write_line("warning", format, arguments);
    va_end(arguments);
}

void log_error(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    write_line("error", format, arguments);
    va_end(arguments);
}
