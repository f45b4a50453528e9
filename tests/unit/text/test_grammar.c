#include <math.h>
#include <stdio.h>
#include <string.h>
#include <utf8proc.h>

#include "base/json.h"
#include "base/memory.h"
#include "tests/support/backtracking.h"
#include "tests/support/random_lexicon.h"
#include "tests/support/tiny_tokenizer.h"
#include "tests/support/trial.h"
#include "tests/unit/suite.h"
#include "text/grammar/grammar.h"
#include "text/grammar/schema/schema.h"

static struct lexicon *lexicon;
static struct rules *rules;
static struct error error;
static uint64_t seed;

static int draw(int bound) {
    return trial_random(&seed, bound);
}

static void open_lexicon(void) {
    lexicon = random_lexicon_new();
}

static void close_lexicon(void) {
    lexicon_free(lexicon);
}

static term text(const char *bytes) {
    return rules_bytes(rules, bytes, strlen(bytes));
}

static term span(uint32_t first, uint32_t last) {
    return rules_character(rules, &(struct character_range){first, last}, 1, SPELLING_JSON);
}

static term any(int min_count, int max_count) {
    return rules_repeat(rules, span(0, LAST_CHARACTER), min_count, max_count);
}

static term star(term item) {
    return rules_repeat(rules, item, 0, REPEAT_UNBOUNDED);
}

static term between(term before, term inside, term after) {
    return rules_join(rules, before, rules_join(rules, inside, after));
}

static term containing(term inside) {
    return between(any(0, REPEAT_UNBOUNDED), inside, any(0, REPEAT_UNBOUNDED));
}

static term quoted(term inside) {
    return between(text("\""), inside, text("\""));
}

static struct matcher start(term whole) {
    struct grammar *grammar = grammar_new(rules, whole, lexicon, &error);
    ck_assert_msg(grammar, "%s", error.message);
    return matcher_start(grammar);
}

static bool feed(struct matcher *matcher, const char *bytes) {
    while (*bytes && matcher_advance(matcher, (uint8_t)*bytes)) {
        bytes++;
    }
    return !*bytes;
}

static bool accepts(struct matcher matcher, const char *bytes) {
    return feed(&matcher, bytes) && matcher_may_end(matcher);
}

/* Compares the masks along a seeded path with trying each token. REQUIRE is for speed. */
static void check_masks(struct matcher matcher, int n_steps) {
    for (; n_steps > 0; n_steps--) {
        uint32_t mask[MASK_WORDS];
        memset(mask, 0xA5, sizeof mask);
        /* Every other mask is past its deadline, and so comes in slices. */
        struct mask_progress progress = {0};
        do {
            REQUIRE(matcher_work_on_mask(matcher, n_steps % 2 ? 0 : INFINITY, &progress, mask));
        } while (progress.is_paused);
        struct matcher chosen = matcher;
        int n_allowed = 0;
        for (int id = 0; id < MASK_WORDS * 32; id++) {
            struct matcher moved = matcher;
            bool is_allowed = matcher_advance(&moved, id);
            REQUIRE(is_allowed == (mask[id / 32] >> id % 32 & 1));
            chosen = is_allowed && draw(++n_allowed) == 0 ? moved : chosen;
        }
        REQUIRE(matcher_is_complete(matcher) == (n_allowed == 0));
        if (n_allowed == 0) {
            return;
        }
        matcher = chosen;
    }
}

/* ---- Random expressions */

enum {
    MAX_LETTERS = 6,
    EXPRESSION_DEPTH = 4,
    MAX_PLACES = 4000,
};

static const int32_t LETTERS[] = {'a', 'b', SPECIAL};

static struct expression expressions[2 << EXPRESSION_DEPTH];

/* `self` is TERM_NOTHING where recursion is not allowed. */
static term draw_expression(size_t at, term self) {
    struct expression *e = &expressions[at];
    bool is_leaf = 2 * at >= COUNT_OF(expressions) || (at > 3 && draw(4) == 0);
    e->operation =
        is_leaf ? draw(self ? OP_JOIN : OP_SELF) : OP_JOIN + draw(N_OPERATIONS - OP_JOIN);
    e->operation = e->operation >= OP_BOTH && draw(2) ? OP_JOIN : e->operation;
    e->letter = LETTERS[draw(5) / 2];
    e->min_count = draw(3);
    e->max_count = draw(2) ? REPEAT_UNBOUNDED : e->min_count + draw(3);
    term letter = e->letter == SPECIAL ? rules_token(rules, SPECIAL) : span(e->letter, e->letter);
    if (is_leaf) {
        return e->operation == OP_ANY_LETTER
                   ? span('a', 'b')
                   : rules_join(rules, letter, e->operation == OP_SELF ? self : TERM_EMPTY);
    }
    term left = draw_expression(2 * at, e->operation < OP_BOTH ? self : TERM_NOTHING);
    term right = draw_expression(2 * at + 1, e->operation < OP_BOTH ? self : TERM_NOTHING);
    switch (e->operation) {
    case OP_JOIN:
        return rules_join(rules, left, right);
    case OP_EITHER:
        return rules_either(rules, left, right);
    case OP_BOTH:
        return rules_both(rules, left, right);
    case OP_EXCEPT:
        return rules_except(rules, left, right);
    default:
        return rules_repeat(rules, left, e->min_count, e->max_count);
    }
}

/* A breadth-first search, which gives up only if recursion has made too many places. */
static bool is_dead_end(struct matcher from) {
    static struct matcher places[MAX_PLACES];
    places[0] = from;
    size_t n_places = 1;
    for (size_t i = 0; i < n_places; i++) {
        if (matcher_may_end(places[i]) || n_places + COUNT_OF(LETTERS) > MAX_PLACES) {
            return false;
        }
        for (size_t letter = 0; letter < COUNT_OF(LETTERS); letter++) {
            struct matcher next = places[i];
            bool is_new = matcher_advance(&next, LETTERS[letter]);
            for (size_t j = 0; is_new && j < n_places; j++) {
                is_new = places[j].state != next.state;
            }
            places[n_places] = next;
            n_places += is_new;
        }
    }
    return true;
}

/* Tries every way to go on from `length` letters. A matcher without a grammar has refused them. */
static int check_words(struct matcher matcher, int32_t *word, int length) {
    word[length] = 0;
    int n_matches = find_ends(expressions, 1, word, 0) >> length & 1;
    if (matcher.grammar) {
        REQUIRE(matcher_may_end(matcher) == n_matches);
        REQUIRE(length > 3 || !is_dead_end(matcher));
    } else {
        REQUIRE(!n_matches || length == 0);
    }
    for (size_t i = 0; length < MAX_LETTERS && i < COUNT_OF(LETTERS); i++) {
        struct matcher next = matcher;
        if (next.grammar && !matcher_advance(&next, LETTERS[i])) {
            next.grammar = NULL;
        }
        word[length] = LETTERS[i];
        n_matches += check_words(next, word, length + 1);
    }
    return n_matches;
}

START_TEST(test_random_terms_match_as_backtracking_does) {
    int n_rich = 0;
    for (int round = 0; round < 300; round++) {
        rules = rules_new();
        term self = rules_declare(rules);
        rules_define(rules, self, draw_expression(1, self));
        struct grammar *grammar = grammar_new(rules, self, lexicon, &error);
        REQUIRE(grammar || strstr(error.message, "matches"));
        struct matcher matcher = grammar ? matcher_start(grammar) : (struct matcher){0};
        int32_t word[MAX_LETTERS + 1];
        n_rich += check_words(matcher, word, 0) > 4;
        if (grammar && round % 4 == 0) {
            check_masks(matcher, 4);
        }
        grammar_release(grammar);
    }
    ck_assert_int_gt(n_rich, 50);
}
END_TEST

static term draw_string(int kind) {
    int low = draw(2) * draw(100);
    term counted = any(low, low + 3 + draw(draw(2) ? 60 : 300));
    switch (kind) {
    case 0:
        return counted;
    case 1:
        return rules_both(rules, containing(text("abc")), counted);
    case 2:
        return rules_except(rules, counted, rules_either(rules, text("ab"), text("é€")));
    case 3:
        return rules_except(rules, counted, containing(text("€a")));
    case 4:
        return rules_both(rules, star(span('a', 0x20AC)), counted);
    case 5:
        return rules_join(rules, star(text("a")), any(0, 3));
    case 6:
        return rules_either(rules, any(2, 2), rules_join(rules, text("a"), counted));
    case 7:
        return rules_repeat(rules, span(' ', 0x2000), low, 300);
    default:
        return any(low, REPEAT_UNBOUNDED);
    }
}

START_TEST(test_masks_in_strings_match_trying_each_token) {
    for (int round = 0; round < 3; round++) {
        rules = rules_new();
        struct matcher matcher = start(star(quoted(draw_string(_i))));
        ck_assert(feed(&matcher, "\""));
        check_masks(matcher, 25);
        grammar_release(matcher.grammar);
    }
}
END_TEST

static void spell_in_json(int32_t c, char out[8]) {
    memset(out, 0, 8);
    utf8proc_encode_char(c, (uint8_t *)out);
    if (c == 0) {
        memcpy(out, "\\u0000", 7);
    } else if (c < 0x7F) {
        cJSON string = {.type = cJSON_String, .valuestring = out};
        char printed[16];
        REQUIRE(cJSON_PrintPreallocated(&string, printed, sizeof printed, false));
        *strrchr(printed, '"') = 0;
        memcpy(out, printed + 1, 7);
    }
}

static int count_texts(struct matcher matcher) {
    int count = matcher_may_end(matcher);
    for (int byte = 0; byte < SPECIAL; byte++) {
        struct matcher next = matcher;
        count += matcher_advance(&next, byte) ? count_texts(next) : 0;
    }
    return count;
}

START_TEST(test_each_character_has_one_spelling) {
    static const uint32_t EDGES[] = {70, 0x80, 0x800, 0x1000, 0xD800, 0xE000, 0x10000, 0x110000};
    for (int round = 0; round < 20; round++) {
        struct character_range ranges[8];
        for (size_t i = 0; i < COUNT_OF(ranges); i++) {
            ranges[i].first = EDGES[draw(COUNT_OF(EDGES))] - draw(71);
            ranges[i].last = ranges[i].first + draw(140);
        }
        rules = rules_new();
        struct matcher matcher =
            start(rules_character(rules, ranges, COUNT_OF(ranges), SPELLING_JSON));
        int n_characters = 0;
        for (size_t i = 0; i < COUNT_OF(ranges); i++) {
            for (uint32_t c = ranges[i].first; c <= ranges[i].last; c++) {
                bool is_new = utf8proc_codepoint_valid(c);
                for (size_t j = 0; j < i; j++) {
                    is_new &= c < ranges[j].first || c > ranges[j].last;
                }
                char spelling[8];
                spell_in_json(c, spelling);
                REQUIRE(!is_new || accepts(matcher, spelling));
                n_characters += is_new;
            }
        }
        ck_assert_int_eq(count_texts(matcher), n_characters);
        grammar_release(matcher.grammar);
    }
}
END_TEST

START_TEST(test_a_long_string_keeps_its_exact_length_through_compactions) {
    const int length = 10000;
    rules = rules_new();
    struct matcher matcher =
        start(quoted(rules_both(rules, containing(text("abc")), any(_i * length, length))));
    ck_assert(feed(&matcher, "\""));
    uint32_t mask[MASK_WORDS];
    for (int i = 0; i < length - 4; i += 4) {
        REQUIRE(i % 40 || matcher_fill_mask(matcher, mask));
        matcher_compact(&matcher);
        REQUIRE(feed(&matcher, "é\\n€x"));
        REQUIRE(i != length / 2 || accepts(matcher, "xxxxxabc\"") == !_i);
    }
    ck_assert(accepts(matcher, "xabc\""));
    ck_assert(accepts(matcher, "abc\"") == !_i);
    ck_assert(!accepts(matcher, "xabcx\""));
    check_masks(matcher, 3);
    ck_assert(feed(&matcher, "x") && !feed(&matcher, "x"));
    ck_assert_uint_lt(grammar_count_bytes(matcher.grammar), 16 << 20);
    grammar_release(matcher.grammar);
}
END_TEST

static struct matcher start_set(term keys, int n_keys) {
    struct set_member member = {keys, TERM_EMPTY, n_keys, false, true};
    return start(rules_join(rules, rules_set(rules, &member, 1, text(" "), 2, INT_MAX), text("]")));
}

/* Many tokens span several keys. Each path must reach an end, which it cannot after a repeat. */
START_TEST(test_masks_in_a_set_of_distinct_keys_have_no_dead_ends) {
    rules = rules_new();
    term keys = rules_repeat(rules, span('a', 'b'), 1, 2);
    ck_assert_int_eq(rules_count_texts(rules, keys, 100), 6);
    struct matcher matcher =
        _i ? start_set(quoted(any(0, REPEAT_UNBOUNDED)), INT_MAX) : start_set(keys, 6);
    ck_assert(accepts(matcher, _i ? "\"a\" \"ab\" \"\"]" : "a ab b bb ba aa]"));
    ck_assert(!accepts(matcher, _i ? "\"a\" \"\" \"a\"]" : "a ab a]"));
    for (int i = 0; i < 8; i++) {
        struct matcher later = matcher;
        ck_assert(feed(&later, i % 2 == 0 ? "" : _i ? "\"ab\" \"c\" \"" : "a ab b bb "));
        check_masks(later, _i ? 3 : 30);
    }
    grammar_release(matcher.grammar);
}
END_TEST

START_TEST(test_a_long_key_is_remembered_through_compactions) {
    rules = rules_new();
    struct matcher matcher = start_set(quoted(any(0, REPEAT_UNBOUNDED)), INT_MAX);
    for (int n_keys = 0; n_keys < 2; n_keys++) {
        ck_assert(feed(&matcher, n_keys ? "\" \"" : "\""));
        for (int i = 0; i < 7000; i++) {
            matcher_compact(&matcher);
            REQUIRE(feed(&matcher, "abcd"));
        }
    }
    ck_assert(!accepts(matcher, "\"]"));
    ck_assert(accepts(matcher, "a\"]"));
    grammar_release(matcher.grammar);
}
END_TEST

START_TEST(test_alternatives_stay_open_through_deep_nesting) {
    const int depth = 2000;
    rules = rules_new();
    term tree = rules_declare(rules);
    term branches = rules_either(rules, between(text("[[ "), tree, text(" a]")),
                                 between(text("[[ "), tree, text(" b]")));
    branches = rules_either(rules, branches,
                            between(text("[["), between(text(" "), tree, text(" ")), text("n]")));
    rules_define(rules, tree, rules_either(rules, text("c"), branches));
    struct matcher matcher = start(tree);
    uint32_t mask[MASK_WORDS];
    for (int i = 0; i < depth; i++) {
        REQUIRE(feed(&matcher, "[[ ") && matcher_fill_mask(matcher, mask));
    }
    ck_assert(feed(&matcher, "c"));
    for (int i = 0; i < depth; i++) {
        REQUIRE(!matcher_may_end(matcher) && matcher_fill_mask(matcher, mask));
        REQUIRE(feed(&matcher, (const char *[]){" a]", " b]", " n]"}[draw(3)]));
    }
    ck_assert(matcher_is_complete(matcher));
    grammar_release(matcher.grammar);
}
END_TEST

START_TEST(test_counts_merge_only_without_a_gap) {
    rules = rules_new();
    struct matcher matcher = start(quoted(rules_either(rules, any(2, 4), any(_i, 9))));
    ck_assert(feed(&matcher, "\""));
    for (int length = 0; length <= 9; length++) {
        ck_assert(accepts(matcher, "\"") == ((length >= 2 && length <= 4) || length >= _i));
        ck_assert(feed(&matcher, "a") == (length < 9));
    }
    grammar_release(matcher.grammar);
}
END_TEST

START_TEST(test_a_wide_choice_keeps_its_words) {
    rules = rules_new();
    term choice = TERM_NOTHING;
    char word[16];
    for (int i = 0; i < 9000; i += 3) {
        snprintf(word, sizeof word, "%d", i);
        choice = rules_either(rules, choice, rules_join(rules, text(word), text("c")));
    }
    struct matcher matcher = start(quoted(choice));
    for (int i = 0; i < 10000; i++) {
        snprintf(word, sizeof word, "\"%dc\"", i);
        REQUIRE(accepts(matcher, word) == (i % 3 == 0 && i < 9000));
    }
    check_masks(matcher, 7);
    grammar_release(matcher.grammar);
}
END_TEST

START_TEST(test_long_chains_use_no_stack) {
    rules = rules_new();
    term chain = text("a");
    for (int i = 0; i < 50000; i++) {
        chain = rules_either(rules, rules_join(rules, chain, text("b")), text("c"));
    }
    struct matcher matcher = start(chain);
    ck_assert(feed(&matcher, "abbb") && !matcher_may_end(matcher));
    grammar_release(matcher.grammar);
}
END_TEST

START_TEST(test_a_grammar_that_is_hard_everywhere_runs_out) {
    rules = rules_new();
    term hard = TERM_NOTHING;
    for (int length = 1; length < 2000; length++) {
        term window = between(text("a"), any(length, length), span(0x100 + length, 0x100 + length));
        hard = rules_either(rules, hard, containing(window));
    }
    struct matcher matcher = start(rules_either(rules, hard, text("\"")));
    uint32_t mask[MASK_WORDS];
    int n_steps = 0;
    while (n_steps < 500 && matcher_fill_mask(matcher, mask) && feed(&matcher, "a")) {
        n_steps++;
    }
    ck_assert_int_lt(n_steps, 500);
    ck_assert(accepts(matcher_start(matcher.grammar), "\""));
    grammar_release(matcher.grammar);
}
END_TEST

static const char *const REFUSALS[] = {
    "no text",    "no text",       "only the empty", "itself before",
    "intersects", "special token", "too large",      "too complex",
};

static term build_refused(int kind) {
    term self = rules_declare(rules);
    switch (kind) {
    case 0:
        return rules_both(rules, star(text("ab")), any(999, 999));
    case 1:
        rules_define(rules, self, quoted(self));
        return self;
    case 2:
        return star(self);
    case 3:
        rules_define(rules, self, between(star(text("a")), self, text("b")));
        return self;
    case 4:
        return rules_both(rules, self, text("a"));
    case 5:
        return rules_token(rules, 'a');
    case 6:
        while (rules_spend(rules, 0)) {
            self = rules_join(rules, self, self);
        }
        return self;
    default:
        return rules_both(rules, star(text("ab")), any(99999999, 99999999));
    }
}

START_TEST(test_refusal) {
    rules = rules_new();
    ck_assert_ptr_null(grammar_new(rules, build_refused(_i), lexicon, &error));
    ck_assert_msg(strstr(error.message, REFUSALS[_i]), "%s", error.message);
}
END_TEST

START_TEST(test_the_cancel_flag_stops_a_search_at_once) {
    atomic_bool is_cancelled = false;
    rules = rules_new();
    rules_set_cancel_flag(rules, &is_cancelled);
    term even = star(text("ab"));
    ck_assert_int_ne(rules_both(rules, even, any(10, 10)), TERM_NOTHING);
    is_cancelled = true;
    ck_assert_int_eq(rules_both(rules, even, any(20, 20)), TERM_NOTHING);
    ck_assert(!rules_spend(rules, 0));
    ck_assert_ptr_null(grammar_new(rules, even, lexicon, &error));
}
END_TEST

START_TEST(test_the_cancel_flag_is_not_read_after_compiling) {
    atomic_bool is_cancelled = false;
    rules = rules_new();
    rules_set_cancel_flag(rules, &is_cancelled);
    struct matcher matcher = start(star(text("ab")));
    is_cancelled = true;
    ck_assert(accepts(matcher, "abab"));
    grammar_release(matcher.grammar);
}
END_TEST

START_TEST(test_the_schemas_of_a_grammar_share_one_cap) {
    struct buffer json = {0};
    buffer_append_text(&json, "{\"type\":\"null\"");
    for (int i = 0; i < 10000; i++) {
        buffer_format(&json, ",\"x-%d\":0", i);
    }
    buffer_append_text(&json, "}");
    cJSON *schema = cJSON_Parse(json.data);
    rules = rules_new();
    int n_read = 0;
    for (term value; n_read < 100 && schema_read(rules, schema, &value, &error);) {
        n_read++;
    }
    ck_assert(n_read > 10 && n_read < 100);
    ck_assert_ptr_nonnull(strstr(error.message, "too complex"));
    rules_free(rules);
    cJSON_Delete(schema);
    buffer_free(&json);
}
END_TEST

START_TEST(test_tokens_with_the_same_bytes_are_all_allowed) {
    struct tokenizer *tokenizer = tiny_tokenizer_open();
    struct lexicon *tiny = lexicon_new(tokenizer, TINY_SIZE);
    rules = rules_new();
    struct grammar *grammar =
        grammar_new(rules, rules_either(rules, text("on"), text("<s>")), tiny, &error);
    grammar_release(grammar_share(grammar));
    uint32_t mask[(TINY_SIZE + 31) / 32];
    ck_assert(matcher_fill_mask(matcher_start(grammar), mask));
    for (int id = 0; id < TINY_SIZE; id++) {
        ck_assert_int_eq(mask[id / 32] >> id % 32 & 1,
                         id == 'o' || id == TINY_O || id == TINY_ON || id == '<');
    }
    grammar_release(grammar);
    lexicon_free(tiny);
    tokenizer_close(tokenizer);
}
END_TEST

START_TEST(test_memory_is_counted_with_the_terms) {
    static char text[10000];
    memset(text, 'a', sizeof text);
    rules = rules_new();
    struct grammar *small = start(rules_bytes(rules, text, 1)).grammar;
    rules = rules_new();
    struct grammar *large = start(rules_bytes(rules, text, sizeof text)).grammar;
    ck_assert_uint_eq(grammar_count_bytes(NULL), 0);
    /* Each byte of the text is a term, which holds at least a set of 256 bits. */
    ck_assert_uint_gt(grammar_count_bytes(large), grammar_count_bytes(small) + 32 * sizeof text);
    grammar_release(small);
    grammar_release(large);
}
END_TEST

Suite *test_suite(void) {
    Suite *suite = suite_create("grammar");
    TCase *cases = tcase_create("all");
    tcase_add_unchecked_fixture(cases, open_lexicon, close_lexicon);
    tcase_add_test(cases, test_random_terms_match_as_backtracking_does);
    tcase_add_loop_test(cases, test_masks_in_strings_match_trying_each_token, 0, 9);
    tcase_add_test(cases, test_each_character_has_one_spelling);
    tcase_add_loop_test(cases, test_a_long_string_keeps_its_exact_length_through_compactions, 0, 2);
    tcase_add_loop_test(cases, test_masks_in_a_set_of_distinct_keys_have_no_dead_ends, 0, 2);
    tcase_add_test(cases, test_a_long_key_is_remembered_through_compactions);
    tcase_add_test(cases, test_alternatives_stay_open_through_deep_nesting);
    tcase_add_loop_test(cases, test_counts_merge_only_without_a_gap, 0, 8);
    tcase_add_test(cases, test_a_wide_choice_keeps_its_words);
    tcase_add_test(cases, test_long_chains_use_no_stack);
    tcase_add_test(cases, test_a_grammar_that_is_hard_everywhere_runs_out);
    tcase_add_loop_test(cases, test_refusal, 0, COUNT_OF(REFUSALS));
    tcase_add_test(cases, test_the_cancel_flag_stops_a_search_at_once);
    tcase_add_test(cases, test_the_cancel_flag_is_not_read_after_compiling);
    tcase_add_test(cases, test_the_schemas_of_a_grammar_share_one_cap);
    tcase_add_test(cases, test_tokens_with_the_same_bytes_are_all_allowed);
    tcase_add_test(cases, test_memory_is_counted_with_the_terms);
    suite_add_tcase(suite, cases);
    return suite;
}
