/* The limits of the HTTP layer that the real binary sets too high for a test to reach. */
#include <netinet/in.h>
#include <poll.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "server/http.h"
#include "server/listener.h"
#include "tests/unit/suite.h"

enum {
    TURN_MS = 5,
    TIMEOUT_SECONDS = 30,
};

struct rig {
    struct loop *loop;
    struct http *http;
    struct sockaddr_in address;
    struct exchange *held; /* the last request, which the test answers when it likes */
};

static void on_gone(void *context) {
    struct rig *rig = context;
    rig->held = NULL;
}

static void hold(void *context, struct exchange *exchange, const struct http_request *request) {
    (void)request;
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
    http_stop(rig->http);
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

START_TEST(late_body_is_dropped) {
    struct rig rig = {0};
    start(&rig, (struct http_options){.max_connections = 4, .max_upload_seconds = -1});
    int client =
        send_text(&rig, "POST / HTTP/1.1\r\nHost: localhost\r\nContent-Length: 2\r\n\r\n{}");
    ck_assert(!is_answered_not_closed(&rig, client));
    ck_assert_ptr_null(rig.held);
    stop(&rig);
}

START_TEST(connection_past_the_limit_is_closed_at_once) {
    struct rig rig = {0};
    start(&rig, (struct http_options){.max_connections = 1});
    int first = send_held_request(&rig);
    ck_assert(!is_answered_not_closed(&rig, send_text(&rig, "")));
    answer_held(&rig);
    ck_assert(is_answered_not_closed(&rig, first));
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
    tcase_set_timeout(cases, TIMEOUT_SECONDS);
    tcase_add_test(cases, late_body_is_dropped);
    tcase_add_test(cases, connection_past_the_limit_is_closed_at_once);
    tcase_add_test(cases, idle_limit_spares_a_client_that_waits_for_us);
    tcase_add_test(cases, half_close_counts_as_leaving);
    Suite *suite = suite_create("http");
    suite_add_tcase(suite, cases);
    return suite;
}
