#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "tests/support/tiny_tokenizer.h"
#include "tests/unit/suite.h"
#include "text/chat/chat_grammar.h"
#include "text/chat/reply_parser.h"
#include "text/grammar/grammar.h"

static const struct json_limits LIMITS = {.max_depth = 100, .max_values = 10000};

static struct text_view view(const char *text) {
    return (struct text_view){text, strlen(text)};
}

static const struct {
    const char *source;
    const char *prompt;
    enum reasoning reasoning;
} TEMPLATES[] = {
    {"{{ messages }}", "<think>", REASONING_NONE},
    {"</think>", "What is <think>? Assistant:", REASONING_POSSIBLE},
    {"<think>", "Assistant:<think>\n", REASONING_BEGUN},
    {"<think>", "Assistant:<think>\n\n</think>\n\n", REASONING_NONE},
    {"[THINK]", "[/INST]", REASONING_POSSIBLE},
    {"<channel|>", "<|channel>thought\n", REASONING_BEGUN},
    {"<channel|>", "<|channel>thought\n<channel|>", REASONING_NONE},
};

START_TEST(test_find) {
    const struct reasoning_markers *markers = chat_format_find_markers(TEMPLATES[_i].source, NULL);
    ck_assert_int_eq(chat_format_find_reasoning(markers, view(TEMPLATES[_i].prompt), false),
                     TEMPLATES[_i].reasoning);
}
END_TEST

/* Single quotes stand for double ones. */
static cJSON *parse_tools(const char *quoted) {
    char *text = memory_format("%s", quoted);
    for (char *at = strchr(text, '\''); at != NULL; at = strchr(at, '\'')) {
        *at = '"';
    }
    struct error error;
    cJSON *tools = json_parse(text, strlen(text), LIMITS, &error);
    ck_assert_msg(tools != NULL, "%s", error.message);
    free(text);
    return tools;
}

static const char TOOLS[] =
    "[{'function':{'name':'bare'}},"
    "{'function':{'name':'é\\'','parameters':{'required':['a'],'additionalProperties':false,"
    "'properties':{'a':{'enum':['</tool_call>','}]\\\\','007','</think>']}}}}},"
    "{'function':{'name':'bare_ref','parameters':{'$ref':'#/$defs/a','$defs':{'a':{"
    "'type':'object','required':['a'],'additionalProperties':false,"
    "'properties':{'a':{'type':'string','maxLength':4}}}}}}}]";

/* A random text of the grammar, in byte tokens. Reasoning is hurried to its end. */
static void draw_text(struct grammar *grammar, const char *close, unsigned *seed,
                      struct buffer *text) {
    struct matcher matcher = matcher_start(grammar);
    while (!matcher_is_complete(matcher) && !(matcher_may_end(matcher) && rand_r(seed) % 2)) {
        char byte = (char)rand_r(seed);
        while (!matcher_advance(&matcher, (uint8_t)byte)) {
            byte = (char)rand_r(seed);
        }
        buffer_append(text, &byte, 1);
        struct matcher ahead = matcher;
        const char *end = close;
        while (*end != '\0' && matcher_advance(&ahead, *end)) {
            end++;
        }
        if (*end == '\0' && rand_r(seed) % 4 == 0) {
            matcher = ahead;
            buffer_append_text(text, close);
        }
    }
}

/* Gathers the calls, each as a NUL, its name, a NUL and its arguments. */
static void take_text(void *context, enum reply_part part, struct text_view text) {
    struct buffer *calls = context;
    REQUIRE(part != REPLY_CONTENT && (part != REPLY_REASONING || calls->length == 0));
    buffer_append(calls, "", part == REPLY_CALL);
    buffer_append(calls, text.data, part == REPLY_REASONING ? 0 : text.length);
    buffer_append(calls, "", part == REPLY_CALL);
}

static void take_marker(void *context, struct text_view marker) {
    (void)context;
    (void)marker;
}

/* Checks that the text is nothing but reasoning and calls of TOOLS, and counts the calls. */
static int count_calls(struct chat_format format, const struct tool_use *use,
                       const struct buffer *text) {
    struct buffer calls = {0};
    struct reply_sink sink = {take_text, take_marker, &calls};
    struct reply_parser *parser = reply_parser_new(format, use, view(""));
    reply_parser_push(parser, (struct text_view){text->data, text->length}, sink);
    reply_parser_finish(parser, false, sink);
    int n_calls = 0;
    for (size_t at = 1; at < calls.length; n_calls++) {
        const char *called = calls.data + at;
        const char *json = called + strlen(called) + 1;
        struct error error;
        cJSON *arguments = json_parse(json, strlen(json), LIMITS, &error);
        ck_assert_msg(cJSON_IsObject(arguments), "%s", text->data);
        ck_assert(cJSON_IsString(json_get(arguments, "a")) == (strcmp(called, "bare") != 0));
        cJSON_Delete(arguments);
        at += strlen(called) + strlen(json) + 2;
    }
    reply_parser_free(parser);
    buffer_free(&calls);
    return n_calls;
}

static int count_formats(void) {
    int count = 0;
    while (TOOL_FORMATS[count] != NULL) {
        count++;
    }
    return count;
}

/* Each format twice: with one call, and with reasoning and several. */
START_TEST(test_what_the_grammar_allows_is_read_back) {
    struct chat_format format = {TOOL_FORMATS[_i / 2],
                                 .reasoning = _i % 2 ? REASONING_POSSIBLE : REASONING_NONE};
    format.markers = chat_format_find_markers("<think>", format.tools);
    struct tokenizer *tokenizer = tiny_tokenizer_open();
    struct lexicon *lexicon = lexicon_new(tokenizer, TINY_SIZE);
    struct rules *rules = rules_new();
    cJSON *tools = parse_tools(TOOLS);
    struct tool_use use = {tools, TOOL_CHOICE_REQUIRED, tools, .allows_many_calls = _i % 2};
    struct error error;
    term start;
    ck_assert_msg(chat_grammar_build(format, &use, NULL, rules, tokenizer, &start, &error), "%s",
                  error.message);
    struct grammar *grammar = grammar_new(rules, start, lexicon, &error);
    ck_assert_msg(grammar != NULL, "%s", error.message);
    unsigned seed = 1;
    bool gave_many = false;
    for (int round = 0; round < 30; round++) {
        struct buffer text = {0};
        draw_text(grammar, format.markers->close, &seed, &text);
        int n_calls = count_calls(format, &use, &text);
        ck_assert_msg(n_calls > 0, "%s", text.data);
        gave_many |= n_calls > 1;
        buffer_free(&text);
    }
    ck_assert_int_eq(gave_many, use.allows_many_calls && format.tools->spelling.separator != NULL);
    grammar_release(grammar);
    cJSON_Delete(tools);
    lexicon_free(lexicon);
    tokenizer_close(tokenizer);
}
END_TEST

static const struct {
    const char *tools;
    const char *message;
} REFUSALS[] = {
    {"[{'function':{'name':'a b'}}]", "a space or a bracket"},
    {"[{'function':{'name':'f','parameters':{'type':'string'}}}]", "\"f\": parameters: must"},
    {"[{'function':{'name':'f','parameters':{'$ref':'#/absent'}}}]", "#/absent"},
    {"[{'function':{'name':'f','parameters':{'minProperties':1}}}]", "\"minProperties\" cannot"},
    {"[{'function':{'name':'f','parameters':{'required':['a>b']}}}]", "the name \"a>b\""},
};

START_TEST(test_refusal) {
    struct chat_format format = {.tools = &FORMAT_QWEN_XML};
    struct tokenizer *tokenizer = tiny_tokenizer_open();
    struct rules *rules = rules_new();
    cJSON *tools = parse_tools(REFUSALS[_i].tools);
    struct tool_use use = {tools, TOOL_CHOICE_REQUIRED, .callable = tools};
    struct error error;
    term calls;
    ck_assert(!chat_grammar_build(format, &use, NULL, rules, tokenizer, &calls, &error));
    ck_assert_msg(strstr(error.message, REFUSALS[_i].message) != NULL, "%s", error.message);
    cJSON_Delete(tools);
    rules_free(rules);
    tokenizer_close(tokenizer);
}
END_TEST

Suite *test_suite(void) {
    Suite *suite = suite_create("chat_format");
    TCase *cases = tcase_create("all");
    tcase_add_loop_test(cases, test_find, 0, COUNT_OF(TEMPLATES));
    tcase_add_loop_test(cases, test_what_the_grammar_allows_is_read_back, 0, 2 * count_formats());
    tcase_add_loop_test(cases, test_refusal, 0, COUNT_OF(REFUSALS));
    suite_add_tcase(suite, cases);
    return suite;
}
