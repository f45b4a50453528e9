/* The prefill share on a made-up device, whose step takes a fixed time and a time for each row. */
#include "base/memory.h"
#include "engine/schedule/prefill_share.h"
#include "tests/unit/suite.h"

enum {
    MIN_ROWS = 100,
    MAX_ROWS = 4000,
    N_DECODES = 8,
    SETTLING_STEPS = 30,
};

struct costs {
    double decode_seconds;
    double row_seconds;
};

static struct prefill_share share;

static void set_up(void) {
    prefill_share_init(&share,
                       &(struct step_limits){.max_rows = MAX_ROWS, .min_prefill_share = MIN_ROWS});
}

static void note(int n_decode_rows, int n_prefill_rows, double seconds) {
    struct step step = {.n_rows = n_decode_rows + n_prefill_rows, .n_decode_rows = n_decode_rows};
    prefill_share_note(&share, &step, seconds);
}

static void run(struct costs costs, int n_prefill_rows) {
    note(N_DECODES, n_prefill_rows, costs.decode_seconds + n_prefill_rows * costs.row_seconds);
}

/* Each step is planned `lag` steps before the previous one's time is known. */
static int settle(struct costs costs, int lag) {
    run(costs, 0);
    run(costs, 0);
    int n_planned = share.n_rows;
    for (int i = 0; i < SETTLING_STEPS * (1 + lag); i++) {
        int n_rows = lag > 0 ? n_planned : share.n_rows;
        n_planned = share.n_rows;
        run(costs, n_rows);
    }
    return share.n_rows;
}

static const struct {
    struct costs costs;
    int n_rows;
} DEVICES[] = {
    {{0.005, 20e-6}, 1000},    /* 25 ms in all */
    {{0.100, 1e-3}, 200},      /* three decode steps in all */
    {{0.001, 1e-6}, MAX_ROWS}, /* 24,000 would fit */
    {{0.010, 1e-3}, MIN_ROWS}, /* 20 would fit */
};
enum {
    N_DEVICES = sizeof DEVICES / sizeof *DEVICES
};

START_TEST(only_a_large_share_is_cut_to_whole_tiles) {
    static const int cases[][3] = {
        {100, 8, 108}, {1023, 8, 1031}, {1024, 16, 1024}, {1024, 128, 1152}, {3995, 8, MAX_ROWS}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        share.n_rows = cases[i][0];
        ck_assert_int_eq(prefill_share_count_rows(&share, cases[i][1]), cases[i][2]);
    }
}
END_TEST

START_TEST(settles_on_the_rows_that_fit_from_any_other_share) {
    int lag = _i / N_DEVICES;
    for (int before = 0; before < N_DEVICES; before++) {
        settle(DEVICES[before].costs, lag);
        ck_assert_double_eq_tol(settle(DEVICES[_i % N_DEVICES].costs, lag),
                                DEVICES[_i % N_DEVICES].n_rows, 3);
    }
}
END_TEST

START_TEST(short_prompts_and_lone_prefills_leave_it_alone) {
    int n_rows = settle(DEVICES[0].costs, 0);
    run(DEVICES[0].costs, 3);
    note(N_DECODES, 3, 1);
    note(0, MAX_ROWS, 1);
    note(0, MAX_ROWS, 1e-3);
    ck_assert_int_eq(share.n_rows, n_rows);
}
END_TEST

START_TEST(one_slow_decode_step_does_not_raise_it) {
    int n_rows = settle(DEVICES[0].costs, 0);
    note(N_DECODES, 0, 1);
    run(DEVICES[0].costs, n_rows);
    ck_assert_int_eq(share.n_rows, n_rows);
}
END_TEST

START_TEST(the_time_of_a_larger_batch_does_not_raise_it) {
    int n_rows = settle(DEVICES[0].costs, 0);
    note(10 * N_DECODES, 0, 0.030);
    note(10 * N_DECODES, 0, 0.030);
    run(DEVICES[0].costs, n_rows);
    ck_assert_int_eq(share.n_rows, n_rows);
}
END_TEST

START_TEST(a_step_that_seems_to_take_no_time_raises_it_by_a_quarter) {
    note(N_DECODES, MIN_ROWS, 0);
    ck_assert_int_eq(share.n_rows, MIN_ROWS * 5 / 4);
}
END_TEST

Suite *test_suite(void) {
    Suite *suite = suite_create("prefill_share");
    TCase *cases = tcase_create("prefill_share");
    tcase_add_checked_fixture(cases, set_up, NULL);
    tcase_add_test(cases, only_a_large_share_is_cut_to_whole_tiles);
    tcase_add_loop_test(cases, settles_on_the_rows_that_fit_from_any_other_share, 0, 2 * N_DEVICES);
    tcase_add_test(cases, short_prompts_and_lone_prefills_leave_it_alone);
    tcase_add_test(cases, one_slow_decode_step_does_not_raise_it);
    tcase_add_test(cases, the_time_of_a_larger_batch_does_not_raise_it);
    tcase_add_test(cases, a_step_that_seems_to_take_no_time_raises_it_by_a_quarter);
    suite_add_tcase(suite, cases);
    return suite;
}
