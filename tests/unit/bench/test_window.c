#include "base/memory.h"
#include "bench/programs/load.h"
#include "tests/unit/suite.h"

#define STREAM(prompt, times)                                                                      \
    { .n_prompt = (prompt), .arrivals = (times), .n_tokens = COUNT_OF(times) }

START_TEST(only_steps_beside_all_other_streams_count) {
    double early[] = {0, 0.5, 1, 2, 3, 4};
    double late[] = {1, 2, 3, 4, 4.5, 5};
    struct record records[] = {STREAM(100, early), STREAM(200, late)};
    struct window window;
    ck_assert(load_find_window(records, 2, &window));
    ck_assert_int_eq(window.n_steps, 3);
    ck_assert_double_eq(window.seconds, 3);
    ck_assert_double_eq(window.tokens_per_s, 2);
    ck_assert_double_eq(window.mean_context, (103 + 104 + 105 + 201 + 202 + 203) / 6.0);
}
END_TEST

START_TEST(merged_tokens_count_except_those_of_the_first_read) {
    double arrivals[] = {1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3};
    struct record record = STREAM(100, arrivals);
    struct window window;
    ck_assert(load_find_window(&record, 1, &window));
    ck_assert_int_eq(window.n_steps, 8);
    ck_assert_double_eq(window.tokens_per_s, 4);
    ck_assert_double_eq(window.mean_context, (103 + 110) / 2.0);
}
END_TEST

START_TEST(a_step_across_an_edge_does_not_bend_the_rate) {
    double first[] = {0, 1, 2, 3};
    double second[] = {0.5, 1.5, 2.5, 3.5};
    struct record records[] = {STREAM(1, first), STREAM(1, second)};
    struct window window;
    ck_assert(load_find_window(records, 2, &window));
    ck_assert_double_eq(window.tokens_per_s, 2);
}
END_TEST

START_TEST(each_stream_needs_two_reads_in_the_window) {
    double steady[] = {0, 1, 2, 3};
    double others[][3] = {{4, 5, 6}, {1, 1, 1}, {-1, 1.5, 4}, {-1, -1, 4}, {1.5, 1.5, 4}};
    for (size_t i = 0; i < COUNT_OF(others); i++) {
        struct record records[] = {STREAM(1, steady), STREAM(1, others[i])};
        struct window window;
        ck_assert_msg(!load_find_window(records, 2, &window), "case %zu", i);
    }
}
END_TEST

Suite *test_suite(void) {
    Suite *suite = suite_create("window");
    TCase *tests = tcase_create("window");
    tcase_add_test(tests, only_steps_beside_all_other_streams_count);
    tcase_add_test(tests, merged_tokens_count_except_those_of_the_first_read);
    tcase_add_test(tests, a_step_across_an_edge_does_not_bend_the_rate);
    tcase_add_test(tests, each_stream_needs_two_reads_in_the_window);
    suite_add_tcase(suite, tests);
    return suite;
}
