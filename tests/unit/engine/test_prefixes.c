#include "engine/run/prefixes.h"

#include "base/memory.h"
#include "tests/unit/suite.h"

enum {
    MAX_PAGES = 4,
    MAX_ENTRIES = 8,
};

struct sketch {
    int32_t pages[MAX_PAGES];
    int position;
    int n_rows;
};

static struct shared_prefix found[MAX_ENTRIES];

static bool find(struct sketch *sketches, int count, bool by_row, struct sharing_rule rule) {
    struct page_table tables[MAX_ENTRIES] = {0};
    struct step_span spans[MAX_ENTRIES];
    for (int i = 0; i < count; i++) {
        tables[i].groups[1].pages = sketches[i].pages;
        spans[i] = (struct step_span){
            .position = sketches[i].position, .n_rows = sketches[i].n_rows, .table = &tables[i]};
    }
    return prefixes_find(&(struct step){.spans = spans, .n_spans = count}, 1, by_row, rule, found);
}

static void expect(const struct shared_prefix *wanted, int count) {
    for (int i = 0; i < count; i++) {
        ck_assert_int_eq(found[i].span, wanted[i].span);
        ck_assert_int_eq(found[i].n_keys, wanted[i].n_keys);
    }
}

START_TEST(a_tree_of_prefixes_lies_together_without_the_prompts) {
    struct sketch sketches[] = {
        {{5, 6, 9, 20}, 200, 1}, {{5, 6, 9, 21}, 200, 30}, {{2, 3, 4, 22}, 200, 1},
        {{5, 6, 7, 23}, 200, 1}, {{5, 6, 9, 24}, 191, 1},  {{5, 8, 10, 25}, 130, 1},
    };
    static const struct shared_prefix wanted[] = {{2, 0},   {3, 0},  {0, 128},
                                                  {4, 128}, {5, 64}, {1, 0}};
    ck_assert(find(sketches, COUNT_OF(sketches), false, (struct sharing_rule){64, 1}));
    expect(wanted, COUNT_OF(wanted));
}
END_TEST

START_TEST(the_rows_of_a_span_share_all_before_it) {
    struct sketch sketches[] = {{{7, 8, 9}, 150, 3}, {{1, 2}, 70, 1}};
    static const struct shared_prefix wanted[] = {{3, 0}, {0, 0}, {1, 150}, {2, 150}};
    ck_assert(find(sketches, COUNT_OF(sketches), true, (struct sharing_rule){64, 1}));
    expect(wanted, COUNT_OF(wanted));
}
END_TEST

START_TEST(a_small_saving_is_none) {
    struct sketch pair[] = {{{1, 2, 3}, 130, 1}, {{1, 2, 4}, 130, 1}};
    ck_assert(find(pair, 2, true, (struct sharing_rule){128, 128}));
    ck_assert(!find(pair, 2, true, (struct sharing_rule){128, 129}));
    ck_assert(!find(pair, 2, true, (struct sharing_rule){256, 1}));
    struct sketch mostly_apart[] = {{{1, 2, 3, 4}, 200, 1}, {{1, 5, 6, 7}, 200, 1}};
    ck_assert(!find(mostly_apart, 2, true, (struct sharing_rule){64, 1}));
}
END_TEST

Suite *test_suite(void) {
    Suite *suite = suite_create("prefixes");
    TCase *cases = tcase_create("prefixes");
    tcase_add_test(cases, a_tree_of_prefixes_lies_together_without_the_prompts);
    tcase_add_test(cases, the_rows_of_a_span_share_all_before_it);
    tcase_add_test(cases, a_small_saving_is_none);
    suite_add_tcase(suite, cases);
    return suite;
}
