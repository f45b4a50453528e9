#include "kvcache/pages.h"
#include "tests/unit/suite.h"

START_TEST(reserves_all_or_nothing) {
    struct page_pool pool;
    struct page_table table = {0};
    page_pool_init(&pool, 40, 4);
    ck_assert(page_table_reserve(&table, &pool, 3));
    ck_assert(page_table_reserve(&table, &pool, 2));
    ck_assert(!page_table_reserve(&table, &pool, 41));
    ck_assert_int_eq(table.n_pages, 3);
    ck_assert_int_eq(pool.n_free, 37);
    ck_assert(page_table_reserve(&table, &pool, 40));
    for (int i = 0; i < 40; i++) {
        ck_assert_int_eq(table.pages[i], i);
    }
    page_table_release(&table, &pool);
    ck_assert_int_eq(table.n_pages, 0);
    ck_assert_int_eq(pool.n_free, 40);
    page_pool_free(&pool);
}
END_TEST

START_TEST(reuses_freed_pages_before_untouched_ones) {
    struct page_pool pool;
    struct page_table tables[3] = {0};
    page_pool_init(&pool, 100, 4);
    ck_assert(page_table_reserve(&tables[0], &pool, 2));
    ck_assert(page_table_reserve(&tables[1], &pool, 2));
    page_table_release(&tables[0], &pool);
    page_table_release(&tables[1], &pool);
    ck_assert(page_table_reserve(&tables[2], &pool, 5));
    const int32_t expected[] = {2, 3, 0, 1, 4};
    ck_assert_mem_eq(tables[2].pages, expected, sizeof(expected));
    page_table_release(&tables[2], &pool);
    page_pool_free(&pool);
}
END_TEST

Suite *test_suite(void) {
    Suite *suite = suite_create("pages");
    TCase *cases = tcase_create("pages");
    tcase_add_test(cases, reserves_all_or_nothing);
    tcase_add_test(cases, reuses_freed_pages_before_untouched_ones);
    suite_add_tcase(suite, cases);
    return suite;
}
