#include "base/log.h"

#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "base/escape.h"
#include "base/memory.h"

enum {
    USUAL_LINE_BYTES = 320,
    MAX_QUEUE_BYTES = 4 << 20,
    RESERVE_BYTES = 64 << 10, /* beyond that, for the rare lines, which explain the most */
    PAUSE_MS = 2,             /* between writes, so that a busy server's lines share them */
    RARE_WAIT_MS = 100,
    FLUSH_WAIT_MS = 2000,
    NS_PER_MS = 1000000,
    NS_PER_SECOND = 1000000000,
};

static _Atomic enum log_format line_format;

static struct {
    pthread_mutex_t mutex; /* guards the rest, and is not held while the writer writes */
    pthread_cond_t has_lines;
    pthread_cond_t has_written;
    bool has_writer;
    bool is_late; /* someone gave up waiting for the write in progress */
    struct buffer lines;
    uint64_t n_queued;
    uint64_t n_done; /* of those, written or lost */
    uint64_t n_dropped;
} queue = {
    .mutex = PTHREAD_MUTEX_INITIALIZER,
    .has_lines = PTHREAD_COND_INITIALIZER,
    .has_written = PTHREAD_COND_INITIALIZER,
};

/* ---- Spelling ---- */

void log_set_format(enum log_format format) {
    line_format = format;
}

enum log_format log_get_format(void) {
    return line_format;
}

static void append_message(struct buffer *line, const char *message) {
    escape_append(line, message, strlen(message), line_format == LOG_JSON ? "\"\\" : "");
}

static void append_field(struct buffer *line, const struct log_field *field) {
    bool is_json = line_format == LOG_JSON;
    buffer_append_text(line, is_json ? ",\"" : " ");
    buffer_append_text(line, field->name);
    buffer_append_text(line, is_json ? "\":" : "=");
    if (field->word == NULL) {
        buffer_append_number(line, field->number, field->n_decimals);
    } else if (is_json) {
        buffer_append_text(line, "\"");
        buffer_append_text(line, field->word);
        buffer_append_text(line, "\"");
    } else {
        buffer_append_text(line, field->word);
    }
}

static struct buffer spell_line(const char *level, const char *message,
                                const struct log_field *fields, size_t n_fields) {
    static _Thread_local time_t stamped;
    static _Thread_local char stamp[sizeof "2000-01-01T00:00:00Z"];
    time_t now = time(NULL);
    if (now != stamped) {
        struct tm utc;
        strftime(stamp, sizeof stamp, "%Y-%m-%dT%H:%M:%SZ", gmtime_r(&now, &utc));
        stamped = now;
    }

    bool is_json = line_format == LOG_JSON;
    struct buffer line = {.data = memory_new(USUAL_LINE_BYTES, 1), .capacity = USUAL_LINE_BYTES};
    buffer_append_text(&line, is_json ? "{\"time\":\"" : "");
    buffer_append_text(&line, stamp);
    buffer_append_text(&line, is_json ? "\",\"level\":\"" : " ");
    buffer_append_text(&line, level);
    buffer_append_text(&line, is_json ? "\",\"message\":\"" : ": ");
    append_message(&line, message);
    buffer_append_text(&line, is_json ? "\"" : "");
    for (size_t i = 0; i < n_fields; i++) {
        append_field(&line, &fields[i]);
    }
    buffer_append_text(&line, is_json ? "}\n" : "\n");
    return line;
}

/* ---- Writing ---- */

/* Returns how many of the lines were lost, to a full disk or a closed pipe. */
static uint64_t write_lines(const struct buffer *lines) {
    size_t at = 0;
    while (at < lines->length) {
        ssize_t n_bytes = write(STDERR_FILENO, lines->data + at, lines->length - at);
        if (n_bytes >= 0) {
            at += (size_t)n_bytes;
        } else if (errno == EAGAIN) {
            poll(&(struct pollfd){.fd = STDERR_FILENO, .events = POLLOUT}, 1, -1);
        } else if (errno != EINTR) {
            break;
        }
    }
    uint64_t n_lost = 0;
    for (; at < lines->length; at++) {
        n_lost += lines->data[at] == '\n';
    }
    return n_lost;
}

static bool report_dropped(uint64_t n_lines) {
    char *text =
        memory_format("dropped %" PRIu64 " lines that standard error did not take", n_lines);
    struct buffer line = spell_line("warning", text, NULL, 0);
    bool ok = write_lines(&line) == 0;
    buffer_free(&line);
    free(text);
    return ok;
}

static void *run_writer(void *context) {
    uint64_t n_reported = 0;
    for (;;) {
        pthread_mutex_lock(&queue.mutex);
        while (queue.lines.length == 0) {
            pthread_cond_wait(&queue.has_lines, &queue.mutex);
        }
        struct buffer lines = queue.lines;
        queue.lines = (struct buffer){0};
        uint64_t n_taken = queue.n_queued;
        uint64_t n_dropped = queue.n_dropped;
        pthread_mutex_unlock(&queue.mutex);

        uint64_t n_lost = write_lines(&lines);
        buffer_free(&lines);
        if (n_dropped > n_reported && report_dropped(n_dropped - n_reported)) {
            n_reported = n_dropped;
        }

        pthread_mutex_lock(&queue.mutex);
        queue.n_done = n_taken;
        queue.n_dropped += n_lost;
        queue.is_late = false;
        pthread_cond_broadcast(&queue.has_written);
        pthread_mutex_unlock(&queue.mutex);
        poll(NULL, 0, PAUSE_MS);
    }
    return context;
}

void log_start(void) {
    pthread_t thread;
    sigset_t all;
    sigset_t own;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &own);
    int code = pthread_create(&thread, NULL, run_writer, NULL);
    pthread_sigmask(SIG_SETMASK, &own, NULL);
    if (code != 0) {
        log_error("cannot start the log's thread: %s", strerror(code));
        abort();
    }
    pthread_detach(thread);
    pthread_mutex_lock(&queue.mutex);
    queue.has_writer = true;
    pthread_mutex_unlock(&queue.mutex);
}

/* The caller holds the lock. */
static void wait_for_writer(int timeout_ms) {
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    int64_t ns = deadline.tv_nsec + (int64_t)timeout_ms * NS_PER_MS;
    deadline.tv_sec += ns / NS_PER_SECOND;
    deadline.tv_nsec = ns % NS_PER_SECOND;
    uint64_t n_wanted = queue.n_queued;
    int code = 0;
    while (queue.n_done < n_wanted && code == 0) {
        code = pthread_cond_timedwait(&queue.has_written, &queue.mutex, &deadline);
    }
    queue.is_late = queue.n_done < n_wanted;
}

void log_flush(void) {
    pthread_mutex_lock(&queue.mutex);
    wait_for_writer(FLUSH_WAIT_MS);
    pthread_mutex_unlock(&queue.mutex);
}

uint64_t log_count_dropped(void) {
    pthread_mutex_lock(&queue.mutex);
    uint64_t n_dropped = queue.n_dropped;
    pthread_mutex_unlock(&queue.mutex);
    return n_dropped;
}

/* Frees the line. */
static void send_line(struct buffer *line, bool is_rare) {
    size_t max_bytes = MAX_QUEUE_BYTES + (is_rare ? RESERVE_BYTES : 0);
    pthread_mutex_lock(&queue.mutex);
    if (!queue.has_writer) {
        queue.n_dropped += write_lines(line);
    } else if (queue.lines.length + line->length > max_bytes) {
        queue.n_dropped++;
    } else {
        buffer_append(&queue.lines, line->data, line->length);
        queue.n_queued++;
        pthread_cond_signal(&queue.has_lines);
        if (is_rare && !queue.is_late) {
            wait_for_writer(RARE_WAIT_MS);
        }
    }
    pthread_mutex_unlock(&queue.mutex);
    buffer_free(line);
}

/* ---- Lines ---- */

void log_fields(const char *message, const struct log_field *fields, size_t n_fields) {
    struct buffer line = spell_line("info", message, fields, n_fields);
    send_line(&line, false);
}

void log_print(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    char *text = memory_vformat(format, arguments);
    va_end(arguments);
    size_t length = strlen(text);
    send_line(&(struct buffer){.data = text, .length = length, .capacity = length + 1}, false);
}

__attribute__((format(printf, 2, 0))) static void log_rare(const char *level, const char *format,
                                                           va_list arguments) {
    char *text = memory_vformat(format, arguments);
    struct buffer line = spell_line(level, text, NULL, 0);
    free(text);
    send_line(&line, true);
}

void log_info(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    log_rare("info", format, arguments);
    va_end(arguments);
}

void log_warning(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    log_rare("warning", format, arguments);
    va_end(arguments);
}

void log_error(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    log_rare("error", format, arguments);
    va_end(arguments);
}
