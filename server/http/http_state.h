/* What the parts of the HTTP layer share: http.c has the daemon and its connections,
 * http_request.c reads a request, http_reply.c sends its reply, and http_memory.c keeps the bound
 * on memory. */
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
    size_t n_small_bytes;          /* of those, the small requests' */
    double last_full_seconds;      /* when a request was last refused for lack of room, or 0 */
    TAILQ_HEAD(, exchange) paused; /* long replies that wait for their turn */
    int n_turn_pieces;             /* of long replies, written or promised in this turn */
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
    size_t n_request_bytes; /* as last given to http_hold or http_recount */
    size_t n_held_bytes;    /* those and the reply's buffers: its part of the total */
    size_t n_small_bytes;   /* its part of that total */
    bool closes_connection;
    bool is_open; /* it passed `screen` */
    bool is_received;
    bool is_handled; /* the handler has been called */

    struct {
        const char *name;
        char *value;
    } headers[MAX_ADDED_HEADERS];
    int n_headers;
    struct MHD_Response *response; /* made, and not yet queued */

    void *data; /* as given to http_own */
    void (*release)(void *data);
    http_event_source *source;           /* of a stream, until it is cut or spent */
    http_last_event_source *last_source; /* optional */
    struct error *last_error;            /* that it is to write, once `source` is cut or spent */
    enum failure last_failure;
    struct json_writer json;
    struct buffer last_event; /* the error that ends a stream, behind what the source has left */
    struct buffer out;        /* serialized, and not yet taken by the library */
    size_t n_whole_bytes;     /* of a short reply, which the library holds */
    size_t n_sent;            /* taken by the library so far */
    bool is_writing;          /* `json` has more */
    bool is_stream;           /* its status has been given */
    bool is_finished;         /* the handler will add nothing */

    bool is_long; /* its last piece left more to write */
    bool is_paused;
    bool has_turn;
    TAILQ_ENTRY(exchange) pause_link;

    double active_seconds;  /* when a stream last sent anything, or its request arrived */
    double stalled_seconds; /* since when the client has read next to nothing, or 0 */
    size_t n_stalled_bytes; /* what it had received by then */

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
/* Frees what the reply is written from. */
void http_release(struct exchange *exchange);
/* Begins a turn, by resuming the long replies that have waited longest. */
void http_resume_paused(struct http *http);
void http_check_silence(struct exchange *exchange, double now_seconds);
/* As http_refuse, but behind the back of the handler, which is told that it is gone. */
void http_cut(struct exchange *exchange, enum failure failure, const char *message);
/* Answers in the middle of a body, which the library cannot, and closes the connection. */
void http_interrupt(struct exchange *exchange, enum failure failure, const char *message);
/* As http_cut, but frees the reply's memory at once. A stream loses its unsent events, and a reply
 * that cannot end cleanly loses its connection. */
void http_drop(struct exchange *exchange, enum failure failure, const char *message);

/* ---- http_memory.c ---- */

void http_recount_held(struct exchange *exchange);
void http_forget_held(struct exchange *exchange);
/* Cuts the largest unfinished exchanges while growing replies keep the total past its bound. */
void http_shed(struct http *http);
void http_check_backlog(struct exchange *exchange, double now_seconds);

#endif
