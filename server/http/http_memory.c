/* The bound on what all exchanges hold together: admission, load shedding, and dropping the clients
 * that keep memory by not reading. */
#include <linux/sockios.h>
#include <sys/ioctl.h>
#include <sys/param.h>

#include "base/system.h"
#include "server/http/http_state.h"

void http_forget_held(struct exchange *exchange) {
    exchange->http->n_held_bytes -= exchange->n_held_bytes;
    exchange->http->n_small_bytes -= exchange->n_small_bytes;
}

void http_recount_held(struct exchange *exchange) {
    http_forget_held(exchange);
    exchange->n_held_bytes = exchange->n_request_bytes + exchange->n_whole_bytes +
                             exchange->out.capacity + json_writer_count_bytes(&exchange->json);
    exchange->n_small_bytes =
        exchange->n_held_bytes <= HTTP_SMALL_BYTES ? exchange->n_held_bytes : 0;
    exchange->http->n_held_bytes += exchange->n_held_bytes;
    exchange->http->n_small_bytes += exchange->n_small_bytes;
}

void http_recount(struct exchange *exchange, size_t n_bytes) {
    exchange->n_request_bytes = n_bytes;
    http_recount_held(exchange);
}

/* Says why a request of this size has no room. */
static enum failure explain(struct http *http, size_t n_bytes, struct error *error) {
    size_t limit = http->options.max_held_bytes;
    if (n_bytes > limit) {
        error_set(error, "the request needs %zu bytes, and the server holds at most %zu", n_bytes,
                  limit);
        return FAILURE_TOO_LARGE;
    }
    http->last_full_seconds = system_seconds();
    error_set(error, "open requests fill the server's limit of %zu bytes; try again shortly",
              limit);
    return FAILURE_OVERLOADED;
}

bool http_hold(struct exchange *exchange, size_t n_bytes) {
    struct http *http = exchange->http;
    size_t limit = http->options.max_held_bytes;
    bool fits = http->n_held_bytes - exchange->n_held_bytes + n_bytes <= limit;
    bool fits_reserve =
        n_bytes <= MIN(limit, HTTP_SMALL_BYTES) &&
        http->n_small_bytes - exchange->n_small_bytes + n_bytes <= HTTP_SMALL_RESERVE_BYTES;
    if (fits || fits_reserve) {
        http_recount(exchange, n_bytes);
        return true;
    }
    struct error error;
    http_refuse_error(exchange, explain(http, n_bytes, &error), &error);
    return false;
}

/* ---- Load shedding ---- */

static struct exchange *find_largest_unfinished(const struct http *http) {
    struct exchange *largest = NULL;
    for (struct peer *peer = LIST_FIRST(&http->peers); peer != NULL; peer = LIST_NEXT(peer, link)) {
        struct exchange *exchange = peer->exchange;
        if (exchange != NULL && exchange->is_handled && !exchange->is_finished &&
            exchange->n_small_bytes == 0 &&
            (largest == NULL || exchange->n_held_bytes > largest->n_held_bytes)) {
            largest = exchange;
        }
    }
    return largest;
}

void http_shed(struct http *http) {
    while (http->n_held_bytes - MIN(http->n_small_bytes, HTTP_SMALL_RESERVE_BYTES) >
           http->options.max_held_bytes + HTTP_GROWTH_RESERVE_BYTES) {
        struct exchange *exchange = find_largest_unfinished(http);
        if (exchange == NULL) {
            return;
        }
        struct error error;
        enum failure failure = explain(http, exchange->n_held_bytes, &error);
        exchange->record.outcome =
            failure == FAILURE_OVERLOADED ? OUTCOME_OVERLOADED : OUTCOME_INVALID;
        http_drop(exchange, failure, error.message);
    }
}

/* ---- Slow readers ---- */

/* What the kernel holds for the client: it has had no room for it, or is yet to acknowledge it. */
static size_t count_queued(const struct exchange *exchange) {
    int n_bytes = 0;
    return ioctl(exchange->peer->socket, SIOCOUTQ, &n_bytes) == 0 ? (size_t)n_bytes : 0;
}

/* The client is judged by what its socket delivers, so no delay of ours is blamed on it. */
void http_check_backlog(struct exchange *exchange, double now_seconds) {
    const struct http *http = exchange->http;
    double patience_seconds = http->options.max_backlog_seconds;
    size_t limit = http->options.max_backlog_bytes;
    if (http->n_held_bytes > http->options.max_held_bytes ||
        (http->last_full_seconds > 0 && now_seconds < http->last_full_seconds + patience_seconds)) {
        limit = MIN(limit, HTTP_SMALL_BYTES);
    }
    bool is_sending = exchange->n_sent > 0 && !exchange->is_suspended;
    size_t n_queued = is_sending && exchange->n_held_bytes > limit ? count_queued(exchange) : 0;
    size_t n_delivered = exchange->n_sent - MIN(n_queued, exchange->n_sent);
    if (n_queued == 0) {
        exchange->stalled_seconds = 0;
    } else if (exchange->stalled_seconds == 0 ||
               n_delivered >= exchange->n_stalled_bytes + HTTP_SMALL_BYTES) {
        exchange->stalled_seconds = now_seconds;
        exchange->n_stalled_bytes = n_delivered;
    } else if (now_seconds - exchange->stalled_seconds > patience_seconds) {
        struct error error;
        error_set(&error, "the client stopped reading a reply that holds more than %zu bytes",
                  limit);
        exchange->stalled_seconds = 0;
        exchange->record.outcome = OUTCOME_TOO_SLOW;
        http_drop(exchange, FAILURE_TOO_SLOW, error.message);
    }
}
