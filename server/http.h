/* HTTP over libmicrohttpd, driven by our own loop: whole requests in, whole or streamed replies
 * out. It knows no route and no dialect. Everything here runs on the loop's thread. */
#ifndef GANNET_SERVER_HTTP_H
#define GANNET_SERVER_HTTP_H

#include "base/buffer.h"
#include "base/error.h"
#include "server/loop.h"

enum {
    HTTP_OK = 200
};

/* One request and its reply. The handler may use it until it has called http_reply or
 * http_stream_end, or has been told that the client is gone. */
struct exchange;

struct http_request {
    const char *method;
    const char *path;
    struct buffer *body; /* the handler may take its memory and leave it zeroed */
    bool is_too_large;   /* the body was past the limit, and has been dropped */
};

struct http_options {
    int socket; /* listening; http_start takes it */
    int max_connections;
    size_t max_body_bytes;
    double max_upload_seconds;
    unsigned max_idle_seconds; /* time spent waiting for the handler does not count */
    /* Need not answer before it returns, but must then have called http_on_gone. */
    void (*handle)(void *context, struct exchange *exchange, const struct http_request *request);
    void *context;
};

struct http;

struct http *http_start(struct loop *loop, const struct http_options *options, struct error *error);
/* Only when nothing is open. */
void http_stop(struct http *http);

/* One turn of the loop, and then all the reading and writing that is due. What was given to a
 * stream during the turn leaves in one write. */
void http_turn(struct http *http, int timeout_ms);
/* Refuses new connections, and closes each of the others after its next reply. */
void http_stop_listening(struct http *http);
/* Requests given to the handler whose replies have not all been sent. */
int http_count_open(const struct http *http);

/* Names the one call to make if the client leaves before the reply is complete. */
void http_on_gone(struct exchange *exchange, void (*gone)(void *context), void *context);

struct http_header {
    const char *name; /* NULL for none */
    const char *value;
};

/* Takes the JSON's memory and leaves the buffer zeroed. */
void http_reply(struct exchange *exchange, int status, struct http_header header,
                struct buffer *json);

/* Status 200, with text that lives for ever. */
void http_reply_asset(struct exchange *exchange, const char *type, struct http_header header,
                      const char *text);

/* A reply of server-sent events, with status 200. Writing never waits for the client. */
void http_stream_begin(struct exchange *exchange);
void http_stream_write(struct exchange *exchange, const char *bytes, size_t n_bytes);
void http_stream_end(struct exchange *exchange);

#endif
