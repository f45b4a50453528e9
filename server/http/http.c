/* libmicrohttpd runs without threads of its own: its epoll thread can stall with 128 sockets ready,
 * and with one thread, suspending, resuming and completing cannot race.
 *
 * Its own timeout starts again with every byte, so the deadlines are kept here. */
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/memory.h"
#include "base/system.h"
#include "server/http/http_state.h"

enum {
    SURPLUS_SECONDS = 2,
    HANG_UP_SECONDS = 1, /* for the library to read what came before it */
    LAST_TURNS_MS = 10,
    ACCEPTS_PER_TURN = 256,
};

static const double CHECK_SECONDS = 0.2;

/* ---- Connections ---- */

static bool has_room(const struct http *http) {
    return http->n_connections - http->n_surplus < http->options.max_connections;
}

/* At the library's own limit clients would hang unaccepted. At ours they are closed at once. */
static enum MHD_Result on_accept(void *context, const struct sockaddr *address, socklen_t n_bytes) {
    (void)address;
    (void)n_bytes;
    const struct http *http = context;
    return has_room(http) || http->n_surplus < HTTP_MAX_SURPLUS_CONNECTIONS ? MHD_YES : MHD_NO;
}

/* The library misses a hang-up while a connection is suspended, or if it comes with the last bytes.
 */
static void on_hang_up(void *context) {
    struct peer *peer = context;
    peer->hang_up_seconds = system_seconds();
    if (peer->exchange != NULL && peer->exchange->is_handled) {
        http_notice_gone(peer->exchange);
    }
}

static struct peer *add_peer(struct http *http, struct MHD_Connection *connection) {
    struct peer *peer = memory_new(1, sizeof(*peer));
    peer->socket =
        MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd;
    peer->is_surplus = !has_room(http);
    peer->deadline_seconds =
        system_seconds() + (peer->is_surplus ? SURPLUS_SECONDS : http->options.max_idle_seconds);
    http->n_connections++;
    http->n_surplus += peer->is_surplus;
    LIST_INSERT_HEAD(&http->peers, peer, link);
    peer->on_hang_up = (struct task){.run = on_hang_up, .context = peer};
    loop_watch(http->loop, peer->socket, EPOLLRDHUP | EPOLLONESHOT, &peer->on_hang_up);
    return peer;
}

static void on_connection(void *context, struct MHD_Connection *connection, void **state,
                          enum MHD_ConnectionNotificationCode change) {
    struct http *http = context;
    if (change == MHD_CONNECTION_NOTIFY_STARTED) {
        *state = add_peer(http, connection);
        return;
    }
    struct peer *peer = *state;
    http->n_connections--;
    http->n_surplus -= peer->is_surplus;
    loop_unwatch(http->loop, peer->socket);
    LIST_REMOVE(peer, link);
    free(peer);
}

static void check_peer(struct peer *peer, double now_seconds) {
    struct exchange *exchange = peer->exchange;
    if (exchange != NULL && exchange->is_gone) {
        return;
    }
    bool is_late = now_seconds > peer->deadline_seconds;
    bool has_left =
        peer->hang_up_seconds > 0 && now_seconds > peer->hang_up_seconds + HANG_UP_SECONDS;
    if (exchange != NULL && exchange->is_received) {
        http_check_silence(exchange, now_seconds);
        http_check_backlog(exchange, now_seconds);
    } else if (is_late && exchange != NULL) {
        http_end_late_upload(exchange);
    } else if (is_late || has_left) {
        shutdown(peer->socket, SHUT_RDWR);
    }
}

static void check_peers(struct http *http) {
    double now_seconds = system_seconds();
    if (now_seconds < http->next_check_seconds) {
        return;
    }
    http->next_check_seconds = now_seconds + CHECK_SECONDS;
    for (struct peer *peer = LIST_FIRST(&http->peers); peer != NULL; peer = LIST_NEXT(peer, link)) {
        check_peer(peer, now_seconds);
    }
}

void http_cut_all(struct http *http, enum outcome outcome, enum failure failure,
                  const char *message) {
    for (struct peer *peer = LIST_FIRST(&http->peers); peer != NULL; peer = LIST_NEXT(peer, link)) {
        struct exchange *exchange = peer->exchange;
        if (exchange == NULL || exchange->is_finished) {
            continue;
        }
        exchange->record.outcome = outcome;
        if (exchange->is_received) {
            http_cut(exchange, failure, message);
        } else {
            http_interrupt(exchange, failure, message);
        }
    }
}

void http_end_keep_alive(struct http *http) {
    http->ends_keep_alive = true;
}

int http_count_open(const struct http *http) {
    return http->n_open;
}

/* ---- The daemon ---- */

static int daemon_descriptor(const struct http *http) {
    return MHD_get_daemon_info(http->daemon, MHD_DAEMON_INFO_EPOLL_FD)->epoll_fd;
}

struct http *http_start(struct loop *loop, const struct http_options *options,
                        struct error *error) {
    struct http *http = memory_new(1, sizeof(*http));
    http->loop = loop;
    http->options = *options;
    if (options->keep_alive_seconds == 0) {
        http->options.keep_alive_seconds = HTTP_KEEP_ALIVE_SECONDS;
    }
    http->is_listening = true;
    TAILQ_INIT(&http->paused);
    unsigned unreached = (unsigned)options->max_connections + HTTP_MAX_SURPLUS_CONNECTIONS + 1;
    // clang-format off
    http->daemon = MHD_start_daemon(
        MHD_USE_EPOLL | MHD_ALLOW_SUSPEND_RESUME, 0, on_accept, http, http_on_request, http,
        MHD_OPTION_LISTEN_SOCKET, options->socket,
        MHD_OPTION_CONNECTION_LIMIT, unreached,
        MHD_OPTION_CONNECTION_TIMEOUT, options->max_idle_seconds,
        MHD_OPTION_NOTIFY_COMPLETED, http_on_completed, http,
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

/* The library accepts about ten connections a turn, which long turns would leave waiting. */
static void accept_the_rest(struct http *http) {
    for (int i = 0; i < ACCEPTS_PER_TURN && http->is_listening; i++) {
        struct sockaddr_storage address;
        socklen_t n_bytes = sizeof(address);
        int socket = accept4(http->options.socket, (struct sockaddr *)&address, &n_bytes,
                             SOCK_NONBLOCK | SOCK_CLOEXEC);
        if (socket < 0) {
            return;
        }
        /* If this refuses the socket, it closes it. */
        MHD_add_connection(http->daemon, socket, (struct sockaddr *)&address, n_bytes);
    }
}

void http_turn(struct http *http, int timeout_ms) {
    MHD_UNSIGNED_LONG_LONG due_ms = 0;
    if (MHD_get_timeout(http->daemon, &due_ms) == MHD_YES && due_ms < (unsigned)timeout_ms) {
        timeout_ms = (int)due_ms;
    }
    loop_turn(http->loop, TAILQ_EMPTY(&http->paused) ? timeout_ms : 0);
    accept_the_rest(http);
    http_resume_paused(http);
    MHD_run(http->daemon);
    http_shed(http);
    check_peers(http);
}

void http_stop(struct http *http, double max_seconds) {
    double deadline_seconds = system_seconds() + max_seconds;
    http_turn(http, 0); /* accepts those who would otherwise be reset */
    MHD_socket listener = MHD_quiesce_daemon(http->daemon);
    shutdown(listener, SHUT_RDWR);
    close(listener);
    http->is_listening = false;
    do {
        http_turn(http, LAST_TURNS_MS);
    } while (http->n_exchanges > 0 && system_seconds() < deadline_seconds);
    while (!TAILQ_EMPTY(&http->paused)) {
        http_resume_paused(http); /* the library cannot stop with a suspended connection */
    }
    loop_unwatch(http->loop, daemon_descriptor(http));
    MHD_stop_daemon(http->daemon);
    free(http);
}
