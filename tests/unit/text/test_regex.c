/* Regular expressions, judged through a matcher, against PCRE2 and a table. */
#define PCRE2_CODE_UNIT_WIDTH 8

#include <pcre2.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "tests/support/tiny_tokenizer.h"
#include "tests/unit/suite.h"
#include "text/grammar/grammar.h"
#include "text/grammar/regex/regex.h"

enum {
    N_PATTERNS = 600,
    N_TEXTS = 120,
    MAX_TEXT_CHARACTERS = 6,
    /* The first of CHARACTERS, on which every engine agrees. */
    N_ASCII_CHARACTERS = 8,
};

#define PICK(array, seed) (array)[(size_t)rand_r(seed) % COUNT_OF(array)]

static const char *const CHARACTERS[] = {"a", "b", "a", "B", "1", " ",      "\n",
                                         "-", "é", "É", "٣", "—", "\u212A", "😀"};
static const char *const ATOMS[] = {
    "a",     "b",     "a",     "b",        "k",       "é",         ".",        "\\d",  "\\D",
    "\\w",   "\\W",   "\\s",   "\\S",      "\\n",     "\\-",       "\\x61",    "[ab]", "[^a]",
    "[^ék]", "[A-Z]", "[a-é]", "[\\d\\s]", "[^\\w-]", "[^\\W\\d]", "[\\s\\S]", "[-b]", "😀"};
static const char *const OPENINGS[] = {"(", "(?:", "(", "(?i:", "(?s:", "(?-i:"};
static const char *const REPEATS[] = {"",   "",    "",    "",      "",     "*",      "+",  "?",
                                      "*?", "{2}", "{3}", "{0,2}", "{2,}", "{1,3}?", "{1}"};

static struct tokenizer *tokenizer;
static struct lexicon *lexicon;

static void setup(void) {
    tokenizer = tiny_tokenizer_open();
    lexicon = lexicon_new(tokenizer, TINY_SIZE);
}

static void teardown(void) {
    lexicon_free(lexicon);
    tokenizer_close(tokenizer);
}

/* A grammar must match something, so a token ends each text, and another stands alone. */
static struct grammar *compile(const char *pattern, struct regex_options options) {
    struct error error;
    struct rules *rules = rules_new();
    term texts = TERM_NOTHING;
    REQUIRE(pattern != NULL);
    ck_assert_msg(regex_read(rules, pattern, strlen(pattern), options, &texts, &error), "%s: %s",
                  pattern, error.message);
    term start = rules_either(rules, rules_token(rules, TINY_BOS),
                              rules_join(rules, texts, rules_token(rules, TINY_EOS)));
    struct grammar *grammar = grammar_new(rules, start, lexicon, &error);
    ck_assert_msg(grammar != NULL, "%s: %s", pattern, error.message);
    return grammar;
}

static bool accepts(struct grammar *grammar, const char *text) {
    struct matcher matcher = matcher_start(grammar);
    for (; *text != '\0'; text++) {
        if (!matcher_advance(&matcher, (unsigned char)*text)) {
            return false;
        }
    }
    return matcher_advance(&matcher, TINY_EOS);
}

static void draw_pattern(struct buffer *out, int depth, unsigned *seed) {
    for (int n_items = rand_r(seed) % 4; n_items >= 0; n_items--) {
        int kind = rand_r(seed) % 10;
        if (kind < 3) {
            buffer_append(out, &"^$|"[kind], 1);
            continue;
        }
        if (kind < 6 && depth > 0) {
            buffer_append_text(out, PICK(OPENINGS, seed));
            draw_pattern(out, depth - 1, seed);
            buffer_append_text(out, ")");
        } else {
            buffer_append_text(out, PICK(ATOMS, seed));
        }
        buffer_append_text(out, PICK(REPEATS, seed));
    }
}

static void draw_text(struct buffer *out, bool is_ascii, unsigned *seed) {
    buffer_append_text(out, "");
    size_t n_choices = is_ascii ? N_ASCII_CHARACTERS : COUNT_OF(CHARACTERS);
    for (int n = rand_r(seed) % MAX_TEXT_CHARACTERS; n > 0; n--) {
        buffer_append_text(out, CHARACTERS[(size_t)rand_r(seed) % n_choices]);
    }
}

static pcre2_code *compile_reference(const char *pattern, bool is_search, uint32_t options) {
    int code = 0;
    PCRE2_SIZE offset = 0;
    options |= PCRE2_UTF | PCRE2_DOLLAR_ENDONLY | PCRE2_NO_AUTO_POSSESS | PCRE2_NO_START_OPTIMIZE;
    options |= is_search ? 0 : PCRE2_ANCHORED | PCRE2_ENDANCHORED;
    pcre2_code *reference =
        pcre2_compile((PCRE2_SPTR)pattern, PCRE2_ZERO_TERMINATED, options, &code, &offset, NULL);
    ck_assert_msg(reference != NULL, "PCRE2 refuses %s", pattern);
    return reference;
}

static bool reference_accepts(const pcre2_code *reference, const char *text) {
    pcre2_match_data *match = pcre2_match_data_create(1, NULL);
    int result = pcre2_match(reference, (PCRE2_SPTR)text, PCRE2_ZERO_TERMINATED, 0, 0, match, NULL);
    pcre2_match_data_free(match);
    REQUIRE(result >= PCRE2_ERROR_NOMATCH);
    return result >= 0;
}

/* PCRE2 reads classes as ECMA-262 does and, with PCRE2_UCP, as Python does. Returns how many texts
 * were accepted. */
static int compare_with_reference(const char *pattern, bool is_search, unsigned *seed) {
    struct grammar *grammar = compile(pattern, (struct regex_options){.is_search = is_search});
    pcre2_code *narrow = compile_reference(pattern, is_search, 0);
    pcre2_code *wide = compile_reference(pattern, is_search, PCRE2_UCP);
    int n_accepted = 0;
    for (int i = 0; i < N_TEXTS; i++) {
        struct buffer text = {0};
        bool is_ascii = i % 2 == 0;
        draw_text(&text, is_ascii, seed);
        bool ours = accepts(grammar, text.data);
        bool theirs = reference_accepts(narrow, text.data) && reference_accepts(wide, text.data);
        if (ours != theirs && (ours || is_ascii)) {
            ck_abort_msg("/%s/ on \"%s\", search %d: gave %d", pattern, text.data, is_search, ours);
        }
        n_accepted += ours;
        buffer_free(&text);
    }
    pcre2_code_free(wide);
    pcre2_code_free(narrow);
    grammar_release(grammar);
    return n_accepted;
}

START_TEST(random_patterns_agree_with_pcre2) {
    unsigned seed = 1;
    int n_accepted = 0;
    for (int i = 0; i < N_PATTERNS; i++) {
        struct buffer pattern = {0};
        draw_pattern(&pattern, 2, &seed);
        n_accepted += compare_with_reference(pattern.data, i % 3 == 0, &seed);
        buffer_free(&pattern);
    }
    ck_assert_int_gt(n_accepted, N_PATTERNS * N_TEXTS / 10);
    ck_assert_int_lt(n_accepted, N_PATTERNS * N_TEXTS / 2);
}
END_TEST

static const struct {
    const char *pattern;
    const char *accepted;
    const char *refused;
} EXAMPLES[] = {
    {"\\d", "7", "٣"},
    {"\\D", "é", "٣"},
    {"\\W", "—", "é"},
    {"[\\w\\W]+", "é٣\n", ""},
    {"\\s", "\u2003", "\uFEFF"},
    {"\\S", "é", "\x1C"},
    {".", "😀", "\r"},
    {"(?s).", "\n", ""},
    {"(?i)é[k-l]", "ÉK", "eK"},
    {"(?i)[^i]", "j", "İ"},
    {"(?i:a)a", "Aa", "AA"},
    {"\\p{Lu}\\P{L}[\\p{N}x]", "É-٣", "é-٣"},
    {"\\u00e9\\u{1F600}\\ud83d\\ude00\\U0001F600", "é😀😀😀", "é"},
    {"\\t\\n\\v\\f\\r[\\b]\\/", "\t\n\v\f\r\b/", ""},
    {"(?P<a>x)(?<b>y)", "xy", "x"},
    {"[\\w-.]+[+-\\d]", "a-.-", "a,"},
    {"{a}x{}", "{a}x{}", "a"},
    {"\\A(\\d+(\\.|$)){3}\\Z", "1.2.3", "1.2"},
    {"a{0}b{1,1000000}", "bb", "ab"},
    {"^(?=.*\\d)(?=a)\\w+", "ab1", "abc"},
    {"(?!a)(?!.*bb)\\w+|a", "a", "cbb"},
    {"(?!\\d).", "é", "٣"},
    {"(?!a$)[a\\n]+", "aa", "a\n"},
};

START_TEST(examples_hold) {
    struct grammar *grammar = compile(EXAMPLES[_i].pattern, (struct regex_options){0});
    ck_assert_msg(accepts(grammar, EXAMPLES[_i].accepted), "%s refuses", EXAMPLES[_i].pattern);
    ck_assert_msg(!accepts(grammar, EXAMPLES[_i].refused), "%s accepts", EXAMPLES[_i].pattern);
    grammar_release(grammar);
}
END_TEST

START_TEST(json_spelling_reaches_the_padding_too) {
    struct grammar *grammar = compile("\"\\n", (struct regex_options){SPELLING_JSON, true, false});
    ck_assert(accepts(grammar, "\\\\a\\\"\\nb"));
    ck_assert(!accepts(grammar, "\"\n"));
    ck_assert(!accepts(grammar, "\\\"\\n\""));
    grammar_release(grammar);
}
END_TEST

/* The pattern is `piece`, `n_times` over. */
static const struct {
    const char *piece;
    int n_times;
    const char *message;
} REFUSALS[] = {
    {"(é)\\1", 1, "character 4: a back-reference"},
    {"(?P=a)", 1, "back-reference"},
    {"a(?=b)", 1, "character 2: look-ahead"},
    {"(?=(?!b))", 1, "character 4: look-ahead"},
    {"(?<!b)", 1, "look-behind"},
    {"\\bx", 1, "word boundary \\b"},
    {"\\cA", 1, "escape \\c"},
    {"\\012", 1, "octal"},
    {"\\u12", 1, "hexadecimal"},
    {"\\u{110000}", 1, "hexadecimal"},
    {"\\p{Greek}", 1, "Unicode property"},
    {"(?i)\\p{Lu}", 1, "under (?i)"},
    {"[[:alpha:]]", 1, "POSIX"},
    {"(?m)a", 1, "(?m)"},
    {"a(?i)b", 1, "flags go at the start"},
    {"(?>a)", 1, "atomic"},
    {"a*+", 1, "possessive"},
    {"a**", 1, "character 3: there is nothing to repeat"},
    {"a{,2}", 1, "ambiguous"},
    {"[^]", 1, "ambiguous"},
    {"a{2,1}", 1, "out of order"},
    {"a{99999999999999999999}", 1, "count is more"},
    {"[b-a]", 1, "backwards"},
    {"x[a", 1, "character 2: the [ is not closed"},
    {"(a", 1, "not closed"},
    {"a)", 1, "closes no group"},
    {"a\\", 1, "ends too early"},
    {"\xFF", 1, "not UTF-8"},
    {"(", 10000, "nest more"},
    {"\\p{L}", 10000, "too many"},
    {"a", 100000, "longer than"},
};

static bool read_alone(const char *pattern, size_t n_bytes, struct error *error) {
    struct rules *rules = rules_new();
    term texts = TERM_NOTHING;
    bool ok = regex_read(rules, pattern, n_bytes, (struct regex_options){0}, &texts, error);
    rules_free(rules);
    return ok;
}

START_TEST(refusals_name_their_cause) {
    struct buffer pattern = {0};
    struct error error;
    for (int i = 0; i < REFUSALS[_i].n_times; i++) {
        buffer_append_text(&pattern, REFUSALS[_i].piece);
    }
    ck_assert_msg(!read_alone(pattern.data, pattern.length, &error), "%s", REFUSALS[_i].piece);
    ck_assert_msg(strstr(error.message, REFUSALS[_i].message), "%s", error.message);
    buffer_free(&pattern);
}
END_TEST

START_TEST(a_pattern_cut_anywhere_is_read_or_refused_with_a_place) {
    for (size_t i = 0; i < COUNT_OF(EXAMPLES); i++) {
        for (size_t n_bytes = 0; n_bytes < strlen(EXAMPLES[i].pattern); n_bytes++) {
            struct error error;
            ck_assert(read_alone(EXAMPLES[i].pattern, n_bytes, &error) ||
                      strstr(error.message, "at character"));
        }
    }
}
END_TEST

Suite *test_suite(void) {
    Suite *suite = suite_create("regex");
    TCase *cases = tcase_create("regex");
    tcase_add_unchecked_fixture(cases, setup, teardown);
    tcase_add_test(cases, random_patterns_agree_with_pcre2);
    tcase_add_loop_test(cases, examples_hold, 0, COUNT_OF(EXAMPLES));
    tcase_add_test(cases, json_spelling_reaches_the_padding_too);
    tcase_add_loop_test(cases, refusals_name_their_cause, 0, COUNT_OF(REFUSALS));
    tcase_add_test(cases, a_pattern_cut_anywhere_is_read_or_refused_with_a_place);
    suite_add_tcase(suite, cases);
    return suite;
}
