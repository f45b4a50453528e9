/* A connection with nothing to send is suspended, or it would spin. The library then ignores its
 * socket, which is why the loop watches that for a hang-up. */
#include <string.h>
#include <sys/param.h>
#include <sys/socket.h>

#include "base/memory.h"
#include "server/http/http_state.h"

enum {
    STREAM_BLOCK_BYTES = 4096, /* used only where there is no chunking: HTTP/1.0 */
    /* About what a socket takes unread. A whole reply up to this size is left to the library; a
     * longer one is handed over in such blocks, so that its progress shows. */
    SMALL_BYTES = 64 << 10,
};

static const char JSON_TYPE[] = "application/json";
static const char BLANK_LINE[] = "\n\n";

/* ---- Waiting ---- */

static void resume(struct exchange *exchange) {
    if (exchange->is_suspended) {
        exchange->is_suspended = false;
        MHD_resume_connection(exchange->connection);
    }
}

static void take_from_handler(struct exchange *exchange) {
    if (exchange->is_handled && !exchange->is_finished) {
        exchange->gone(exchange->gone_context);
    }
    exchange->is_finished = true;
}

void http_notice_gone(struct exchange *exchange) {
    if (!exchange->is_finished) {
        exchange->record.outcome = OUTCOME_DISCONNECTED;
        exchange->is_gone = true;
        take_from_handler(exchange);
        resume(exchange);
    }
}

void http_suspend(struct exchange *exchange) {
    if (!exchange->is_suspended) {
        exchange->is_suspended = true;
        MHD_suspend_connection(exchange->connection);
    }
}

void http_on_gone(struct exchange *exchange, void (*gone)(void *context), void *context) {
    exchange->gone = gone;
    exchange->gone_context = context;
}

/* ---- Sending ---- */

void http_recount_held(struct exchange *exchange) {
    exchange->http->n_held_bytes -= exchange->n_held_bytes;
    exchange->n_held_bytes = exchange->n_request_bytes + exchange->out.length;
    exchange->http->n_held_bytes += exchange->n_held_bytes;
}

static size_t count_unsent(const struct exchange *exchange) {
    return exchange->out.length - exchange->n_sent;
}

static ssize_t read_out(void *context, uint64_t position, char *block, size_t capacity) {
    (void)position;
    struct exchange *exchange = context;
    size_t n_bytes = MIN(count_unsent(exchange), capacity);
    if (exchange->is_gone) {
        return MHD_CONTENT_READER_END_WITH_ERROR;
    }
    if (n_bytes == 0 && exchange->is_finished) {
        return MHD_CONTENT_READER_END_OF_STREAM;
    }
    if (n_bytes == 0) {
        http_suspend(exchange);
        return 0;
    }
    memcpy(block, exchange->out.data + exchange->n_sent, n_bytes);
    exchange->n_sent += n_bytes;
    if (exchange->is_stream && exchange->n_sent >= count_unsent(exchange)) {
        buffer_consume(&exchange->out, exchange->n_sent);
        exchange->n_sent = 0;
        if (exchange->out.length == 0 && exchange->out.capacity > SMALL_BYTES) {
            buffer_free(&exchange->out);
        }
        http_recount_held(exchange);
    }
    return (ssize_t)n_bytes;
}

void http_add_header(struct exchange *exchange, const char *name, const char *value) {
    REQUIRE(exchange->n_headers < MAX_ADDED_HEADERS);
    exchange->headers[exchange->n_headers].name = name;
    exchange->headers[exchange->n_headers++].value = memory_format("%s", value);
}

static void put_header(struct exchange *exchange, const char *name, const char *value) {
    REQUIRE(name == NULL || MHD_add_response_header(exchange->response, name, value) == MHD_YES);
}

static void set_response(struct exchange *exchange, int status, const char *type,
                         struct MHD_Response *response) {
    REQUIRE(response != NULL);
    exchange->response = response;
    exchange->record.status = status;
    exchange->is_finished = !exchange->is_stream;
    if (type != NULL) {
        put_header(exchange, MHD_HTTP_HEADER_CONTENT_TYPE, type);
    }
    if (exchange->http->ends_keep_alive || exchange->peer->is_surplus) {
        put_header(exchange, MHD_HTTP_HEADER_CONNECTION, "close");
    }
    for (int i = 0; i < exchange->n_headers; i++) {
        put_header(exchange, exchange->headers[i].name, exchange->headers[i].value);
    }
    resume(exchange);
}

static void set_whole(struct exchange *exchange, int status, const char *type,
                      struct buffer *text) {
    struct MHD_Response *response = NULL;
    if (text->length <= SMALL_BYTES) {
        response = MHD_create_response_from_buffer(text->length, text->data, MHD_RESPMEM_MUST_FREE);
    } else {
        response =
            MHD_create_response_from_callback(text->length, SMALL_BYTES, read_out, exchange, NULL);
        exchange->out = *text;
    }
    *text = (struct buffer){0};
    exchange->n_request_bytes = 0;
    http_recount_held(exchange);
    set_response(exchange, status, type, response);
}

void http_reply(struct exchange *exchange, int status, struct http_header header,
                struct buffer *json) {
    set_whole(exchange, status, JSON_TYPE, json);
    put_header(exchange, header.name, header.value);
}

void http_reply_text(struct exchange *exchange, const char *type, struct buffer *text) {
    set_whole(exchange, MHD_HTTP_OK, type, text);
}

void http_reply_asset(struct exchange *exchange, const char *type, struct http_header header,
                      const char *text) {
    set_response(
        exchange, MHD_HTTP_OK, type,
        MHD_create_response_from_buffer(strlen(text), (void *)text, MHD_RESPMEM_PERSISTENT));
    put_header(exchange, header.name, header.value);
}

void http_reply_empty(struct exchange *exchange) {
    set_whole(exchange, MHD_HTTP_NO_CONTENT, NULL, &(struct buffer){0});
}

void http_stream_begin(struct exchange *exchange) {
    exchange->is_stream = true;
    set_response(exchange, MHD_HTTP_OK, "text/event-stream",
                 MHD_create_response_from_callback(MHD_SIZE_UNKNOWN, STREAM_BLOCK_BYTES, read_out,
                                                   exchange, NULL));
    put_header(exchange, MHD_HTTP_HEADER_CACHE_CONTROL, "no-cache");
    put_header(exchange, "X-Accel-Buffering", "no");
}

void http_stream_write(struct exchange *exchange, const char *bytes, size_t n_bytes) {
    buffer_append(&exchange->out, bytes, n_bytes);
    http_recount_held(exchange);
    resume(exchange);
}

void http_stream_end(struct exchange *exchange) {
    exchange->is_finished = true;
    exchange->n_request_bytes = 0;
    http_recount_held(exchange);
    resume(exchange);
}

/* ---- Failures ---- */

void http_on_failure(struct exchange *exchange, failure_writer *write_failure) {
    exchange->write_failure = write_failure;
}

static struct http_header find_header(enum failure failure) {
    if (failure == FAILURE_OVERLOADED || failure == FAILURE_UNAVAILABLE) {
        return (struct http_header){MHD_HTTP_HEADER_RETRY_AFTER, "1"};
    }
    if (failure == FAILURE_UNAUTHORIZED) {
        return (struct http_header){MHD_HTTP_HEADER_WWW_AUTHENTICATE, "Bearer"};
    }
    return (struct http_header){0};
}

void http_refuse(struct exchange *exchange, enum failure failure, const char *message) {
    if (exchange->is_stream) {
        buffer_append_text(&exchange->out, "data: ");
        exchange->write_failure(failure, message, &exchange->out);
        buffer_append_text(&exchange->out, BLANK_LINE);
        http_stream_end(exchange);
        return;
    }
    struct buffer json = {0};
    int status = exchange->write_failure(failure, message, &json);
    buffer_free(&exchange->body);
    http_reply(exchange, status, find_header(failure), &json);
}

void http_cut(struct exchange *exchange, enum failure failure, const char *message) {
    take_from_handler(exchange);
    http_refuse(exchange, failure, message);
}

static void hang_up(struct exchange *exchange) {
    take_from_handler(exchange);
    exchange->is_gone = true;
    shutdown(exchange->peer->socket, SHUT_RDWR);
}

void http_interrupt(struct exchange *exchange, enum failure failure, const char *message) {
    struct buffer json = {0};
    struct buffer reply = {0};
    exchange->record.status = exchange->write_failure(failure, message, &json);
    buffer_format(&reply, "HTTP/1.1 %d %s\r\n", exchange->record.status,
                  MHD_get_reason_phrase_for((unsigned)exchange->record.status));
    for (int i = 0; i < exchange->n_headers; i++) {
        buffer_format(&reply, "%s: %s\r\n", exchange->headers[i].name, exchange->headers[i].value);
    }
    struct http_header header = find_header(failure);
    if (header.name != NULL) {
        buffer_format(&reply, "%s: %s\r\n", header.name, header.value);
    }
    buffer_format(&reply, "Connection: close\r\nContent-Type: %s\r\nContent-Length: %zu\r\n\r\n%s",
                  JSON_TYPE, json.length, json.data);
    (void)send(exchange->peer->socket, reply.data, reply.length, MSG_NOSIGNAL | MSG_DONTWAIT);
    hang_up(exchange);
    buffer_free(&json);
    buffer_free(&reply);
}

/* ---- Slow readers ---- */

/* Keeps only the rest of the event that has begun to leave. False if there is no other. */
static bool drop_later_events(struct exchange *exchange) {
    const char *unsent = exchange->out.data + exchange->n_sent;
    const char *end = strstr(unsent, BLANK_LINE);
    if (end == NULL || end[strlen(BLANK_LINE)] == '\0') {
        return false;
    }
    struct buffer kept = {0};
    buffer_append(&kept, unsent, (size_t)(end - unsent) + strlen(BLANK_LINE));
    buffer_free(&exchange->out);
    exchange->out = kept;
    exchange->n_sent = 0;
    return true;
}

static void drop_reader(struct exchange *exchange, size_t limit) {
    exchange->record.outcome = OUTCOME_TOO_SLOW;
    if (exchange->is_stream && drop_later_events(exchange) && count_unsent(exchange) < limit) {
        struct error error;
        error_set(&error, "the client stayed more than %zu bytes behind its reply", limit);
        http_cut(exchange, FAILURE_TOO_SLOW, error.message);
    } else {
        hang_up(exchange);
    }
}

/* One step or one whole reply may put any client far behind, so one that gains is left alone. */
void http_check_backlog(struct exchange *exchange, double now_seconds) {
    const struct http_options *options = &exchange->http->options;
    size_t limit = options->max_backlog_bytes;
    if (exchange->http->n_held_bytes > options->max_held_bytes) {
        limit = MIN(limit, SMALL_BYTES);
    }
    size_t n_unsent = count_unsent(exchange);
    if (n_unsent <= limit) {
        exchange->behind_seconds = 0;
    } else if (exchange->behind_seconds == 0 ||
               n_unsent + SMALL_BYTES <= exchange->n_behind_bytes) {
        exchange->behind_seconds = now_seconds;
        exchange->n_behind_bytes = n_unsent;
    } else if (now_seconds - exchange->behind_seconds > options->max_backlog_seconds) {
        exchange->behind_seconds = 0;
        drop_reader(exchange, limit);
    }
}
