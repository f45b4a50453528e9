/* The log: one line a call on standard error, as text or as JSON, with control characters escaped.
 * Any thread.
 *
 * After log_start, a thread of its own does the writing, so that a reader who is slow or has
 * stopped holds up nobody. Lines wait in a bounded queue, and past that are dropped and counted. */
#ifndef GANNET_BASE_LOG_H
#define GANNET_BASE_LOG_H

#include <stddef.h>
#include <stdint.h>

enum log_format {
    LOG_TEXT,
    LOG_JSON,
};

void log_set_format(enum log_format format);
enum log_format log_get_format(void);

/* Once. The thread takes no signal, and lasts as long as the process. */
void log_start(void);
/* Waits, for two seconds at most, until the queue has been written. */
void log_flush(void);
uint64_t log_count_dropped(void);

/* For rare events. These wait a tenth of a second at most for their line to be written, so that it
 * is not lost if the process ends next. */
void log_info(const char *format, ...) __attribute__((format(printf, 1, 2)));
void log_warning(const char *format, ...) __attribute__((format(printf, 1, 2)));
void log_error(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Text as it is, such as a progress bar, in order with the lines. After log_start it never waits.
 */
void log_print(const char *format, ...) __attribute__((format(printf, 1, 2)));

struct log_field {
    const char *name;
    const char *word; /* ASCII with no space and nothing to escape; NULL for a number */
    uint64_t number;
    int n_decimals; /* how many of the number's digits come after its point */
};

/* For frequent events, at the level of info. After log_start it never waits. */
void log_fields(const char *message, const struct log_field *fields, size_t n_fields);

#endif
