#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "base/json_writer.h"
#include "tests/unit/suite.h"

enum {
    PIECE_BYTES = 100,
    MAX_OVERSHOOT_BYTES = 8 << 10,
};

static struct buffer read_all(struct json_writer *json, size_t n_wanted) {
    struct buffer out = {0};
    while (!json_writer_read(json, n_wanted, &out)) {
    }
    json_writer_free(json);
    return out;
}

static void write_odd(struct json_writer *json, void *state, size_t index) {
    int *sum = state;
    *sum += (int)index;
    if (index % 2 == 1) {
        json_put_count(json, NULL, (uint64_t)*sum);
    }
}

static void write_row(struct json_writer *json, void *state, size_t index) {
    json_open_array(json, NULL);
    json_repeat(json, 2 * index, write_odd, state, sizeof(int));
    json_close_array(json);
    json_put_null(json, NULL);
}

START_TEST(document_does_not_depend_on_its_pieces) {
    struct json_writer json = {0};
    json_put_framing(&json, "data: ");
    json_open_object(&json, NULL);
    json_put_key(&json, "a\"\0", 3);
    json_put_bool(&json, NULL, true);
    json_open_array(&json, "rows");
    json_put_string(&json, NULL, "first");
    json_repeat(&json, 3, write_row, &(int){10}, sizeof(int));
    json_close_array(&json);
    json_put_string(&json, "none", NULL);
    json_close_object(&json);
    struct buffer out = read_all(&json, (size_t)_i);
    ck_assert_str_eq(out.data, "data: {\"a\\\"\\u0000\":true,\"rows\":[\"first\",[],null,[11],null,"
                               "[11,16],null],\"none\":null}");
    buffer_free(&out);
}

/* Whole and broken characters fall on every side of every cut. */
START_TEST(long_string_is_escaped_as_a_short_one) {
    static const char *const PARTS[] = {"a",      "\"", "\x01",     "é",    "€",
                                        "\u2028", "😀",  "\xF0\x9F", "\x80", "\x80\x80\x80\x80"};
    unsigned seed = (unsigned)_i;
    struct buffer text = {0};
    while (text.length < 20000) {
        buffer_append_text(&text, PARTS[(size_t)rand_r(&seed) % (sizeof(PARTS) / sizeof(*PARTS))]);
    }
    struct json_writer json = {0};
    struct buffer expected = {0};
    json_write_string(&expected, text.data, text.length);
    json_put_slice(&json, NULL, (struct json_slice){&text, 0, text.length});
    struct buffer out = read_all(&json, PIECE_BYTES);
    ck_assert(strcmp(out.data, expected.data) == 0);
    buffer_free(&out);
    buffer_free(&expected);
    buffer_free(&text);
}

static void write_copy(struct json_writer *json, void *state, size_t index) {
    (void)index;
    json_put_slice(json, NULL, *(struct json_slice *)state);
}

START_TEST(pieces_and_memory_stay_small) {
    struct buffer text = {0};
    for (int i = 0; i < 50000; i++) {
        buffer_append_text(&text, "\x01");
    }
    struct json_slice slice = {&text, 0, text.length};
    struct json_writer json = {0};
    json_open_array(&json, NULL);
    json_repeat(&json, 20, write_copy, &slice, sizeof(slice));
    json_close_array(&json);
    struct buffer piece = {0};
    size_t n_bytes = 0;
    for (bool is_done = false; !is_done; buffer_clear(&piece)) {
        is_done = json_writer_read(&json, PIECE_BYTES, &piece);
        n_bytes += piece.length;
        REQUIRE(piece.length < MAX_OVERSHOOT_BYTES && json_writer_count_bytes(&json) < 1024);
    }
    ck_assert_uint_eq(n_bytes, 20 * (6 * text.length + 3) + 1);
    json_writer_free(&json);
    buffer_free(&piece);
    buffer_free(&text);
}

START_TEST(floats_read_back) {
    unsigned seed = 1;
    for (int i = 0; i < 100000; i++) {
        float value = ldexpf((float)(rand_r(&seed) % (1 << 24)), rand_r(&seed) % 48 - 44);
        value = i % 2 == 0 ? value : -value;
        struct json_writer json = {0};
        json_put_float(&json, NULL, value);
        struct buffer out = read_all(&json, PIECE_BYTES);
        REQUIRE((float)strtod(out.data, NULL) == value && strpbrk(out.data, ".e") != NULL);
        buffer_free(&out);
    }
    struct json_writer json = {0};
    json_put_float(&json, NULL, -0.1F);
    json_put_float(&json, NULL, -9999);
    json_put_float(&json, NULL, 0);
    struct buffer out = read_all(&json, PIECE_BYTES);
    ck_assert_str_eq(out.data, "-0.1,-9999.0,0.0");
    buffer_free(&out);
}

Suite *test_suite(void) {
    TCase *cases = tcase_create("json_writer");
    tcase_add_loop_test(cases, document_does_not_depend_on_its_pieces, 1, 20);
    tcase_add_loop_test(cases, long_string_is_escaped_as_a_short_one, 0, 20);
    tcase_add_test(cases, pieces_and_memory_stay_small);
    tcase_add_test(cases, floats_read_back);
    Suite *suite = suite_create("json_writer");
    suite_add_tcase(suite, cases);
    return suite;
}
