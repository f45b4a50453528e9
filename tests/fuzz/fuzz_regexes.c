/* An input is a pattern, read both as a request's own and as a schema's. Every whole text must be
 * UTF-8, and in the second case fit between the quotes of a JSON string. */
#include "tests/fuzz/harness.h"
#include "tests/fuzz/walk.h"
#include "text/grammar/regex/regex.h"

static void check_plain(const char *text, size_t n_bytes) {
    REQUIRE(fuzz_is_utf8(text, n_bytes));
}

static void check_in_string(const char *text, size_t n_bytes) {
    struct buffer quoted = {0};
    buffer_append_text(&quoted, "\"");
    buffer_append(&quoted, text, n_bytes);
    buffer_append_text(&quoted, "\"");
    fuzz_check_json(quoted.data, quoted.length);
    buffer_free(&quoted);
}

static void try_pattern(struct text_view pattern, struct regex_options options) {
    struct rules *rules = rules_new();
    struct error error = {0};
    term start;
    if (regex_read(rules, pattern.data, pattern.length, options, &start, &error)) {
        walk_rules(rules, start, fuzz_seed(pattern),
                   options.spelling == SPELLING_JSON ? check_in_string : check_plain);
    } else {
        fuzz_check_error(&error);
        rules_free(rules);
    }
}

void fuzz_input(struct text_view input) {
    if (fuzz_is_utf8(input.data, input.length)) {
        try_pattern(input, (struct regex_options){.spelling = SPELLING_PLAIN});
        try_pattern(input, (struct regex_options){.spelling = SPELLING_JSON, .is_search = true});
    }
}
