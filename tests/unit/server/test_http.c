/* The limits of the HTTP layer that the real binary sets too high for a test to reach. */
#include <netinet/in.h>
#include <poll.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "server/api/tgi/tgi.h"
#include "server/http/http.h"
#include "server/http/listener.h"
#include "server/http/sse.h"
#include "tests/unit/suite.h"

enum {
    TURN_MS = 5,
    TIMEOUT_SECONDS = 30,
    MAX_HELD_BYTES = 48 << 20,
    EVENT_BYTES = 1024,
    CHECK_US = 210000,      /* just over the time between two checks of a backlog */
    REPLY_BYTES = 16 << 20, /* more than the sockets take unread */
};

struct rig {
    struct loop *loop;
    struct http *http;
    struct metrics metrics;
    struct sockaddr_in address;
    struct exchange *held; /* the last request, which the test answers when it likes */
    size_t n_events;       /* that its stream has yet to write */
    size_t n_written;      /* items or events, by all replies */
    int n_released;
};

static void on_gone(void *context) {
    struct rig *rig = context;
    rig->held = NULL;
}

static void screen(void *context, struct exchange *exchange, const struct http_request *request) {
    (void)context;
    (void)request;
    http_on_failure(exchange, TGI_GENERATE.write_failure);
}

static void hold(void *context, struct exchange *exchange, const char *path, struct buffer *body) {
    (void)path;
    (void)body;
    struct rig *rig = context;
    rig->held = exchange;
    http_on_gone(exchange, on_gone, rig);
}

static void start(struct rig *rig, struct http_options options) {
    struct listener listener;
    struct error error;
    ck_assert(listener_open(&listener, "127.0.0.1", 0, &error));
    socklen_t n_bytes = sizeof(rig->address);
    ck_assert_int_eq(getsockname(listener.socket, (struct sockaddr *)&rig->address, &n_bytes), 0);
    options.socket = listener.socket;
    options.max_body_bytes = 100;
    options.max_held_bytes = MAX_HELD_BYTES;
    options.max_upload_seconds = TIMEOUT_SECONDS;
    options.max_idle_seconds += options.max_idle_seconds == 0 ? TIMEOUT_SECONDS : 0;
    options.metrics = &rig->metrics;
    options.screen = screen;
    options.handle = hold;
    options.context = rig;
    rig->loop = loop_new();
    rig->http = http_start(rig->loop, &options, &error);
    ck_assert_ptr_nonnull(rig->http);
}

static void stop(struct rig *rig) {
    while (http_count_open(rig->http) > 0) {
        http_turn(rig->http, TURN_MS);
    }
    http_stop(rig->http, 0);
    loop_free(rig->loop);
}

static int send_text(const struct rig *rig, const char *text) {
    int client = socket(AF_INET, SOCK_STREAM, 0);
    REQUIRE(client >= 0);
    ck_assert_int_eq(connect(client, (const struct sockaddr *)&rig->address, sizeof(rig->address)),
                     0);
    ck_assert_int_eq(write(client, text, strlen(text)), strlen(text));
    return client;
}

static int send_held_request(struct rig *rig) {
    rig->held = NULL;
    int client = send_text(rig, "GET / HTTP/1.1\r\nHost: localhost\r\n\r\n");
    while (rig->held == NULL) {
        http_turn(rig->http, TURN_MS);
    }
    return client;
}

/* Waits until the server does one or the other, and closes the client. */
static bool is_answered_not_closed(struct rig *rig, int client) {
    while (poll(&(struct pollfd){.fd = client, .events = POLLIN}, 1, 0) == 0) {
        http_turn(rig->http, TURN_MS);
    }
    char byte = 0;
    bool is_answered = read(client, &byte, 1) == 1;
    close(client);
    return is_answered;
}

static void answer_held(struct rig *rig) {
    json_put_null(http_json(rig->held), NULL);
    http_reply_json(rig->held);
}

static void write_item(struct json_writer *json, void *state, size_t index) {
    (void)index;
    char text[EVENT_BYTES];
    memset(text, 'x', sizeof(text));
    json_put_text(json, NULL, text, sizeof(text));
    (*(struct rig **)state)->n_written++;
}

static bool write_event(void *data, struct json_writer *json) {
    struct rig *rig = data;
    if (rig->n_events == 0) {
        return false;
    }
    rig->n_events--;
    sse_open_event(json);
    write_item(json, &rig, 0);
    sse_close_event(json);
    return true;
}

static void release(void *data) {
    struct rig *rig = data;
    rig->n_released++;
}

static void open_stream(struct rig *rig) {
    http_own(rig->held, release, rig);
    http_stream_open(rig->held, write_event);
}

/* The reply counts as holding all its bytes. */
static void answer_at_length(struct rig *rig, size_t n_bytes, bool is_stream) {
    http_recount(rig->held, n_bytes);
    if (is_stream) {
        rig->n_events = n_bytes / EVENT_BYTES;
        open_stream(rig);
        http_stream_wake(rig->held);
        return;
    }
    struct json_writer *json = http_json(rig->held);
    http_own(rig->held, release, rig);
    json_open_array(json, NULL);
    json_repeat(json, n_bytes / EVENT_BYTES, write_item, &rig, sizeof(struct rig *));
    json_close_array(json);
    http_reply_json(rig->held);
}

/* Returns all that came up to `text`, and maybe more. It lasts until the next call. */
static const char *receive_until(struct rig *rig, int client, const char *text) {
    static char received[16 << 10];
    size_t n_bytes = 0;
    do {
        http_turn(rig->http, TURN_MS);
        ssize_t n_read =
            recv(client, received + n_bytes, sizeof(received) - 1 - n_bytes, MSG_DONTWAIT);
        ck_assert_int_ne(n_read, 0);
        n_bytes += n_read > 0 ? (size_t)n_read : 0;
        received[n_bytes] = '\0';
    } while (strstr(received, text) == NULL);
    return received;
}

/* Until the server closes the connection. */
static size_t count_received(struct rig *rig, int client) {
    static char block[1 << 20];
    size_t n_bytes = 0;
    for (ssize_t n_read = -1; n_read != 0;) {
        http_turn(rig->http, 0);
        n_read = recv(client, block, sizeof(block), MSG_DONTWAIT);
        n_bytes += n_read > 0 ? (size_t)n_read : 0;
    }
    close(client);
    return n_bytes;
}

START_TEST(connection_past_the_surplus_is_closed_at_once) {
    struct rig rig = {0};
    start(&rig, (struct http_options){.max_connections = 1});
    int first = send_held_request(&rig);
    int surplus[HTTP_MAX_SURPLUS_CONNECTIONS];
    for (int i = 0; i < HTTP_MAX_SURPLUS_CONNECTIONS; i++) {
        surplus[i] = send_text(&rig, "");
    }
    ck_assert(!is_answered_not_closed(&rig, send_text(&rig, "GET / HTTP/1.1\r\nHost: a\r\n\r\n")));
    for (int i = 0; i < HTTP_MAX_SURPLUS_CONNECTIONS; i++) {
        close(surplus[i]);
    }
    answer_held(&rig);
    ck_assert(is_answered_not_closed(&rig, first));
    stop(&rig);
}

START_TEST(trickled_headers_do_not_keep_a_connection) {
    struct rig rig = {0};
    start(&rig, (struct http_options){.max_connections = 4, .max_idle_seconds = 1});
    int client = send_text(&rig, "GET / HTTP/1.1\r\nHost: ");
    while (send(client, "a", 1, MSG_NOSIGNAL) == 1) {
        usleep(TURN_MS * 1000);
        http_turn(rig.http, 0);
    }
    ck_assert(!is_answered_not_closed(&rig, client));
    stop(&rig);
}

START_TEST(hang_up_with_the_last_bytes_is_noticed) {
    struct rig rig = {0};
    start(&rig, (struct http_options){.max_connections = 4});
    int client = send_text(&rig, "POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n{");
    shutdown(client, SHUT_WR);
    ck_assert(!is_answered_not_closed(&rig, client));
    stop(&rig);
}

/* First past its own limit, and then past that of all together. */
START_TEST(unread_whole_reply_is_dropped) {
    struct rig rig = {0};
    size_t n_bytes = _i == 0 ? REPLY_BYTES : MAX_HELD_BYTES + EVENT_BYTES;
    size_t limit = _i == 0 ? EVENT_BYTES : SIZE_MAX;
    start(&rig, (struct http_options){.max_connections = 4, .max_backlog_bytes = limit});
    int client = send_held_request(&rig);
    answer_at_length(&rig, n_bytes, false);
    while (http_count_open(rig.http) > 0) {
        http_turn(rig.http, TURN_MS);
    }
    ck_assert_uint_lt(count_received(&rig, client), n_bytes);
    stop(&rig);
}

START_TEST(unread_stream_is_taken_from_the_handler) {
    struct rig rig = {0};
    start(&rig, (struct http_options){.max_connections = 4, .max_backlog_bytes = REPLY_BYTES / 8});
    http_end_keep_alive(rig.http);
    int client = send_held_request(&rig);
    answer_at_length(&rig, REPLY_BYTES, true);
    while (rig.held != NULL) {
        http_turn(rig.http, TURN_MS);
    }
    ck_assert_uint_lt(count_received(&rig, client), REPLY_BYTES);
    stop(&rig);
}

START_TEST(reader_who_gains_may_be_past_the_limit) {
    struct rig rig = {0};
    start(&rig, (struct http_options){
                    .max_connections = 4, .max_backlog_bytes = 1, .max_backlog_seconds = 0.5});
    http_end_keep_alive(rig.http);
    int client = send_held_request(&rig);
    answer_at_length(&rig, REPLY_BYTES, _i == 1);
    if (_i == 1) {
        http_stream_end(rig.held);
    }
    static char block[1 << 20];
    size_t n_bytes = 0;
    while (n_bytes < REPLY_BYTES / 2) {
        usleep(CHECK_US);
        for (size_t goal = n_bytes + REPLY_BYTES / 6; n_bytes < goal;) {
            ssize_t n_read = recv(client, block, sizeof(block), MSG_DONTWAIT);
            ck_assert_int_ne(n_read, 0);
            n_bytes += n_read > 0 ? (size_t)n_read : 0;
            http_turn(rig.http, 0);
        }
    }
    ck_assert_uint_gt(n_bytes + count_received(&rig, client), REPLY_BYTES);
    stop(&rig);
}

START_TEST(silent_stream_gets_comments_and_no_event) {
    struct rig rig = {0};
    start(&rig, (struct http_options){.max_connections = 4, .keep_alive_seconds = 0.05});
    int client = send_held_request(&rig);
    open_stream(&rig);
    const char *first = receive_until(&rig, client, "\r\n: keep-alive\n\n");
    ck_assert_ptr_nonnull(strstr(first, "200 OK"));
    ck_assert_ptr_nonnull(strstr(first, "text/event-stream"));
    ck_assert_ptr_null(strstr(first, "data:"));
    ck_assert_ptr_null(strstr(receive_until(&rig, client, ": keep-alive\n\n"), "data:"));
    rig.n_events = 1;
    http_refuse(rig.held, FAILURE_OVERLOADED, "late");
    const char *last = receive_until(&rig, client, "data: {\"error\":\"late\"");
    ck_assert_ptr_nonnull(strstr(last, "data: \"xxx"));
    ck_assert_int_eq(rig.n_released, 1);
    close(client);
    stop(&rig);
}

START_TEST(stream_that_has_sent_nothing_is_refused_with_a_status) {
    struct rig rig = {0};
    start(&rig, (struct http_options){.max_connections = 4});
    int client = send_held_request(&rig);
    open_stream(&rig);
    http_turn(rig.http, 0);
    http_refuse(rig.held, FAILURE_OVERLOADED, "late");
    ck_assert_ptr_nonnull(strstr(receive_until(&rig, client, "late"), "HTTP/1.1 429"));
    close(client);
    stop(&rig);
}

START_TEST(long_replies_share_a_bounded_turn) {
    enum {
        N_CLIENTS = 40,
        N_ITEMS = 256,
        MAX_ITEMS_A_TURN = 256
    };
    struct rig rig = {0};
    start(&rig, (struct http_options){.max_connections = N_CLIENTS, .max_backlog_bytes = SIZE_MAX});
    http_end_keep_alive(rig.http);
    int clients[N_CLIENTS];
    struct exchange *exchanges[N_CLIENTS];
    for (int i = 0; i < N_CLIENTS; i++) {
        clients[i] = send_held_request(&rig);
        exchanges[i] = rig.held;
    }
    for (int i = 0; i < N_CLIENTS; i++) {
        rig.held = exchanges[i];
        answer_at_length(&rig, (size_t)N_ITEMS * EVENT_BYTES, false);
    }
    while (rig.n_released == 0) {
        size_t n_before = rig.n_written;
        http_turn(rig.http, 0);
        ck_assert_uint_le(rig.n_written - n_before, MAX_ITEMS_A_TURN);
    }
    ck_assert_msg(rig.n_written > N_CLIENTS * N_ITEMS * 3 / 4, "one ended far ahead of the rest");
    for (int i = 0; i < N_CLIENTS; i++) {
        ck_assert_uint_gt(count_received(&rig, clients[i]), (size_t)N_ITEMS * EVENT_BYTES);
    }
    stop(&rig);
}

START_TEST(small_request_has_room_beside_large_ones) {
    struct rig rig = {0};
    start(&rig, (struct http_options){.max_connections = 4});
    int large = send_held_request(&rig);
    ck_assert(http_hold(rig.held, MAX_HELD_BYTES));
    int small = send_held_request(&rig);
    ck_assert(http_hold(rig.held, HTTP_SMALL_BYTES));
    ck_assert(!http_hold(rig.held, HTTP_SMALL_BYTES + 1));
    receive_until(&rig, small, "HTTP/1.1 429");
    close(small);
    close(large);
    stop(&rig);
}

START_TEST(growth_past_the_bound_cuts_the_largest) {
    struct rig rig = {0};
    start(&rig, (struct http_options){.max_connections = 4});
    int large = send_held_request(&rig);
    ck_assert(http_hold(rig.held, MAX_HELD_BYTES));
    int growing = send_held_request(&rig);
    struct exchange *grower = rig.held;
    http_recount(grower, HTTP_GROWTH_RESERVE_BYTES);
    http_turn(rig.http, 0);
    ck_assert_ptr_nonnull(rig.held);
    http_recount(grower, HTTP_GROWTH_RESERVE_BYTES + 1);
    receive_until(&rig, large, "HTTP/1.1 429");
    http_recount(grower, (size_t)2 * MAX_HELD_BYTES);
    receive_until(&rig, growing, "HTTP/1.1 413");
    close(growing);
    close(large);
    stop(&rig);
}

START_TEST(idle_limit_spares_a_client_that_waits_for_us) {
    struct rig rig = {0};
    start(&rig, (struct http_options){.max_connections = 4, .max_idle_seconds = 1});
    int waiting = send_held_request(&rig);
    ck_assert(!is_answered_not_closed(&rig, send_text(&rig, "GET / HT")));
    answer_held(&rig);
    ck_assert(is_answered_not_closed(&rig, waiting));
    stop(&rig);
}

START_TEST(half_close_counts_as_leaving) {
    struct rig rig = {0};
    start(&rig, (struct http_options){.max_connections = 4});
    int client = send_held_request(&rig);
    shutdown(client, SHUT_WR);
    ck_assert(!is_answered_not_closed(&rig, client));
    ck_assert_ptr_null(rig.held);
    stop(&rig);
}

Suite *test_suite(void) {
    TCase *cases = tcase_create("http");
    tcase_add_test(cases, trickled_headers_do_not_keep_a_connection);
    tcase_add_test(cases, hang_up_with_the_last_bytes_is_noticed);
    tcase_add_loop_test(cases, unread_whole_reply_is_dropped, 0, 2);
    tcase_add_test(cases, unread_stream_is_taken_from_the_handler);
    tcase_add_loop_test(cases, reader_who_gains_may_be_past_the_limit, 0, 2);
    tcase_add_test(cases, connection_past_the_surplus_is_closed_at_once);
    tcase_add_test(cases, idle_limit_spares_a_client_that_waits_for_us);
    tcase_add_test(cases, silent_stream_gets_comments_and_no_event);
    tcase_add_test(cases, stream_that_has_sent_nothing_is_refused_with_a_status);
    tcase_add_test(cases, long_replies_share_a_bounded_turn);
    tcase_add_test(cases, small_request_has_room_beside_large_ones);
    tcase_add_test(cases, growth_past_the_bound_cuts_the_largest);
    tcase_add_test(cases, half_close_counts_as_leaving);
    Suite *suite = suite_create("http");
    suite_add_tcase(suite, cases);
    return suite;
}
