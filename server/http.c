/* libmicrohttpd runs without threads of its own: its epoll thread can stall with 128 sockets ready,
 * and with one thread, suspending, resuming and completing cannot race.
 *
 * A connection with nothing to send is suspended, or it would spin. The library then ignores its
 * socket, so the loop watches that for a hang-up. An exchange is freed only when the library
 * reports it complete, which happens between the loop's turns. */
#include "server/http.h"

#include <microhttpd.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/memory.h"
#include "base/system.h"

enum {
    /* Most clients read no reply until they have sent the whole body, so one past the limit is
     * read and dropped, up to this much more. */
    MAX_DISCARD_BYTES = 64 << 20,
    STREAM_BLOCK_BYTES = 4096, /* used only where there is no chunking: HTTP/1.0 */
    NO_SOCKET = -1,
};

struct http {
    struct loop *loop;
    struct http_options options;
    struct MHD_Daemon *daemon;
    int n_connections;
    int n_open;
    bool is_closing;
};

struct exchange {
    struct http *http;
    struct MHD_Connection *connection;

    struct buffer body;
    size_t n_received;
    double upload_deadline;
    bool is_too_large;
    bool is_handled; /* the handler has been called */

    struct MHD_Response *response; /* made, and not yet queued */
    int status;
    struct buffer stream;
    size_t n_sent;    /* of `stream` */
    bool is_finished; /* the handler has let go */

    bool is_suspended;
    bool is_gone;
    int watched_socket;
    struct task on_hang_up;
    void (*gone)(void *context);
    void *gone_context;
};

/* ---- Waiting ---- */

static void resume(struct exchange *exchange) {
    if (exchange->is_suspended) {
        exchange->is_suspended = false;
        MHD_resume_connection(exchange->connection);
    }
}

static void notice_gone(void *context) {
    struct exchange *exchange = context;
    if (exchange->is_handled && !exchange->is_finished) {
        exchange->is_gone = true;
        exchange->is_finished = true;
        exchange->gone(exchange->gone_context);
        resume(exchange);
    }
}

static void suspend(struct exchange *exchange) {
    if (exchange->watched_socket == NO_SOCKET) {
        exchange->watched_socket =
            MHD_get_connection_info(exchange->connection, MHD_CONNECTION_INFO_CONNECTION_FD)
                ->connect_fd;
        exchange->on_hang_up = (struct task){.run = notice_gone, .context = exchange};
        loop_watch(exchange->http->loop, exchange->watched_socket, EPOLLRDHUP | EPOLLONESHOT,
                   &exchange->on_hang_up);
    }
    if (!exchange->is_suspended) {
        exchange->is_suspended = true;
        MHD_suspend_connection(exchange->connection);
    }
}

void http_on_gone(struct exchange *exchange, void (*gone)(void *context), void *context) {
    exchange->gone = gone;
    exchange->gone_context = context;
}

/* ---- Replies ---- */

static void add_header(struct MHD_Response *response, const char *name, const char *value) {
    REQUIRE(MHD_add_response_header(response, name, value) == MHD_YES);
}

static void set_response(struct exchange *exchange, int status, const char *type,
                         struct MHD_Response *response) {
    REQUIRE(response != NULL);
    add_header(response, MHD_HTTP_HEADER_CONTENT_TYPE, type);
    if (exchange->http->is_closing) {
        add_header(response, MHD_HTTP_HEADER_CONNECTION, "close");
    }
    exchange->response = response;
    exchange->status = status;
    resume(exchange);
}

static void finish_whole(struct exchange *exchange, struct http_header header) {
    if (header.name != NULL) {
        add_header(exchange->response, header.name, header.value);
    }
    exchange->is_finished = true;
}

void http_reply(struct exchange *exchange, int status, struct http_header header,
                struct buffer *json) {
    set_response(exchange, status, "application/json",
                 MHD_create_response_from_buffer(json->length, json->data, MHD_RESPMEM_MUST_FREE));
    *json = (struct buffer){0};
    finish_whole(exchange, header);
}

void http_reply_asset(struct exchange *exchange, const char *type, struct http_header header,
                      const char *text) {
    set_response(
        exchange, MHD_HTTP_OK, type,
        MHD_create_response_from_buffer(strlen(text), (void *)text, MHD_RESPMEM_PERSISTENT));
    finish_whole(exchange, header);
}

static ssize_t read_stream(void *context, uint64_t position, char *out, size_t capacity) {
    (void)position;
    struct exchange *exchange = context;
    size_t n_left = exchange->stream.length - exchange->n_sent;
    if (exchange->is_gone) {
        return MHD_CONTENT_READER_END_WITH_ERROR;
    }
    if (n_left == 0 && exchange->is_finished) {
        return MHD_CONTENT_READER_END_OF_STREAM;
    }
    if (n_left == 0) {
        buffer_clear(&exchange->stream);
        exchange->n_sent = 0;
        suspend(exchange);
        return 0;
    }
    size_t n_bytes = n_left < capacity ? n_left : capacity;
    memcpy(out, exchange->stream.data + exchange->n_sent, n_bytes);
    exchange->n_sent += n_bytes;
    return (ssize_t)n_bytes;
}

void http_stream_begin(struct exchange *exchange) {
    set_response(exchange, MHD_HTTP_OK, "text/event-stream",
                 MHD_create_response_from_callback(MHD_SIZE_UNKNOWN, STREAM_BLOCK_BYTES,
                                                   read_stream, exchange, NULL));
    add_header(exchange->response, MHD_HTTP_HEADER_CACHE_CONTROL, "no-cache");
    add_header(exchange->response, "X-Accel-Buffering", "no");
}

void http_stream_write(struct exchange *exchange, const char *bytes, size_t n_bytes) {
    buffer_append(&exchange->stream, bytes, n_bytes);
    resume(exchange);
}

void http_stream_end(struct exchange *exchange) {
    exchange->is_finished = true;
    resume(exchange);
}

/* ---- Requests ---- */

static const char *find_header(const struct exchange *exchange, const char *name) {
    const char *value = MHD_lookup_connection_value(exchange->connection, MHD_HEADER_KIND, name);
    return value != NULL ? value : "";
}

/* Returns whether to read the body. The library can answer before a body or after it, never in the
 * middle. */
static bool receive_headers(struct exchange *exchange) {
    const struct http_options *options = &exchange->http->options;
    exchange->upload_deadline = system_seconds() + options->max_upload_seconds;
    size_t n_stated = strtoull(find_header(exchange, MHD_HTTP_HEADER_CONTENT_LENGTH), NULL, 10);
    exchange->is_too_large = n_stated > options->max_body_bytes;
    if (!exchange->is_too_large) {
        return true;
    }
    bool client_waits =
        strcasecmp(find_header(exchange, MHD_HTTP_HEADER_EXPECT), "100-continue") == 0;
    return !client_waits && n_stated <= options->max_body_bytes + MAX_DISCARD_BYTES;
}

/* Returns whether to keep the connection. */
static bool receive_bytes(struct exchange *exchange, const char *bytes, size_t n_bytes) {
    size_t limit = exchange->http->options.max_body_bytes;
    exchange->n_received += n_bytes;
    if (exchange->is_too_large || exchange->n_received > limit) {
        exchange->is_too_large = true;
        buffer_free(&exchange->body);
    } else {
        buffer_append(&exchange->body, bytes, n_bytes);
    }
    return exchange->n_received <= limit + MAX_DISCARD_BYTES &&
           system_seconds() <= exchange->upload_deadline;
}

static enum MHD_Result answer(struct exchange *exchange, const char *method, const char *path) {
    struct http *http = exchange->http;
    if (!exchange->is_handled) {
        exchange->is_handled = true;
        http->n_open++;
        struct http_request request = {.method = method,
                                       .path = path,
                                       .body = &exchange->body,
                                       .is_too_large = exchange->is_too_large};
        http->options.handle(http->options.context, exchange, &request);
    }
    if (exchange->is_gone) {
        return MHD_NO;
    }
    if (exchange->response == NULL) {
        suspend(exchange);
        return MHD_YES;
    }
    enum MHD_Result result =
        MHD_queue_response(exchange->connection, (unsigned)exchange->status, exchange->response);
    MHD_destroy_response(exchange->response);
    exchange->response = NULL;
    return result;
}

/* Called for the headers, for each piece of the body, at its end, and after each resume until a
 * response is queued. */
static enum MHD_Result on_request(void *context, struct MHD_Connection *connection,
                                  const char *path, const char *method, const char *version,
                                  const char *bytes, size_t *n_bytes, void **state) {
    (void)version;
    struct exchange *exchange = *state;
    if (exchange == NULL) {
        exchange = memory_new(1, sizeof(*exchange));
        exchange->http = context;
        exchange->connection = connection;
        exchange->watched_socket = NO_SOCKET;
        *state = exchange;
        if (receive_headers(exchange)) {
            return MHD_YES;
        }
    } else if (*n_bytes > 0) {
        bool keep = receive_bytes(exchange, bytes, *n_bytes);
        *n_bytes = 0;
        return keep ? MHD_YES : MHD_NO;
    }
    return answer(exchange, method, path);
}

static void on_completed(void *context, struct MHD_Connection *connection, void **state,
                         enum MHD_RequestTerminationCode reason) {
    (void)connection;
    (void)reason;
    struct http *http = context;
    struct exchange *exchange = *state;
    if (exchange == NULL) {
        return;
    }
    notice_gone(exchange);
    if (exchange->is_handled) {
        http->n_open--;
    }
    if (exchange->watched_socket != NO_SOCKET) {
        loop_unwatch(http->loop, exchange->watched_socket);
    }
    if (exchange->response != NULL) {
        MHD_destroy_response(exchange->response);
    }
    buffer_free(&exchange->body);
    buffer_free(&exchange->stream);
    free(exchange);
    *state = NULL;
}

/* ---- The daemon ---- */

/* At the library's own limit clients would hang unaccepted. At ours they are closed at once. */
static enum MHD_Result on_accept(void *context, const struct sockaddr *address, socklen_t n_bytes) {
    (void)address;
    (void)n_bytes;
    const struct http *http = context;
    return http->n_connections < http->options.max_connections ? MHD_YES : MHD_NO;
}

static void on_connection(void *context, struct MHD_Connection *connection, void **state,
                          enum MHD_ConnectionNotificationCode change) {
    (void)connection;
    (void)state;
    struct http *http = context;
    http->n_connections += change == MHD_CONNECTION_NOTIFY_STARTED ? 1 : -1;
}

static int daemon_descriptor(const struct http *http) {
    return MHD_get_daemon_info(http->daemon, MHD_DAEMON_INFO_EPOLL_FD)->epoll_fd;
}

struct http *http_start(struct loop *loop, const struct http_options *options,
                        struct error *error) {
    struct http *http = memory_new(1, sizeof(*http));
    http->loop = loop;
    http->options = *options;
    // clang-format off
    http->daemon = MHD_start_daemon(
        MHD_USE_EPOLL | MHD_ALLOW_SUSPEND_RESUME, 0, on_accept, http, on_request, http,
        MHD_OPTION_LISTEN_SOCKET, options->socket,
        MHD_OPTION_CONNECTION_LIMIT, (unsigned)options->max_connections + 1,
        MHD_OPTION_CONNECTION_TIMEOUT, options->max_idle_seconds,
        MHD_OPTION_NOTIFY_COMPLETED, on_completed, http,
        MHD_OPTION_NOTIFY_CONNECTION, on_connection, http,
        MHD_OPTION_END);
    // clang-format on
    if (http->daemon == NULL) {
        error_set(error, "libmicrohttpd %s could not start in epoll mode", MHD_get_version());
        free(http);
        return NULL;
    }
    loop_watch(loop, daemon_descriptor(http), EPOLLIN, NULL);
    return http;
}

void http_stop(struct http *http) {
    REQUIRE(http->n_open == 0);
    loop_unwatch(http->loop, daemon_descriptor(http));
    MHD_stop_daemon(http->daemon);
    free(http);
}

void http_turn(struct http *http, int timeout_ms) {
    MHD_UNSIGNED_LONG_LONG due_ms = 0;
    if (MHD_get_timeout(http->daemon, &due_ms) == MHD_YES && due_ms < (unsigned)timeout_ms) {
        timeout_ms = (int)due_ms;
    }
    loop_turn(http->loop, timeout_ms);
    MHD_run(http->daemon);
}

void http_stop_listening(struct http *http) {
    http->is_closing = true;
    MHD_socket listener = MHD_quiesce_daemon(http->daemon);
    shutdown(listener, SHUT_RDWR);
    close(listener);
}

int http_count_open(const struct http *http) {
    return http->n_open;
}
