/* HTTP over libmicrohttpd, driven by our own loop: whole requests in, whole or streamed replies
 * out, within limits on time and memory. It knows no route. Everything here runs on the loop's
 * thread. */
#ifndef GANNET_SERVER_HTTP_HTTP_H
#define GANNET_SERVER_HTTP_HTTP_H

#include "base/error.h"
#include "server/http/failure.h"
#include "server/http/loop.h"
#include "server/observe/record.h"

enum {
    HTTP_OK = 200,
    /* Taken beyond the limit, for a moment each, to be told of it or to ask a probe. */
    HTTP_MAX_SURPLUS_CONNECTIONS = 64,
};

/* One request and its reply. The handler may use it until it has replied, refused or ended its
 * stream, or has been told that it is gone. */
struct exchange;

struct http_request {
    const char *method;
    const char *path;
    bool is_surplus; /* its connection is past the limit */
};

struct http_options {
    int socket; /* listening; http_start takes it */
    int max_connections;
    size_t max_body_bytes;
    size_t max_held_bytes; /* by all exchanges together */
    size_t max_backlog_bytes;
    double max_backlog_seconds; /* past that limit without catching up */
    double max_upload_seconds;
    unsigned max_idle_seconds; /* time spent waiting for the handler does not count */
    struct metrics *metrics;
    /* Sees the headers, and must call http_on_failure. If it answers, the body is never kept. */
    void (*screen)(void *context, struct exchange *exchange, const struct http_request *request);
    /* Gets what `screen` did not answer, and may take the body's memory and leave it zeroed. Need
     * not answer before it returns, but must then have called http_on_gone. */
    void (*handle)(void *context, struct exchange *exchange, const char *path, struct buffer *body);
    void *context;
};

struct http;

struct http *http_start(struct loop *loop, const struct http_options *options, struct error *error);
/* Stops listening, sends what it can for this long, and closes every connection. Only when the
 * handler has no exchange, and while `screen` answers all. */
void http_stop(struct http *http, double max_seconds);

/* One turn of the loop, and then all the reading and writing that is due. What was given to a
 * stream during the turn leaves in one write. */
void http_turn(struct http *http, int timeout_ms);
/* From now on, closes each connection after its next reply. */
void http_end_keep_alive(struct http *http);
/* Requests that passed `screen` and whose replies have not all been sent. */
int http_count_open(const struct http *http);
/* Ends every unfinished reply with this error, and tells the handler that it is gone. */
void http_cut_all(struct http *http, enum outcome outcome, enum failure failure,
                  const char *message);

/* It is ended with the exchange. */
struct record *http_record(struct exchange *exchange);
/* NULL if the request has none. */
const char *http_find_header(const struct exchange *exchange, const char *name);
/* Names the one call to make if the client leaves, or the reply is cut, before it is complete. */
void http_on_gone(struct exchange *exchange, void (*gone)(void *context), void *context);
void http_on_failure(struct exchange *exchange, failure_writer *write_failure);
/* Counts this much, in place of what it counted before, against `max_held_bytes` until the exchange
 * ends. Returns false, having refused the request, if there is no room. */
bool http_hold(struct exchange *exchange, size_t n_bytes);

struct http_header {
    const char *name; /* NULL for none */
    const char *value;
};

/* For whatever reply follows. The name lives for ever; the value, one plain line, is copied. */
void http_add_header(struct exchange *exchange, const char *name, const char *value);

/* Each takes the buffer's memory and leaves it zeroed. */
void http_reply(struct exchange *exchange, int status, struct http_header header,
                struct buffer *json);
void http_reply_text(struct exchange *exchange, const char *type, struct buffer *text);
/* Status 200, with text that lives for ever. */
void http_reply_asset(struct exchange *exchange, const char *type, struct http_header header,
                      const char *text);
/* Status 204. */
void http_reply_empty(struct exchange *exchange);
/* With the failure's status or, in a stream that has begun, as its last event. */
void http_refuse(struct exchange *exchange, enum failure failure, const char *message);

/* A reply of server-sent events, with status 200. Writing, of whole events, never waits for the
 * client. */
void http_stream_begin(struct exchange *exchange);
void http_stream_write(struct exchange *exchange, const char *bytes, size_t n_bytes);
void http_stream_end(struct exchange *exchange);

#endif
