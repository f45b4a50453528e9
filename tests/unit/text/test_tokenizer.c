/* The interface's promises. tests/text/test_tokenizer.py compares the results with a reference. */
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "tests/support/tiny_tokenizer.h"
#include "tests/unit/suite.h"
#include "text/tokenizer/byte_level.h"

static const struct encode_options EVERYTHING = {.add_special_tokens = true, .with_ranges = true};

START_TEST(test_ids_and_ranges) {
    static const char text[] = "on <t>  n\u0303\0 on";
    static const int32_t ids[] = {TINY_BOS, TINY_SPACE_ON, TINY_SPACE, TINY_TAG,
                                  0xC3,     0xB1,          0,          TINY_SPACE_ON};
    static const struct token_range ranges[] = {{0, 0}, {0, 2}, {2, 3},   {3, 8},
                                                {8, 9}, {8, 9}, {11, 12}, {12, 15}};
    struct tokenizer *tokenizer = tiny_tokenizer_open();
    struct encoding encoding;
    struct error error;
    ck_assert(tokenizer_encode(tokenizer, text, sizeof text - 1, EVERYTHING, &encoding, &error));
    ck_assert_uint_eq(encoding.n_tokens, COUNT_OF(ids));
    ck_assert_mem_eq(encoding.ids, ids, sizeof ids);
    ck_assert_mem_eq(encoding.ranges, ranges, sizeof ranges);
    encoding_free(&encoding);

    struct encode_options nothing = {0};
    ck_assert(tokenizer_encode(tokenizer, text, sizeof text - 1, nothing, &encoding, &error));
    ck_assert_uint_eq(encoding.n_tokens, COUNT_OF(ids) - 1);
    ck_assert_mem_eq(encoding.ids, ids + 1, sizeof ids - sizeof *ids);
    ck_assert_ptr_null(encoding.ranges);
    encoding_free(&encoding);
    tokenizer_close(tokenizer);
}
END_TEST

START_TEST(test_cancel) {
    struct tokenizer *tokenizer = tiny_tokenizer_open();
    atomic_bool cancel = false;
    struct encode_options options = {.cancel = &cancel};
    struct encoding encoding;
    struct error error;
    ck_assert(tokenizer_encode(tokenizer, "on on", 5, options, &encoding, &error));
    encoding_free(&encoding);
    cancel = true;
    ck_assert(!tokenizer_encode(tokenizer, "on on", 5, options, &encoding, &error));
    ck_assert_ptr_nonnull(strstr(error.message, "cancelled"));
    tokenizer_close(tokenizer);
}
END_TEST

START_TEST(test_bad_texts_are_refused) {
    struct tokenizer *tokenizer = tiny_tokenizer_open();
    struct encoding encoding;
    struct error error;
    ck_assert(!tokenizer_encode(tokenizer, "on\xE2\x82", 4, EVERYTHING, &encoding, &error));
    ck_assert_ptr_nonnull(strstr(error.message, "not valid UTF-8 at byte 2"));

    size_t n_bytes = TOKENIZER_MAX_TEXT_BYTES + 1;
    char *text = memory_new(n_bytes, 1);
    ck_assert(!tokenizer_encode(tokenizer, text, n_bytes, EVERYTHING, &encoding, &error));
    ck_assert_ptr_nonnull(strstr(error.message, "at most"));
    free(text);
    tokenizer_close(tokenizer);
}
END_TEST

START_TEST(test_ids_to_text) {
    static const int32_t ids[] = {TINY_BOS, TINY_SPACE_ON, -1, TINY_SIZE, TINY_SPACE_ON};
    struct tokenizer *tokenizer = tiny_tokenizer_open();
    struct buffer text = {0};
    tokenizer_decode(tokenizer, ids, COUNT_OF(ids), true, &text);
    ck_assert_str_eq(text.data, "on on");
    tokenizer_decode(tokenizer, ids, COUNT_OF(ids), false, &text);
    ck_assert_str_eq(text.data, "on on<s> on on");

    size_t n_bytes = 0;
    ck_assert_mem_eq(tokenizer_bytes(tokenizer, TINY_SPACE_ON, &n_bytes), " on", 3);
    ck_assert_uint_eq(n_bytes, 3);
    tokenizer_bytes(tokenizer, TINY_SIZE, &n_bytes);
    ck_assert_uint_eq(n_bytes, 0);
    ck_assert_int_eq(tokenizer_size(tokenizer), TINY_SIZE);
    ck_assert(tokenizer_is_special(tokenizer, TINY_EOS));
    ck_assert(!tokenizer_is_special(tokenizer, TINY_TAG));
    ck_assert(!tokenizer_is_special(tokenizer, -1));
    buffer_free(&text);
    tokenizer_close(tokenizer);
}
END_TEST

START_TEST(test_byte_level_alphabet) {
    char bytes[UINT8_MAX + 1];
    for (size_t i = 0; i < sizeof bytes; i++) {
        bytes[i] = (char)i;
    }
    struct buffer spelling = {0};
    struct buffer read = {0};
    byte_level_spell(bytes, sizeof bytes, &spelling);
    ck_assert(byte_level_read(spelling.data, spelling.length, &read));
    ck_assert(!byte_level_read("a b", 3, &read));
    ck_assert(!byte_level_read("\u0144", 2, &read));
    ck_assert_uint_eq(read.length, sizeof bytes);
    ck_assert_mem_eq(read.data, bytes, sizeof bytes);
    buffer_free(&spelling);
    buffer_free(&read);
}
END_TEST

START_TEST(test_missing_and_cut_files_are_named) {
    struct error error;
    ck_assert_ptr_null(tokenizer_open("/nonexistent", &error));
    ck_assert_ptr_nonnull(strstr(error.message, "/nonexistent/tokenizer.json"));

    struct buffer json = {0};
    tiny_tokenizer_json(&json);
    ck_assert_ptr_null(tokenizer_from_bytes(json.data, json.length / 2, &error));
    ck_assert_ptr_nonnull(strstr(error.message, "/tokenizer.json: "));
    buffer_free(&json);
}
END_TEST

static bool encodes_within_its_ids(const struct tokenizer *tokenizer) {
    static const char text[] = "<s>on <t> €";
    struct encoding encoding;
    struct error error;
    bool ok = tokenizer_encode(tokenizer, text, sizeof text - 1, EVERYTHING, &encoding, &error);
    for (size_t i = 0; i < encoding.n_tokens; i++) {
        ok = ok && encoding.ids[i] >= 0 && encoding.ids[i] < tokenizer_size(tokenizer);
    }
    encoding_free(&encoding);
    return ok;
}

START_TEST(test_damaged_files_work_or_are_refused) {
    struct buffer json = {0};
    tiny_tokenizer_json(&json);
    size_t n_places = (size_t)(strstr(json.data, "<0x02>") - json.data);
    size_t n_opened = 0;
    for (size_t at = 0; at < n_places; at++) {
        char original = json.data[at];
        json.data[at] = '7';
        struct error error;
        struct tokenizer *tokenizer = tokenizer_from_bytes(json.data, json.length, &error);
        ck_assert(tokenizer ? encodes_within_its_ids(tokenizer)
                            : strstr(error.message, "/tokenizer.json: ") != NULL);
        n_opened += tokenizer != NULL;
        tokenizer_close(tokenizer);
        json.data[at] = original;
    }
    ck_assert(n_opened > 0 && n_opened < n_places);
    buffer_free(&json);
}
END_TEST

Suite *test_suite(void) {
    Suite *suite = suite_create("tokenizer");
    TCase *cases = tcase_create("all");
    tcase_add_test(cases, test_ids_and_ranges);
    tcase_add_test(cases, test_cancel);
    tcase_add_test(cases, test_bad_texts_are_refused);
    tcase_add_test(cases, test_ids_to_text);
    tcase_add_test(cases, test_byte_level_alphabet);
    tcase_add_test(cases, test_missing_and_cut_files_are_named);
    tcase_add_test(cases, test_damaged_files_work_or_are_refused);
    suite_add_tcase(suite, cases);
    return suite;
}
