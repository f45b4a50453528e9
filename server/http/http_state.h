/* What the parts of the HTTP layer share: http.c has the daemon and its connections,
 * http_request.c reads a request, and http_reply.c sends its reply. */
#ifndef GANNET_SERVER_HTTP_HTTP_STATE_H
#define GANNET_SERVER_HTTP_HTTP_STATE_H

#include <microhttpd.h>
#include <sys/queue.h>

#include "server/http/http.h"

enum {
    MAX_ADDED_HEADERS = 12
};

struct http {
    struct loop *loop;
    struct http_options options;
    struct MHD_Daemon *daemon;
    LIST_HEAD(, peer) peers;
    int n_connections; /* the surplus ones too */
    int n_surplus;
    int n_exchanges;
    int n_open;
    size_t n_held_bytes;
    double next_check_seconds;
    bool is_listening;
    bool ends_keep_alive;
};

/* A connection. */
struct peer {
    LIST_ENTRY(peer) link;
    int socket;
    bool is_surplus;
    double deadline_seconds;   /* for the next headers, and then for their body */
    struct exchange *exchange; /* NULL between requests */
    struct task on_hang_up;
    double hang_up_seconds; /* when the client closed its side, or 0 */
};

struct exchange {
    struct http *http;
    struct peer *peer;
    struct MHD_Connection *connection;
    failure_writer *write_failure;
    struct record record;

    struct buffer body;
    size_t n_received;
    size_t n_request_bytes; /* as last given to http_hold */
    size_t n_held_bytes;    /* those and the backlog: its part of the total */
    bool is_open;           /* it passed `screen` */
    bool is_received;
    bool is_handled; /* the handler has been called */

    struct {
        const char *name;
        char *value;
    } headers[MAX_ADDED_HEADERS];
    int n_headers;
    struct MHD_Response *response; /* made, and not yet queued */

    struct buffer out; /* a stream, or a long whole reply */
    size_t n_sent;     /* of `out` */
    bool is_stream;
    bool is_finished;      /* nothing more will be written */
    double behind_seconds; /* since when its backlog has been too long, or 0 */
    size_t n_behind_bytes; /* the backlog at that time */

    bool is_suspended;
    bool is_gone;

    void (*gone)(void *context);
    void *gone_context;
};

/* ---- http_request.c ---- */

/* The library's callbacks, with the `struct http` as their context. */
enum MHD_Result http_on_request(void *context, struct MHD_Connection *connection, const char *path,
                                const char *method, const char *version, const char *bytes,
                                size_t *n_bytes, void **state);
void http_on_completed(void *context, struct MHD_Connection *connection, void **state,
                       enum MHD_RequestTerminationCode reason);
void http_end_late_upload(struct exchange *exchange);

/* ---- http_reply.c ---- */

/* Parks the connection until there is something to send. */
void http_suspend(struct exchange *exchange);
/* Tells the handler, if that still has the exchange. */
void http_notice_gone(struct exchange *exchange);
void http_recount_held(struct exchange *exchange);
/* As http_refuse, but behind the back of the handler, which is told that it is gone. */
void http_cut(struct exchange *exchange, enum failure failure, const char *message);
/* Answers in the middle of a body, which the library cannot, and closes the connection. */
void http_interrupt(struct exchange *exchange, enum failure failure, const char *message);
void http_check_backlog(struct exchange *exchange, double now_seconds);

#endif
