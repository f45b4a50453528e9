/* The log: one line a call on standard error, with control characters escaped. Any thread. */
#ifndef GANNET_BASE_LOG_H
#define GANNET_BASE_LOG_H

void log_info(const char *format, ...) __attribute__((format(printf, 1, 2)));
void log_warning(const char *format, ...) __attribute__((format(printf, 1, 2)));
void log_error(const char *format, ...) __attribute__((format(printf, 1, 2)));

#endif
