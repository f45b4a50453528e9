/* The library asks for the next piece of a reply when the socket has taken the last, and only then
 * is that piece serialized. A connection with nothing to send is suspended, or it would spin. The
 * library then ignores its socket, which is why the loop watches that for a hang-up. */
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/socket.h>

#include "base/memory.h"
#include "base/system.h"
#include "server/http/http_state.h"
#include "server/http/sse.h"

enum {
    BLOCK_BYTES = 4096, /* the library's buffer where there is no chunking: HTTP/1.0 */
    /* A stream that keeps up writes short pieces, and never waits for a turn. */
    SHORT_PIECE_BYTES = 4 << 10,
    LONG_PIECE_BYTES = 24 << 10, /* fits the library's buffer for a chunk */
    LONG_PIECES_PER_TURN = 8,
};

static const char JSON_TYPE[] = "application/json";
static const char KEEP_ALIVE[] = ": keep-alive\n\n";

/* ---- Waiting ---- */

static void resume(struct exchange *exchange) {
    if (exchange->is_paused) {
        exchange->is_paused = false;
        TAILQ_REMOVE(&exchange->http->paused, exchange, pause_link);
    }
    if (exchange->is_suspended) {
        exchange->is_suspended = false;
        MHD_resume_connection(exchange->connection);
    }
}

/* A paused one keeps its place in the line. */
static void wake(struct exchange *exchange) {
    if (!exchange->is_paused) {
        resume(exchange);
    }
}

void http_suspend(struct exchange *exchange) {
    exchange->stalled_seconds = 0;
    if (!exchange->is_suspended) {
        exchange->is_suspended = true;
        MHD_suspend_connection(exchange->connection);
    }
}

/* Round-robin among the long replies. Returns false, having paused it, if it must wait. */
static bool take_turn(struct exchange *exchange) {
    struct http *http = exchange->http;
    if (exchange->has_turn) {
        exchange->has_turn = false;
        return true;
    }
    if (http->n_turn_pieces < LONG_PIECES_PER_TURN) {
        http->n_turn_pieces++;
        return true;
    }
    if (!exchange->is_paused) {
        exchange->is_paused = true;
        TAILQ_INSERT_TAIL(&http->paused, exchange, pause_link);
    }
    http_suspend(exchange);
    return false;
}

void http_resume_paused(struct http *http) {
    http->n_turn_pieces = 0;
    while (http->n_turn_pieces < LONG_PIECES_PER_TURN && !TAILQ_EMPTY(&http->paused)) {
        struct exchange *exchange = TAILQ_FIRST(&http->paused);
        exchange->has_turn = true;
        http->n_turn_pieces++;
        resume(exchange);
    }
}

/* ---- Ownership ---- */

void http_on_gone(struct exchange *exchange, void (*gone)(void *context), void *context) {
    exchange->gone = gone;
    exchange->gone_context = context;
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
    }
    resume(exchange);
}

void http_own(struct exchange *exchange, void (*release)(void *data), void *data) {
    exchange->release = release;
    exchange->data = data;
}

static void write_last_event(struct exchange *exchange) {
    struct json_writer json = {0};
    exchange->last_source(exchange->data, exchange->last_failure, exchange->last_error, &json);
    json_writer_read(&json, SIZE_MAX, &exchange->last_event);
    json_writer_free(&json);
    free(exchange->last_error);
    exchange->last_error = NULL;
}

void http_release(struct exchange *exchange) {
    if (exchange->last_error != NULL) {
        write_last_event(exchange);
    }
    json_writer_free(&exchange->json);
    exchange->is_writing = false;
    exchange->source = NULL;
    if (exchange->release != NULL) {
        exchange->release(exchange->data);
        exchange->release = NULL;
    }
    http_recount(exchange, 0);
}

/* ---- Sending ---- */

/* Serializes until `out` has this much. Returns false if there is no more for now. */
static bool fill(struct exchange *exchange, size_t n_wanted) {
    struct buffer *out = &exchange->out;
    while (out->length < n_wanted) {
        if (!exchange->is_writing &&
            (exchange->source == NULL || !exchange->source(exchange->data, &exchange->json))) {
            return false;
        }
        exchange->is_writing = !json_writer_read(&exchange->json, n_wanted - out->length, out);
    }
    return true;
}

static void write_piece(struct exchange *exchange) {
    exchange->is_long = fill(exchange, exchange->is_long ? LONG_PIECE_BYTES : SHORT_PIECE_BYTES);
    if (!exchange->is_long && exchange->is_finished) {
        http_release(exchange);
        buffer_append(&exchange->out, exchange->last_event.data, exchange->last_event.length);
        buffer_free(&exchange->last_event);
    }
    if (exchange->out.length == 0 && exchange->out.capacity > SHORT_PIECE_BYTES) {
        buffer_free(&exchange->out);
    }
    http_recount_held(exchange);
}

static ssize_t read_out(void *context, uint64_t position, char *block, size_t capacity) {
    (void)position;
    struct exchange *exchange = context;
    struct buffer *out = &exchange->out;
    if (exchange->is_gone) {
        return MHD_CONTENT_READER_END_WITH_ERROR;
    }
    if (out->length == 0) {
        if (exchange->is_long && !take_turn(exchange)) {
            return 0;
        }
        write_piece(exchange);
    }
    if (out->length == 0 && exchange->is_finished) {
        return MHD_CONTENT_READER_END_OF_STREAM;
    }
    if (out->length == 0) {
        http_suspend(exchange);
        return 0;
    }
    size_t n_bytes = MIN(out->length, capacity);
    memcpy(block, out->data, n_bytes);
    buffer_consume(out, n_bytes);
    exchange->n_sent += n_bytes;
    exchange->active_seconds = system_seconds();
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
    if (exchange->http->ends_keep_alive || exchange->peer->is_surplus ||
        exchange->closes_connection) {
        put_header(exchange, MHD_HTTP_HEADER_CONNECTION, "close");
    }
    for (int i = 0; i < exchange->n_headers; i++) {
        put_header(exchange, exchange->headers[i].name, exchange->headers[i].value);
    }
    resume(exchange);
}

static struct MHD_Response *new_chunked_response(struct exchange *exchange) {
    return MHD_create_response_from_callback(MHD_SIZE_UNKNOWN, BLOCK_BYTES, read_out, exchange,
                                             NULL);
}

/* ---- Whole replies ---- */

/* Takes the buffer's memory. */
static void set_whole(struct exchange *exchange, int status, const char *type,
                      struct buffer *text) {
    struct MHD_Response *response =
        MHD_create_response_from_buffer(text->length, text->data, MHD_RESPMEM_MUST_FREE);
    exchange->n_whole_bytes = text->length;
    *text = (struct buffer){0};
    http_release(exchange);
    set_response(exchange, status, type, response);
}

struct json_writer *http_json(struct exchange *exchange) {
    return &exchange->json;
}

void http_reply_json(struct exchange *exchange) {
    if (json_writer_read(&exchange->json, HTTP_SMALL_BYTES, &exchange->out)) {
        set_whole(exchange, MHD_HTTP_OK, JSON_TYPE, &exchange->out);
        return;
    }
    exchange->is_writing = true;
    exchange->is_long = true;
    http_recount_held(exchange);
    set_response(exchange, MHD_HTTP_OK, JSON_TYPE, new_chunked_response(exchange));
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

/* ---- Streams ---- */

void http_stream_open(struct exchange *exchange, http_event_source *source) {
    exchange->source = source;
}

void http_stream_on_failure(struct exchange *exchange, http_last_event_source *source) {
    exchange->last_source = source;
}

void http_stream_wake(struct exchange *exchange) {
    if (!exchange->is_stream) {
        exchange->is_stream = true;
        set_response(exchange, MHD_HTTP_OK, "text/event-stream", new_chunked_response(exchange));
        put_header(exchange, MHD_HTTP_HEADER_CACHE_CONTROL, "no-cache");
        put_header(exchange, "X-Accel-Buffering", "no");
    }
    wake(exchange);
}

void http_stream_end(struct exchange *exchange) {
    http_stream_wake(exchange);
    exchange->is_finished = true;
}

/* Proxies and clients give up on a silent connection, and skip comments. */
void http_check_silence(struct exchange *exchange, double now_seconds) {
    bool awaits_events = exchange->source != NULL && exchange->is_suspended && !exchange->is_paused;
    if (awaits_events &&
        now_seconds - exchange->active_seconds >= exchange->http->options.keep_alive_seconds) {
        buffer_append_text(&exchange->out, KEEP_ALIVE);
        http_stream_wake(exchange);
    }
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
    if (failure == FAILURE_ENCODING) {
        return (struct http_header){MHD_HTTP_HEADER_ACCEPT_ENCODING, "identity"};
    }
    return (struct http_header){0};
}

/* Returns the status. An error is short, so it is serialized at once. */
static int write_error(const struct exchange *exchange, enum failure failure,
                       const struct error *error, struct buffer *out) {
    struct json_writer json = {0};
    if (exchange->is_stream) {
        sse_open_event(&json);
    }
    int status = exchange->write_failure(failure, error, &json);
    if (exchange->is_stream) {
        sse_close_event(&json);
    }
    json_writer_read(&json, SIZE_MAX, out);
    json_writer_free(&json);
    return status;
}

static void keep_last_error(struct exchange *exchange, enum failure failure,
                            const struct error *error) {
    if (exchange->last_source == NULL) {
        buffer_clear(&exchange->last_event);
        write_error(exchange, failure, error, &exchange->last_event);
    } else if (exchange->source != NULL) {
        free(exchange->last_error);
        exchange->last_error = memory_copy(error, 1, sizeof(*error));
        exchange->last_failure = failure;
    }
}

void http_refuse_error(struct exchange *exchange, enum failure failure, const struct error *error) {
    if (exchange->is_stream) {
        keep_last_error(exchange, failure, error);
        http_stream_end(exchange);
        return;
    }
    struct buffer text = {0};
    int status = write_error(exchange, failure, error, &text);
    struct http_header header = find_header(failure);
    buffer_free(&exchange->body);
    set_whole(exchange, status, JSON_TYPE, &text);
    put_header(exchange, header.name, header.value);
}

void http_refuse(struct exchange *exchange, enum failure failure, const char *message) {
    struct error error;
    error_set(&error, "%s", message);
    http_refuse_error(exchange, failure, &error);
}

void http_cut(struct exchange *exchange, enum failure failure, const char *message) {
    take_from_handler(exchange);
    http_refuse(exchange, failure, message);
}

static void hang_up(struct exchange *exchange) {
    take_from_handler(exchange);
    exchange->is_gone = true;
    shutdown(exchange->peer->socket, SHUT_RDWR);
    http_release(exchange);
    resume(exchange);
}

void http_drop(struct exchange *exchange, enum failure failure, const char *message) {
    if (exchange->record.status == 0) {
        http_cut(exchange, failure, message);
        return;
    }
    /* A stream can still end with the error, if the event that has begun to leave is short. */
    bool can_end = exchange->source != NULL &&
                   (!exchange->is_writing ||
                    json_writer_read(&exchange->json, HTTP_SMALL_BYTES, &exchange->out));
    if (can_end) {
        http_cut(exchange, failure, message);
        http_release(exchange);
    } else {
        hang_up(exchange);
    }
}

void http_interrupt(struct exchange *exchange, enum failure failure, const char *message) {
    struct buffer json = {0};
    struct buffer reply = {0};
    struct error error;
    error_set(&error, "%s", message);
    exchange->record.status = write_error(exchange, failure, &error, &json);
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
    buffer_free(&exchange->body);
    hang_up(exchange);
    buffer_free(&json);
    buffer_free(&reply);
}
