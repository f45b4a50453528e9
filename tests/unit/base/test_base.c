#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/buffer.h"
#include "base/error.h"
#include "base/log.h"
#include "base/memory.h"
#include "tests/unit/suite.h"

/* Until the test's process ends, standard error goes to the returned descriptor. */
static int capture_stderr(void) {
    int capture = memfd_create("stderr", 0);
    ck_assert_int_eq(dup2(capture, STDERR_FILENO), STDERR_FILENO);
    return capture;
}

START_TEST(buffer_stays_terminated_through_every_change) {
    struct buffer buffer = {0};
    buffer_clear(&buffer);
    buffer_append(&buffer, NULL, 0);
    ck_assert_str_eq(buffer.data, "");
    buffer_append(&buffer, "a\0b", 3);
    buffer_format(&buffer, "%5000d", 7);
    ck_assert_uint_eq(buffer.length, 5003);
    ck_assert_mem_eq(buffer.data, "a\0b ", 4);
    buffer_consume(&buffer, 5001);
    ck_assert_str_eq(buffer.data, " 7");
    buffer_clear(&buffer);
    ck_assert_str_eq(buffer.data, "");
    ck_assert_uint_gt(buffer.capacity, 5003);
    buffer_free(&buffer);
    buffer_append_text(&buffer, "again");
    ck_assert_str_eq(buffer.data, "again");
    buffer_free(&buffer);
}
END_TEST

START_TEST(numbers_keep_every_digit) {
    struct buffer buffer = {0};
    static const struct {
        uint64_t number;
        int n_decimals;
    } CASES[] = {{0, 0}, {10, 0}, {7, 3}, {UINT64_MAX, 0}, {UINT64_MAX, 19}};
    for (size_t i = 0; i < COUNT_OF(CASES); i++) {
        buffer_append_number(&buffer, CASES[i].number, CASES[i].n_decimals);
        buffer_append_text(&buffer, " ");
    }
    ck_assert_str_eq(buffer.data, "0 10 0.007 18446744073709551615 1.8446744073709551615 ");
    buffer_free(&buffer);
}
END_TEST

START_TEST(consuming_more_than_a_buffer_holds_aborts) {
    capture_stderr();
    buffer_consume(&(struct buffer){0}, 1);
}
END_TEST

START_TEST(growing_keeps_items_and_doubles) {
    int *items = NULL;
    size_t capacity = 0;
    for (int i = 0; i < 1000; i++) {
        items = memory_grow(items, &capacity, i + 1, sizeof *items);
        items[i] = i;
    }
    int *copy = memory_copy(items, 1000, sizeof *items);
    ck_assert_uint_eq(capacity, 1024);
    ck_assert_int_eq(copy[15] + copy[999], 1014);
    free(copy);
    free(items);
}
END_TEST

START_TEST(empty_allocations_are_not_null) {
    size_t capacity = 0;
    /* Volatile, or the compiler would trust returns_nonnull and drop the check. */
    void *volatile results[] = {memory_new(0, 4), memory_resize(memory_new(1, 1), 0, 4),
                                memory_copy(NULL, 0, 4), memory_grow(NULL, &capacity, 0, 4)};
    for (size_t i = 0; i < COUNT_OF(results); i++) {
        ck_assert_ptr_nonnull(results[i]);
        free(results[i]);
    }
}
END_TEST

START_TEST(a_message_is_one_line_of_utf8) {
    struct error error;
    ck_assert(!error_set(&error, "bad %s", "a\r\nb\x1b[0m\xFF\"\\é"));
    ck_assert(!error_prefix(&error, "file %d", 2));
    ck_assert_str_eq(error.message, "file 2: bad a\\r\\nb\\u001b[0m\uFFFD\"\\é");
}
END_TEST

START_TEST(a_long_message_is_cut_between_characters) {
    struct buffer text = {0};
    buffer_append(&text, "xxx", _i);
    for (int i = 0; i < 1000; i++) {
        buffer_append_text(&text, "\U0001F600");
    }
    struct error error;
    error_set(&error, "%s", text.data);
    size_t length = strlen(error.message);
    ck_assert_uint_eq(length, ERROR_MESSAGE_BYTES - 4 + _i);
    ck_assert_mem_eq(error.message, text.data, length);
    buffer_free(&text);
}
END_TEST

START_TEST(text_cannot_forge_a_log_line) {
    int saved = dup(STDERR_FILENO);
    int capture = capture_stderr();
    log_warning("got %s", "x\nerror: forged\u2028");
    dup2(saved, STDERR_FILENO);
    char line[200] = "";
    ck_assert_int_gt(pread(capture, line, sizeof line - 1, 0), 0);
    ck_assert_str_eq(strchr(line, ' '), " warning: got x\\nerror: forged\\u2028\n");
}
END_TEST

Suite *test_suite(void) {
    Suite *suite = suite_create("base");
    TCase *cases = tcase_create("base");
    tcase_add_test(cases, buffer_stays_terminated_through_every_change);
    tcase_add_test(cases, numbers_keep_every_digit);
    tcase_add_test_raise_signal(cases, consuming_more_than_a_buffer_holds_aborts, SIGABRT);
    tcase_add_test(cases, growing_keeps_items_and_doubles);
    tcase_add_test(cases, empty_allocations_are_not_null);
    tcase_add_test(cases, a_message_is_one_line_of_utf8);
    tcase_add_loop_test(cases, a_long_message_is_cut_between_characters, 0, 4);
    tcase_add_test(cases, text_cannot_forge_a_log_line);
    suite_add_tcase(suite, cases);
    return suite;
}
