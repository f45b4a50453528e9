#include <fcntl.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/log.h"
#include "base/memory.h"
#include "tests/unit/suite.h"

static const struct log_field FIELDS[] = {
    {.name = "word", .word = "a/b"},
    {.name = "zero"},
    {.name = "small", .number = 7, .n_decimals = 3},
    {.name = "large", .number = UINT64_MAX, .n_decimals = 3},
};

static const char *const SPELLINGS[] = {
    [LOG_TEXT] = "Z info: x\\n\\ word=a/b zero=0 small=0.007 large=18446744073709551.615\n",
    [LOG_JSON] = "Z\",\"level\":\"info\",\"message\":\"x\\n\\\\\",\"word\":\"a/b\",\"zero\":0,"
                 "\"small\":0.007,\"large\":18446744073709551.615}\n",
};

/* Until the test's process ends. */
static void redirect_stderr(int descriptor) {
    ck_assert_int_eq(dup2(descriptor, STDERR_FILENO), STDERR_FILENO);
}

START_TEST(fields_are_spelled_in_each_format) {
    int capture = memfd_create("stderr", 0);
    redirect_stderr(capture);
    log_set_format(_i);
    log_fields("x\n\\", FIELDS, COUNT_OF(FIELDS));
    char line[200] = "";
    ck_assert_int_gt(pread(capture, line, sizeof line - 1, 0), 0);
    ck_assert_str_eq(strchr(line, 'Z'), SPELLINGS[_i]);
}
END_TEST

/* The second round's pipe is one that another process has made non-blocking. */
START_TEST(a_stopped_reader_costs_lines_and_is_told_how_many) {
    int ends[2];
    ck_assert_int_eq(pipe(ends), 0);
    ck_assert_int_eq(fcntl(ends[1], F_SETFL, _i == 0 ? 0 : O_NONBLOCK), 0);
    redirect_stderr(ends[1]);
    log_start();
    char *filler = memory_format("%4000d", 0);
    uint64_t n_sent = 0;
    /* More than the write in progress and the queue can hold together. */
    for (; n_sent < 2200; n_sent++) {
        log_fields(filler, NULL, 0);
    }
    free(filler);
    log_error("the last");
    uint64_t n_dropped = log_count_dropped();
    ck_assert_uint_gt(n_dropped, 0);

    FILE *reader = fdopen(ends[0], "r");
    uint64_t n_read = 0;
    uint64_t n_told = 0;
    bool has_last = false;
    char line[5000];
    while (!has_last || n_told < n_dropped) {
        ck_assert_ptr_nonnull(fgets(line, sizeof line, reader));
        const char *notice = strstr(line, " warning: dropped ");
        n_told += notice != NULL ? strtoull(notice + strlen(" warning: dropped "), NULL, 10) : 0;
        n_read += strstr(line, " info: ") != NULL;
        has_last |= strstr(line, " error: the last\n") != NULL;
    }
    ck_assert_uint_eq(n_told, n_dropped);
    ck_assert_uint_eq(n_read + n_dropped, n_sent);
    (void)fclose(reader);
}
END_TEST

START_TEST(lines_that_a_full_disk_refuses_are_counted) {
    redirect_stderr(open("/dev/full", O_WRONLY));
    log_start();
    log_fields("one", NULL, 0);
    log_fields("two", NULL, 0);
    for (int n_tries = 0; n_tries < 20 && log_count_dropped() < 2; n_tries++) {
        log_flush();
    }
    ck_assert_uint_eq(log_count_dropped(), 2);
}
END_TEST

Suite *test_suite(void) {
    Suite *suite = suite_create("log");
    TCase *cases = tcase_create("log");
    tcase_add_loop_test(cases, fields_are_spelled_in_each_format, LOG_TEXT, LOG_JSON + 1);
    tcase_add_loop_test(cases, a_stopped_reader_costs_lines_and_is_told_how_many, 0, 2);
    tcase_add_test(cases, lines_that_a_full_disk_refuses_are_counted);
    suite_add_tcase(suite, cases);
    return suite;
}
