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
    struct chat_format format;
} TEMPLATES[] = {
    {"{{ messages }}", "<think>", {.tools = TOOL_CALLS_NONE}},
    {"<tool_call>{\"arguments\": ", "", {.tools = TOOL_CALLS_HERMES}},
    {"\"<tool_call>{\\\"arguments\\\": \"", "", {.tools = TOOL_CALLS_HERMES}},
    {"<tool_call>{{ call[\"arguments\"] }}", "", {.tools = TOOL_CALLS_NONE}},
    {"<tool_call><function=f> \"arguments\": ", "", {.tools = TOOL_CALLS_NONE}},
    {"<tool_call>f<arg_key> \"arguments\": ", "", {.tools = TOOL_CALLS_NONE}},
    {"ipython \"parameters\": ", "", {.tools = TOOL_CALLS_LLAMA}},
    {"\"parameters\": ", "", {.tools = TOOL_CALLS_NONE}},
    {"[TOOL_CALLS][", "", {.tools = TOOL_CALLS_MISTRAL}},
    {"[TOOL_CALLS]f[ARGS]", "", {.tools = TOOL_CALLS_MISTRAL, .marks_arguments = true}},
    {"</think>", "What is <think>? Assistant:", {.reasoning = REASONING_POSSIBLE}},
    {"<think>", "Assistant:<think>\n", {.reasoning = REASONING_BEGUN}},
    {"<think>", "Assistant:<think>\n\n</think>\n\n", {.reasoning = REASONING_NONE}},
};

START_TEST(test_find) {
    struct chat_format format =
        chat_format_find(view(TEMPLATES[_i].source), view(TEMPLATES[_i].prompt), false);
    ck_assert_int_eq(format.tools, TEMPLATES[_i].format.tools);
    ck_assert_int_eq(format.reasoning, TEMPLATES[_i].format.reasoning);
    ck_assert_int_eq(format.marks_arguments, TEMPLATES[_i].format.marks_arguments);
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
    "'properties':{'a':{'enum':['</tool_call>','}]\\\\','</think>']}}}}},"
    "{'function':{'name':'bare_ref','parameters':{'$ref':'#/$defs/a','$defs':{'a':{"
    "'type':'object','required':['a'],'additionalProperties':false,"
    "'properties':{'a':{'type':'string','maxLength':4}}}}}}}]";

/* A random text of the grammar, in byte tokens. Reasoning is hurried to its end. */
static void draw_text(struct grammar *grammar, unsigned *seed, struct buffer *text) {
    struct matcher matcher = matcher_start(grammar);
    while (!matcher_is_complete(matcher) && !(matcher_may_end(matcher) && rand_r(seed) % 2)) {
        char byte = (char)rand_r(seed);
        while (!matcher_advance(&matcher, (uint8_t)byte)) {
            byte = (char)rand_r(seed);
        }
        buffer_append(text, &byte, 1);
        struct matcher ahead = matcher;
        const char *end = MARKER_THINK_END;
        while (*end != '\0' && matcher_advance(&ahead, *end)) {
            end++;
        }
        if (*end == '\0' && rand_r(seed) % 4 == 0) {
            matcher = ahead;
            buffer_append_text(text, MARKER_THINK_END);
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
static int count_calls(struct chat_format format, const struct buffer *text, const char *name) {
    struct buffer calls = {0};
    struct reply_sink sink = {take_text, take_marker, &calls};
    struct reply_parser *parser = reply_parser_new(format, view(""));
    reply_parser_push(parser, (struct text_view){text->data, text->length}, sink);
    reply_parser_finish(parser, sink);
    int n_calls = 0;
    for (size_t at = 1; at < calls.length; n_calls++) {
        const char *called = calls.data + at;
        const char *json = called + strlen(called) + 1;
        ck_assert(name == NULL || strcmp(called, name) == 0);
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

static const struct {
    struct chat_format format;
    const char *name;
    bool allows_many;
    bool gives_many;
} CHOICES[] = {
    {{TOOL_CALLS_HERMES, REASONING_POSSIBLE, false}, NULL, true, true},
    {{TOOL_CALLS_HERMES, REASONING_NONE, false}, "é\"", false, false},
    {{TOOL_CALLS_LLAMA, REASONING_BEGUN, false}, NULL, true, false},
    {{TOOL_CALLS_MISTRAL, REASONING_NONE, false}, NULL, true, true},
    {{TOOL_CALLS_MISTRAL, REASONING_NONE, false}, "bare", false, false},
    {{TOOL_CALLS_MISTRAL, REASONING_POSSIBLE, true}, NULL, true, true},
};

START_TEST(test_what_the_grammar_allows_is_read_back) {
    struct chat_format format = CHOICES[_i].format;
    struct tokenizer *tokenizer = tiny_tokenizer_open();
    struct lexicon *lexicon = lexicon_new(tokenizer, TINY_SIZE);
    struct rules *rules = rules_new();
    cJSON *tools = parse_tools(TOOLS);
    struct error error;
    term calls;
    ck_assert_msg(chat_grammar_calls(format, rules, tokenizer, tools, CHOICES[_i].name,
                                     CHOICES[_i].allows_many, &calls, &error),
                  "%s", error.message);
    term start = chat_grammar_after_reasoning(format, rules, tokenizer, calls);
    struct grammar *grammar = grammar_new(rules, start, lexicon, &error);
    ck_assert_msg(grammar != NULL, "%s", error.message);
    unsigned seed = 1;
    bool gave_many = false;
    for (int round = 0; round < 20; round++) {
        struct buffer text = {0};
        draw_text(grammar, &seed, &text);
        int n_calls = count_calls(format, &text, CHOICES[_i].name);
        ck_assert_int_gt(n_calls, 0);
        gave_many |= n_calls > 1;
        buffer_free(&text);
    }
    ck_assert_int_eq(gave_many, CHOICES[_i].gives_many);
    grammar_release(grammar);
    cJSON_Delete(tools);
    lexicon_free(lexicon);
    tokenizer_close(tokenizer);
}
END_TEST

static const struct {
    const char *tools;
    const char *name;
    const char *message;
} REFUSALS[] = {
    {"[]", NULL, "at least one"},
    {TOOLS, "absent", "names absent"},
    {"[{'function':{'name':'f'}},{'function':{}}]", NULL, "tools[1].function.name"},
    {"[{'function':{'name':'a b'}}]", NULL, "a space or a bracket"},
    {"[{'function':{'name':'f','parameters':{'type':'string'}}}]", NULL, "(f): parameters: must"},
    {"[{'function':{'name':'f','parameters':{'$ref':'#/absent'}}}]", NULL, "#/absent"},
};

START_TEST(test_refusal) {
    struct chat_format format = {.tools = TOOL_CALLS_MISTRAL, .marks_arguments = true};
    struct tokenizer *tokenizer = tiny_tokenizer_open();
    struct rules *rules = rules_new();
    cJSON *tools = parse_tools(REFUSALS[_i].tools);
    struct error error;
    term calls;
    ck_assert(!chat_grammar_calls(format, rules, tokenizer, tools, REFUSALS[_i].name, true, &calls,
                                  &error));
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
    tcase_add_loop_test(cases, test_what_the_grammar_allows_is_read_back, 0, COUNT_OF(CHOICES));
    tcase_add_loop_test(cases, test_refusal, 0, COUNT_OF(REFUSALS));
    suite_add_tcase(suite, cases);
    return suite;
}
