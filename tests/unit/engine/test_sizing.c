#include <string.h>

#include "engine/schedule/sizing.h"
#include "tests/unit/suite.h"

#define GIB ((size_t)1 << 30)

enum {
    PAGE_BYTES = 4 << 20,
    PAGES_PER_GIB = 256,
};

static const struct model MODEL = {.max_context = 32768};
static struct step_limits limits;
static struct error error;

static int choose(struct engine_options options, bool is_host, struct memory_account memory) {
    return sizing_choose_limits(&MODEL, &options, is_host, &limits, &error)
               ? sizing_choose_pool(&options, is_host, memory, PAGE_BYTES, &limits, &error)
               : 0;
}

static int choose_on_card(struct engine_options options) {
    return choose(options, false, (struct memory_account){80 * GIB, 63 * GIB, 16 * GIB});
}

static void expect_refusal(struct engine_options options, const char *words) {
    ck_assert_int_eq(choose_on_card(options), 0);
    ck_assert_msg(strstr(error.message, words) != NULL, "%s", error.message);
}

START_TEST(the_pool_is_what_the_fraction_leaves) {
    ck_assert_int_eq(choose_on_card((struct engine_options){0}), (72 - 16) * PAGES_PER_GIB);
    ck_assert_int_eq(limits.max_spans, 256);
    ck_assert_int_eq(limits.max_rows, 4096);
    ck_assert_int_eq(limits.max_mixed_rows, 1024);
    ck_assert_int_eq(limits.max_logit_rows, 256);
    ck_assert_int_eq(limits.max_context, 32768);
    ck_assert_int_eq(choose_on_card((struct engine_options){.gpu_memory_fraction = 0.25}),
                     (20 - 16) * PAGES_PER_GIB);
}
END_TEST

START_TEST(a_default_context_is_no_more_than_the_card_could_hold) {
    /* 128 KiB a token, and weights that take 16 GiB. */
    static struct layer layers[32];
    struct model model = {.layers = layers, .n_layers = 32, .n_parameters = 8 * GIB};
    for (int i = 0; i < model.n_layers; i++) {
        layers[i].attention.heads = (struct heads){32, 8, 128};
    }
    limits.max_context = 1 << 20;
    sizing_bound_context(&model, &(struct engine_options){.max_context = 1 << 20}, 24 * GIB,
                         &limits);
    ck_assert_int_eq(limits.max_context, 1 << 20);
    sizing_bound_context(&model, &(struct engine_options){0}, 24 * GIB, &limits);
    ck_assert_int_eq(limits.max_context, 65536);
    /* In FP8, 65 KiB a token with the scales, and weights of 9 GiB. */
    model.n_fp8_parameters = 7 * GIB;
    limits.max_context = 1 << 20;
    sizing_bound_context(&model, &(struct engine_options){.has_fp8_cache = true}, 22 * GIB,
                         &limits);
    ck_assert_int_eq(limits.max_context, (1 << 20) / 5);
}
END_TEST

START_TEST(a_draft_is_priced_by_the_bytes_that_the_device_reads) {
    const struct model draft = {.n_parameters = 50, .weight_bytes = 200};
    const struct model model = {.n_parameters = 900, .n_fp8_parameters = 800, .weight_bytes = 1000};
    ck_assert_float_eq_tol(sizing_price_guesses(&model, &draft, true).draft_cost, 0.2, 1e-6);
    ck_assert_float_eq_tol(sizing_price_guesses(&model, &draft, false).draft_cost, 0.08 + 0.1,
                           1e-6);
}
END_TEST

START_TEST(the_pool_is_no_more_than_is_free_or_usable) {
    ck_assert_int_eq(choose_on_card((struct engine_options){.gpu_memory_fraction = 1}),
                     63 * PAGES_PER_GIB - PAGES_PER_GIB / 2);
    ck_assert_int_eq(choose_on_card((struct engine_options){.max_batch = 3, .max_context = 65}), 6);
    ck_assert_int_eq(limits.max_logit_rows, 64);
}
END_TEST

START_TEST(a_host_pool_is_modest) {
    struct engine_options options = {0};
    ck_assert_int_eq(choose(options, true, (struct memory_account){64 * GIB, 0, GIB}),
                     4 * PAGES_PER_GIB);
    ck_assert_int_eq(limits.max_spans, 64);
    ck_assert_int_eq(choose(options, true, (struct memory_account){2 * GIB, 0, GIB}),
                     PAGES_PER_GIB / 2);
    ck_assert_int_eq(choose(options, true, (struct memory_account){2 * GIB, 0, 3 * GIB}),
                     PAGES_PER_GIB / 8);
}
END_TEST

START_TEST(defaults_give_way_to_stated_options) {
    ck_assert_int_eq(choose_on_card((struct engine_options){.kv_tokens = 65}), 2);
    ck_assert_int_eq(limits.max_context, 128);
    ck_assert_int_gt(choose_on_card((struct engine_options){.max_step_tokens = 7}), 0);
    ck_assert_int_eq(limits.max_spans, 7);
    ck_assert_int_gt(choose_on_card((struct engine_options){.max_step_tokens = 2048}), 0);
    ck_assert_int_eq(limits.max_mixed_rows, 2048);
    ck_assert_int_gt(choose_on_card((struct engine_options){.max_batch = 5000}), 0);
    ck_assert_int_eq(limits.max_rows, 10000);
}
END_TEST

START_TEST(refusals_give_the_numbers) {
    expect_refusal((struct engine_options){.max_context = 32769},
                   "32769 is beyond the model's context of 32768");
    expect_refusal((struct engine_options){.max_context = 1}, "no room for an answer");
    expect_refusal((struct engine_options){.max_context = 129, .kv_tokens = 128},
                   "129 is beyond the KV cache's 128");
    expect_refusal((struct engine_options){.max_batch = 8, .max_step_tokens = 7},
                   "7 is below --max-batch 8");
    expect_refusal((struct engine_options){.kv_tokens = 1 << 20},
                   "64.00 GiB, and there is room for 62.50");
    expect_refusal((struct engine_options){.kv_tokens = INT64_MAX}, "there is room for");
    expect_refusal((struct engine_options){.gpu_memory_fraction = 0.1},
                   "0.1: no memory is left for the KV cache: weights and buffers take 16.00");
}
END_TEST

Suite *test_suite(void) {
    Suite *suite = suite_create("sizing");
    TCase *cases = tcase_create("sizing");
    tcase_add_test(cases, the_pool_is_what_the_fraction_leaves);
    tcase_add_test(cases, a_default_context_is_no_more_than_the_card_could_hold);
    tcase_add_test(cases, a_draft_is_priced_by_the_bytes_that_the_device_reads);
    tcase_add_test(cases, the_pool_is_no_more_than_is_free_or_usable);
    tcase_add_test(cases, a_host_pool_is_modest);
    tcase_add_test(cases, defaults_give_way_to_stated_options);
    tcase_add_test(cases, refusals_give_the_numbers);
    suite_add_tcase(suite, cases);
    return suite;
}
