/* The limits of the HTTP layer that the real binary sets too high for a test to reach. */
#include <netinet/in.h>
#include <poll.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "server/api/tgi/tgi.h"
#include "server/http/http.h"
#include "server/http/listener.h"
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
    struct buffer json = {0};
    buffer_append_text(&json, "{}");
    http_reply(rig->held, HTTP_OK, (struct http_header){0}, &json);
}

static void answer_at_length(struct rig *rig, size_t n_bytes, bool is_stream) {
    char event[EVENT_BYTES];
    memset(event, 'x', sizeof(event));
    memset(event + sizeof(event) - 2, '\n', 2);
    struct buffer text = {0};
    while (text.length < n_bytes) {
        buffer_append(&text, event, sizeof(event));
    }
    if (is_stream) {
        http_stream_begin(rig->held);
        http_stream_write(rig->held, text.data, text.length);
        buffer_free(&text);
    } else {
        http_reply(rig->held, HTTP_OK, (struct http_header){0}, &text);
    }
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
    tcase_add_test(cases, half_close_counts_as_leaving);
    Suite *suite = suite_create("http");
    suite_add_tcase(suite, cases);
    return suite;
}
