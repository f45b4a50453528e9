/* An input's parts are a tokenizer.json and a text to encode with it. Ids and ranges must be in
 * bounds, asking for ranges must not change the ids, and all that is decoded must be UTF-8. */
#include "tests/fuzz/harness.h"

static void check_decoding(const struct tokenizer *tokenizer, const struct encoding *encoding) {
    struct buffer text = {0};
    tokenizer_decode(tokenizer, encoding->ids, encoding->n_tokens, false, &text);
    REQUIRE(fuzz_is_utf8(text.data, text.length));
    buffer_free(&text);
    /* Backwards, the ids make broken characters. The last is one that the tokenizer lacks. */
    struct detokenizer detokenizer = {.tokenizer = tokenizer};
    for (size_t left = encoding->n_tokens + 1; left-- > 0;) {
        int32_t id = left > 0 ? encoding->ids[left - 1] : tokenizer_size(tokenizer);
        struct detokenized step =
            detokenizer_push(&detokenizer, id, tokenizer_is_special(tokenizer, id), left == 0);
        REQUIRE(fuzz_is_utf8(step.text.data, step.text.length));
        REQUIRE(fuzz_is_utf8(step.skipped.data, step.skipped.length));
    }
    detokenizer_free(&detokenizer);
}

static void check_encoding(const struct tokenizer *tokenizer, struct text_view text) {
    struct encode_options options = {.add_special_tokens = text.length % 2 == 0};
    struct encoding plain;
    struct encoding ranged;
    struct error error = {0};
    if (!tokenizer_encode(tokenizer, text.data, text.length, options, &plain, &error)) {
        fuzz_check_error(&error);
        return;
    }
    options.with_ranges = true;
    REQUIRE(tokenizer_encode(tokenizer, text.data, text.length, options, &ranged, &error));
    REQUIRE(ranged.n_tokens == plain.n_tokens);
    for (size_t i = 0; i < plain.n_tokens; i++) {
        struct token_range range = ranged.ranges[i];
        REQUIRE(plain.ids[i] >= 0 && plain.ids[i] < tokenizer_size(tokenizer));
        REQUIRE(plain.ids[i] == ranged.ids[i]);
        REQUIRE(range.start <= range.stop && range.stop <= text.length);
    }
    check_decoding(tokenizer, &plain);
    encoding_free(&plain);
    encoding_free(&ranged);
}

void fuzz_input(struct text_view input) {
    fuzz_write_file("tokenizer.json", fuzz_next_part(&input));
    struct error error = {0};
    struct tokenizer *tokenizer = tokenizer_open(fuzz_folder(), &error);
    if (tokenizer == NULL) {
        fuzz_check_error(&error);
        return;
    }
    if (fuzz_is_utf8(input.data, input.length)) {
        check_encoding(tokenizer, input);
    }
    tokenizer_close(tokenizer);
}
