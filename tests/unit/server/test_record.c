#include <string.h>

#include "base/memory.h"
#include "server/observe/record.h"
#include "tests/unit/suite.h"

START_TEST(times_fall_into_their_buckets) {
    struct metrics metrics = {0};
    struct record record = record_begin(&metrics);
    record.arrived_seconds = 1000;
    double first = 0;
    double second = 0;
    record_token(&record, 1100, &first);
    record_token(&record, 1100.0012, &first);
    record_token(&record, 1101, &second); /* another choice's first: neither a gap nor the first */
    record_token(&record, 1102, &second);
    record_token(&record, 2102, &second);

    struct buffer out = {0};
    metrics_write(&metrics, "1", NULL, NULL, &out);
    const char *const lines[] = {
        "\ngannet_generated_tokens_total 5\n",
        "\ngannet_first_token_seconds_bucket{le=\"80\"} 0\n",
        "\ngannet_first_token_seconds_bucket{le=\"160\"} 1\n",
        "\ngannet_first_token_seconds_sum 100.000000\n",
        "\ngannet_between_tokens_seconds_bucket{le=\"0.001\"} 0\n",
        "\ngannet_between_tokens_seconds_bucket{le=\"0.0015\"} 1\n",
        "\ngannet_between_tokens_seconds_bucket{le=\"0.5\"} 1\n",
        "\ngannet_between_tokens_seconds_bucket{le=\"1\"} 2\n",
        "\ngannet_between_tokens_seconds_bucket{le=\"640\"} 2\n",
        "\ngannet_between_tokens_seconds_bucket{le=\"+Inf\"} 3\n",
        "\ngannet_between_tokens_seconds_sum 1001.001200\n",
        "\ngannet_between_tokens_seconds_count 3\n",
    };
    for (size_t i = 0; i < COUNT_OF(lines); i++) {
        ck_assert_msg(strstr(out.data, lines[i]) != NULL, "missing:%s", lines[i]);
    }
    ck_assert_ptr_null(strstr(out.data, "vllm:"));
    buffer_free(&out);
}
END_TEST

Suite *test_suite(void) {
    Suite *suite = suite_create("record");
    TCase *cases = tcase_create("record");
    tcase_add_test(cases, times_fall_into_their_buckets);
    suite_add_tcase(suite, cases);
    return suite;
}
