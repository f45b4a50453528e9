#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "tests/support/tiny_tokenizer.h"
#include "tests/unit/suite.h"
#include "text/chat/output_processor.h"
#include "text/unicode/characters.h"

#define BROKEN REPLACEMENT_CHARACTER

enum {
    MAX_IDS = 24,
    MAX_STOPS = 3,
    MAX_STOP_BYTES = 5,
};

/* `ids` ends at 0. The expected texts have a | after each step, and the deltas a ! at a stop. */
struct example {
    int32_t ids[MAX_IDS];
    const char *token_texts;
    const char *deltas;
    const char *stops[MAX_STOPS];
    bool keep;
    bool ends_in_eos;
    int min_tokens;
    bool keeps_special_tokens;
};

static const struct example EXAMPLES[] = {
    {{0xE2, 0x82, 0xAC}, "||€|", .deltas = "||€|"},
    {{0xE2, 0x82}, "|" BROKEN "|", .deltas = "|" BROKEN "|"},
    {{0xFF, 'a'}, BROKEN "|a|", .deltas = BROKEN "|a|"},
    {{0xE2, 0x82, 'a'}, "||" BROKEN "a|", .deltas = "||" BROKEN "a|"},
    {{0xED, 0xA0, 'a'}, "|" BROKEN BROKEN "|a|", .deltas = "|" BROKEN BROKEN "|a|"},
    {{0xE2, TINY_EOS}, "|</s>|", .deltas = "|" BROKEN "|"},
    {{0xC3, TINY_BOS, 0xB1}, "|<s>|ñ|", .deltas = "||ñ|"},
    {{TINY_SPACE_ON, TINY_TAG, TINY_SIZE}, " on|<t>||", .deltas = " on|<t>||"},
    {{TINY_AB, TINY_CD}, "ab|cd|", "ab||", .ends_in_eos = true},
    {{TINY_AB, TINY_CD, TINY_EF}, "ab|cd|ef|", "a||!|", .stops = {"bcde"}},
    {{TINY_AB, TINY_CD, TINY_EF}, "ab|cd|ef|", "ab|cd|e!|", {"bcde"}, .keep = true},
    {{TINY_AB, TINY_CD, TINY_AB}, "ab|cd|ab|", "a||bcdab|", .stops = {"bcde"}},
    {{TINY_AB, TINY_EOS}, "ab|</s>|", "a|b|", .stops = {"bc", "/s>"}},
    {{TINY_AB, TINY_EOS, TINY_CD}, "ab|</s>|", "a|b!|", .stops = {"bc", "</s>"}},
    {{TINY_AB, TINY_CD}, "ab|cd|", "|a!|", .stops = {"abcd", "c", "bc"}},
    {{0xC3, 0xB1, 0xC3, 0xB2, 'a'}, "|ñ||ò|", "|ñ||!|", .stops = {"ò"}},
    {{'a', 'a', 'a', 'a'}, "a|a|a|", "|a|!|", {"aa"}, .min_tokens = 3},
    {{TINY_AB, TINY_BOS, TINY_EOS},
     "ab|<s>|</s>|",
     "ab|<s>||",
     .ends_in_eos = true,
     .keeps_special_tokens = true},
    {{TINY_AB, TINY_BOS, TINY_CD}, "ab|<s>|", "ab|!|", {"<s>"}, .keeps_special_tokens = true},
    {{TINY_AB, TINY_BOS, TINY_CD},
     "ab|<s>|",
     "ab|<s>!|",
     {"<s>"},
     .keep = true,
     .keeps_special_tokens = true},
};

static struct tokenizer *tokenizer;

static void open_tokenizer(void) {
    tokenizer = tiny_tokenizer_open();
}

static void close_tokenizer(void) {
    tokenizer_close(tokenizer);
}

static struct output_processor *start(const struct example *example) {
    struct buffer strings[MAX_STOPS] = {0};
    struct output_options options = {.stops = strings,
                                     .keeps_stop = example->keep,
                                     .min_tokens = example->min_tokens,
                                     .keeps_special_tokens = example->keeps_special_tokens};
    for (; options.n_stops < MAX_STOPS && example->stops[options.n_stops]; options.n_stops++) {
        const char *stop = example->stops[options.n_stops];
        strings[options.n_stops] = (struct buffer){.data = (char *)stop, .length = strlen(stop)};
    }
    return output_processor_new(tokenizer, options);
}

/* Returns whether a stop was hit. */
static bool play(const struct example *example, const char *separator, struct buffer *token_texts,
                 struct buffer *deltas) {
    struct output_processor *processor = start(example);
    enum text_position last = example->ends_in_eos ? TEXT_EOS : TEXT_LAST;
    struct output_step step = {0};
    for (const int32_t *id = example->ids; *id && !step.hit_stop; id++) {
        step = output_processor_push(processor, *id, id[1] ? TEXT_MORE : last);
        buffer_append(token_texts, step.token_text.data, step.token_text.length);
        buffer_append_text(token_texts, separator);
        buffer_append(deltas, step.delta.data, step.delta.length);
        buffer_format(deltas, "%s%s", step.hit_stop ? "!" : "", separator);
    }
    output_processor_free(processor);
    return step.hit_stop;
}

START_TEST(test_example) {
    struct buffer token_texts = {0};
    struct buffer deltas = {0};
    play(&EXAMPLES[_i], "|", &token_texts, &deltas);
    ck_assert_str_eq(token_texts.data, EXAMPLES[_i].token_texts);
    ck_assert_str_eq(deltas.data, EXAMPLES[_i].deltas);
    buffer_free(&token_texts);
    buffer_free(&deltas);
}
END_TEST

/* What a search of the finished text gives, for an example of one-byte tokens. */
static char *search_whole(const struct example *example, const char *text) {
    for (int end = example->min_tokens; end <= (int)strlen(text); end++) {
        int longest = 0;
        for (int i = 0; i < MAX_STOPS; i++) {
            int length = (int)strlen(example->stops[i]);
            if (length > longest && length <= end &&
                memcmp(text + end - length, example->stops[i], (size_t)length) == 0) {
                longest = length;
            }
        }
        if (longest > 0) {
            return memory_format("%.*s!", example->keep ? end : end - longest, text);
        }
    }
    return memory_format("%s", text);
}

static void draw_letters(char *out, int count, unsigned *seed) {
    for (int i = 0; i < count; i++) {
        out[i] = (char)('a' + rand_r(seed) % 2);
    }
}

START_TEST(test_stops_match_a_search_of_the_whole) {
    unsigned seed = 1;
    int n_hits = 0;
    const int n_rounds = 3000;
    for (int round = 0; round < n_rounds; round++) {
        struct example example = {.keep = round % 2, .min_tokens = round % 7};
        char text[MAX_IDS] = "";
        char stops[MAX_STOPS][MAX_STOP_BYTES + 1] = {""};
        draw_letters(text, 1 + rand_r(&seed) % (MAX_IDS - 1), &seed);
        for (int i = 0; i < MAX_IDS; i++) {
            example.ids[i] = (uint8_t)text[i];
        }
        for (int i = 0; i < MAX_STOPS; i++) {
            draw_letters(stops[i], MAX_STOP_BYTES - rand_r(&seed) % 3, &seed);
            example.stops[i] = stops[i];
        }
        struct buffer token_texts = {0};
        struct buffer deltas = {0};
        n_hits += play(&example, "", &token_texts, &deltas);
        char *expected = search_whole(&example, text);
        ck_assert_str_eq(deltas.data, expected);
        free(expected);
        buffer_free(&token_texts);
        buffer_free(&deltas);
    }
    ck_assert(n_hits > 0 && n_hits < n_rounds);
}
END_TEST

START_TEST(test_nul_is_text) {
    struct buffer stop = {.data = (char *)"\0b", .length = 2};
    struct output_processor *processor =
        output_processor_new(tokenizer, (struct output_options){.stops = &stop, .n_stops = 1});
    ck_assert_uint_eq(output_processor_push(processor, 0, TEXT_MORE).delta.length, 0);
    ck_assert_uint_eq(output_processor_push(processor, 0, TEXT_MORE).delta.length, 1);
    ck_assert_uint_eq(output_processor_push(processor, TINY_BOS, TEXT_MORE).delta.length, 0);
    ck_assert(output_processor_push(processor, 'b', TEXT_MORE).hit_stop);
    output_processor_free(processor);
}
END_TEST

Suite *test_suite(void) {
    Suite *suite = suite_create("output_processor");
    TCase *cases = tcase_create("all");
    tcase_add_checked_fixture(cases, open_tokenizer, close_tokenizer);
    tcase_add_loop_test(cases, test_example, 0, COUNT_OF(EXAMPLES));
    tcase_add_test(cases, test_stops_match_a_search_of_the_whole);
    tcase_add_test(cases, test_nul_is_text);
    suite_add_tcase(suite, cases);
    return suite;
}
