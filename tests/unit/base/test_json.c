#include <float.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/json.h"
#include "base/memory.h"
#include "tests/unit/suite.h"

#define ASSERT_SAYS(error, part) ck_assert_msg(strstr((error).message, part), "%s", (error).message)

static const struct json_limits limits = {.max_depth = 3, .max_values = 12};

static cJSON *parsed(const char *text) {
    struct error error = {0};
    cJSON *tree = json_parse(text, strlen(text), limits, &error);
    ck_assert_msg(tree, "%s", error.message);
    return tree;
}

static const char *const refusals[][2] = {
    {"", "empty"},
    {" \n", "ends too early"},
    {"{\"a\": [1", "ends too early"},
    {"\"abc", "ends too early"},
    {"{} x", "column 4: text follows"},
    {"{}{}", "text follows"},
    {"{\r\n \"é\": x}", "line 2, column 7: unexpected 'x'"},
    {"[\"\\u0000\" 1]", "line 1, column 11: a key, colon"},
    {"{\"a\" 1}", "missing or misplaced"},
    {"[1}", "missing or misplaced"},
    {"]", "missing or misplaced"},
    {"[1,]", "trailing comma"},
    {"{'a': 1}", "double quotes"},
    {"{“a”: 1}", "double quotes"},
    {"[1 // one\n]", "comments"},
    {"[\x01 1]", "U+0001"},
    {"[\u00A01]", "U+00A0"},
    {"\"a\nb\"", "must be escaped"},
    {"\"\\u12G4\"", "bad escape"},
    {"\"\\u12", "bad escape"},
    {"\"\\x41\"", "bad escape"},
    {"\"\\", "bad escape"},
    {"\"caf\xE9\"", "column 5: the text is not UTF-8"},
    {"\"\xC0\x80\"", "not UTF-8"},
    {"\"\xED\xA0\x80\"", "not UTF-8"},
    {"\"\xF4\x90\x80\x80\"", "not UTF-8"},
    {"\"\xFF\xFF\xFF\xFF\xFF\xFF\"", "not UTF-8"},
    {"\"\xE2\x82", "not UTF-8"},
    {"\xFF\xFE{", "UTF-16"},
    {"01", "malformed number"},
    {"1.", "malformed number"},
    {"-.5", "malformed number"},
    {"1e+", "malformed number"},
    {"NaN", "NaN and Infinity"},
    {"0.00000000000000000000000000000000000000000000000000000000000001", "63 characters"},
    {"[[[[]]]]", "more than 3 deep"},
    {"[1,2,3,4,5,6,7,8,9,10,11,12]", "more than 12 values"},
};

START_TEST(bad_text_is_refused_with_its_cause) {
    for (size_t i = 0; i < COUNT_OF(refusals); i++) {
        /* With no NUL after it, so that ASan sees any read past the end. */
        size_t n_bytes = strlen(refusals[i][0]);
        char *text = memory_copy(refusals[i][0], n_bytes, 1);
        struct error error;
        ck_assert_msg(!json_parse(text, n_bytes, limits, &error), "%s", refusals[i][0]);
        ASSERT_SAYS(error, refusals[i][1]);
        free(text);
    }
}
END_TEST

START_TEST(a_raw_nul_does_not_end_the_text) {
    struct error error;
    ck_assert_ptr_null(json_parse("{}\0x", 4, limits, &error));
    ASSERT_SAYS(error, "text follows");
    ck_assert_ptr_null(json_parse("{\0}\0", 4, limits, &error));
    ASSERT_SAYS(error, "UTF-16");
}
END_TEST

START_TEST(limits_count_values_but_not_keys_or_brackets_in_strings) {
    cJSON *tree =
        parsed("\uFEFF {\"a\": [[\"[[[\\\"\"]], \"b\": [1,2,3,4,5], \"c\": 1, \"d\": 2}\r\n");
    ck_assert_int_eq(cJSON_GetArraySize(tree), 4);
    cJSON_Delete(tree);
}
END_TEST

START_TEST(lookup_is_exact_and_takes_the_last_of_a_repeated_key) {
    cJSON *tree =
        parsed("{\"A\": 1, \"b\": 2, \"b\": 3, \"c\": 4, \"c\": null, \"d\\u0000\": [5]}");
    ck_assert_ptr_null(json_get(tree, "a"));
    ck_assert_int_eq(json_get(tree, "b")->valueint, 3);
    ck_assert_ptr_null(json_get(tree, "c"));
    ck_assert_ptr_null(json_get(tree, "d"));
    ck_assert_ptr_null(json_get(cJSON_GetArrayItem(tree, 5), "a"));
    ck_assert_ptr_null(json_get(NULL, "a"));
    cJSON_Delete(tree);
}
END_TEST

START_TEST(strings_and_keys_keep_nul) {
    cJSON *tree = parsed("{\"k\\u0000y\": \"\\u0000\\u0000a\\\\u0000\\ud83d\\uDE00\\u00ff\"}");
    const char expected[] = "k\0y\0\0a\\u0000\U0001F600ÿ";
    struct buffer text = {0};
    struct error error;
    json_key(tree->child, &text);
    ck_assert(json_text(tree->child, &text, &error));
    ck_assert_uint_eq(text.length, sizeof expected - 1);
    ck_assert_mem_eq(text.data, expected, sizeof expected);
    const char *string;
    ck_assert(!json_string(tree->child, &string, &error));
    ASSERT_SAYS(error, "U+0000");
    buffer_free(&text);
    cJSON_Delete(tree);
}
END_TEST

START_TEST(integers_keep_64_bits) {
    cJSON *tree =
        parsed("[0, 8.0, 9007199254740993, 18446744073709551615, 9007199254740993.0, 1e19]");
    const uint64_t expected[] = {
        0, 8, 9007199254740993, UINT64_MAX, 9007199254740993, 10000000000000000000U};
    for (size_t i = 0; i < COUNT_OF(expected); i++) {
        uint64_t number = 1;
        ck_assert(json_uint64(cJSON_GetArrayItem(tree, (int)i), &number, &(struct error){0}));
        ck_assert_uint_eq(number, expected[i]);
    }
    cJSON_Delete(tree);
}
END_TEST

START_TEST(what_is_no_64_bit_integer_is_refused) {
    cJSON *tree =
        parsed("[-1, 0.5, 18446744073709551616, 9007199254740993.5, 1e99999, \"1\", null]");
    for (const cJSON *item = tree->child; item; item = item->next) {
        struct error error;
        ck_assert(!json_uint64(item, &(uint64_t){0}, &error));
        ASSERT_SAYS(error, "an item must be an integer from 0 to 18446744073709551615");
    }
    cJSON_Delete(tree);
}
END_TEST

START_TEST(typed_reads_name_the_key_and_leave_defaults) {
    cJSON *tree =
        parsed("{\"n\": 8.0, \"half\": 0.5, \"huge\": 1e999, \"on\": true, \"s\": \"8\"}");
    struct error error;
    int integer = 3;
    double number = 0;
    bool flag = false;
    const char *string = NULL;
    ck_assert(json_int(json_get(tree, "absent"), 0, 9, &integer, &error) && integer == 3);
    ck_assert(json_int(json_get(tree, "n"), 8, 8, &integer, &error) && integer == 8);
    ck_assert(json_double(json_get(tree, "half"), 0, 1, &number, &error) && number == 0.5);
    ck_assert(json_bool(json_get(tree, "on"), &flag, &error) && flag);
    ck_assert(json_string(json_get(tree, "s"), &string, &error) && strcmp(string, "8") == 0);
    ck_assert(!json_int(json_get(tree, "n"), 0, 7, &integer, &error));
    ck_assert_str_eq(error.message, "`n` must be an integer from 0 to 7, not 8.0");
    ck_assert(!json_int(json_get(tree, "half"), 0, 9, &integer, &error));
    ck_assert(!json_int(json_get(tree, "s"), 0, 9, &integer, &error));
    ASSERT_SAYS(error, "not a string");
    ck_assert(!json_double(json_get(tree, "huge"), 0, INFINITY, &number, &error));
    ASSERT_SAYS(error, "not 1e999");
    ck_assert(!json_bool(json_get(tree, "n"), &flag, &error));
    ck_assert(!json_string(json_get(tree, "on"), &string, &error));
    ck_assert_str_eq(error.message, "`on` must be a string, not true");
    cJSON_Delete(tree);
}
END_TEST

START_TEST(damaged_text_parses_or_fails_with_a_message) {
    const char whole[] = "{\"a\\u0000\":[1e20,-0.5,true,null,\"\\ud83d\\ude00é\"],\"b\":{\"c\":1}}";
    unsigned seed = 1;
    int n_parsed = 0;
    int n_explained = 0;
    for (int round = 0; round < 20000; round++) {
        char text[sizeof whole - 1];
        memcpy(text, whole, sizeof text);
        for (int i = 0; i < 2; i++) {
            text[rand_r(&seed) % sizeof text] = whole[rand_r(&seed) % sizeof whole];
        }
        struct error error = {0};
        cJSON *tree = json_parse(text, sizeof text, limits, &error);
        n_parsed += tree != NULL;
        n_explained += strstr(error.message, "invalid JSON") != NULL;
        cJSON_Delete(tree);
    }
    ck_assert_int_gt(n_parsed, 0);
    ck_assert_int_eq(n_parsed + n_explained, 20000);
}
END_TEST

START_TEST(file_errors_start_with_the_path) {
    char path[] = "/tmp/gannet-json-XXXXXX";
    int file = mkstemp(path);
    struct error error;
    ck_assert_int_eq(pwrite(file, "{\"a\":1}", 7, 0), 7);
    cJSON *tree = json_read_file(path, &error);
    ck_assert_ptr_nonnull(json_get(tree, "a"));
    cJSON_Delete(tree);
    ck_assert_int_eq(pwrite(file, "[\"a\",1]", 7, 0), 7);
    ck_assert_ptr_null(json_read_file(path, &error));
    ck_assert_ptr_eq(strstr(error.message, path), error.message);
    ASSERT_SAYS(error, "must be a JSON object");
    close(file);
    unlink(path);
    ck_assert_ptr_null(json_read_file(path, &error));
    ASSERT_SAYS(error, "No such file");
    ck_assert_ptr_null(json_read_file("/tmp", &error));
    ck_assert_str_eq(error.message, "/tmp: Is a directory");
}
END_TEST

static cJSON *read_as_file(const char *text, struct error *error) {
    char path[] = "/tmp/gannet-json-XXXXXX";
    int file = mkstemp(path);
    ck_assert_int_eq(write(file, text, strlen(text)), strlen(text));
    close(file);
    cJSON *tree = json_read_file(path, error);
    unlink(path);
    return tree;
}

START_TEST(a_file_may_hold_what_python_writes) {
    struct error error;
    cJSON *tree = read_as_file("{\"a\":NaN,\"b\":Infinity,\"c\":-Infinity,\"d\":1.0}", &error);
    ck_assert_double_nan(json_get(tree, "a")->valuedouble);
    ck_assert(json_get(tree, "b")->valuedouble == INFINITY);
    ck_assert(json_get(tree, "c")->valuedouble == -INFINITY);
    ck_assert_str_eq(json_get(tree, "d")->valuestring, "1.0");
    double number = 0;
    uint64_t integer = 0;
    ck_assert(!json_uint64(json_get(tree, "a"), &integer, &error));
    ck_assert(!json_double(json_get(tree, "b"), 0, INFINITY, &number, &error));
    ASSERT_SAYS(error, "not Infinity");
    ck_assert_str_eq(error.param, "b");
    cJSON_Delete(tree);
    ck_assert_ptr_null(read_as_file("{\"a\":1NaN}", &error));
    ck_assert_ptr_null(read_as_file("{\"a\":NaN1}", &error));
    ck_assert_ptr_null(read_as_file("{NaN:1}", &error));
}
END_TEST

START_TEST(a_lone_surrogate_is_a_replacement_character) {
    cJSON *tree = parsed("\"\\ude00\\ud83d\\ud83d\\ude00\\ud83d\\u0041\\ud83d\"");
    ck_assert_str_eq(tree->valuestring, "\uFFFD\uFFFD\U0001F600\uFFFDA\uFFFD");
    cJSON_Delete(tree);
}
END_TEST

START_TEST(written_strings_are_strict_json_on_one_line) {
    const char text[] = "a\0\"\\\n\x7F\u2028é\xFF\xE2";
    struct buffer out = {0};
    json_write_string(&out, text, sizeof text - 1);
    ck_assert_str_eq(out.data, "\"a\\u0000\\\"\\\\\\n\\u007f\\u2028é\uFFFD\uFFFD\"");
    buffer_free(&out);
}
END_TEST

START_TEST(written_floats_are_short_and_read_back) {
    const float values[] = {1, -0.0F, 0.1F, -1.2345678F, 16777216, FLT_MAX, 1e-30F};
    struct buffer out = {0};
    for (size_t i = 0; i < COUNT_OF(values); i++) {
        size_t start = out.length;
        json_write_float(&out, values[i]);
        ck_assert_float_eq(strtof(out.data + start, NULL), values[i]);
        buffer_append_text(&out, " ");
    }
    ck_assert_str_eq(out.data, "1.0 -0.0 0.1 -1.2345678 16777216.0 3.4028235e+38 1e-30 ");
    buffer_free(&out);
}
END_TEST

/* An allocator for cJSON that, the first time, runs a whole parse of its own. */
static void *allocate_after_a_parse(size_t n_bytes) {
    cJSON_InitHooks(NULL);
    cJSON_Delete(parsed("[2]"));
    return malloc(n_bytes);
}

/* A lock around the parse would let one large body stall the thread that serves every stream. */
START_TEST(a_parse_does_not_wait_for_another) {
    cJSON_InitHooks(&(cJSON_Hooks){.malloc_fn = allocate_after_a_parse, .free_fn = free});
    cJSON *tree = parsed("[1]");
    ck_assert_int_eq(tree->child->valueint, 1);
    cJSON_Delete(tree);
}
END_TEST

Suite *test_suite(void) {
    Suite *suite = suite_create("json");
    TCase *cases = tcase_create("json");
    tcase_add_test(cases, bad_text_is_refused_with_its_cause);
    tcase_add_test(cases, a_raw_nul_does_not_end_the_text);
    tcase_add_test(cases, limits_count_values_but_not_keys_or_brackets_in_strings);
    tcase_add_test(cases, lookup_is_exact_and_takes_the_last_of_a_repeated_key);
    tcase_add_test(cases, strings_and_keys_keep_nul);
    tcase_add_test(cases, integers_keep_64_bits);
    tcase_add_test(cases, what_is_no_64_bit_integer_is_refused);
    tcase_add_test(cases, typed_reads_name_the_key_and_leave_defaults);
    tcase_add_test(cases, damaged_text_parses_or_fails_with_a_message);
    tcase_add_test(cases, a_parse_does_not_wait_for_another);
    tcase_add_test(cases, file_errors_start_with_the_path);
    tcase_add_test(cases, a_file_may_hold_what_python_writes);
    tcase_add_test(cases, a_lone_surrogate_is_a_replacement_character);
    tcase_add_test(cases, written_strings_are_strict_json_on_one_line);
    tcase_add_test(cases, written_floats_are_short_and_read_back);
    suite_add_tcase(suite, cases);
    return suite;
}
