#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "tests/support/tiny_tokenizer.h"
#include "tests/unit/suite.h"
#include "text/chat/reply_stream.h"
#include "text/grammar/grammar.h"

static const struct json_limits LIMITS = {.max_depth = 100, .max_values = 10000};

static struct text_view view(const char *text) {
    return (struct text_view){text, strlen(text)};
}

static const struct {
    const char *source;
    const char *prompt;
    struct reply_form form;
} TEMPLATES[] = {
    {"{{ messages }}", "<think>", {.tools = TOOL_FORM_NONE}},
    {"<tool_call>{\"arguments\": ", "", {.tools = TOOL_FORM_HERMES}},
    {"\"<tool_call>{\\\"arguments\\\": \"", "", {.tools = TOOL_FORM_HERMES}},
    {"<tool_call>{{ call[\"arguments\"] }}", "", {.tools = TOOL_FORM_NONE}},
    {"<tool_call><function=f> \"arguments\": ", "", {.tools = TOOL_FORM_NONE}},
    {"<tool_call>f<arg_key> \"arguments\": ", "", {.tools = TOOL_FORM_NONE}},
    {"ipython \"parameters\": ", "", {.tools = TOOL_FORM_LLAMA}},
    {"\"parameters\": ", "", {.tools = TOOL_FORM_NONE}},
    {"[TOOL_CALLS][", "", {.tools = TOOL_FORM_MISTRAL}},
    {"[TOOL_CALLS]f[ARGS]", "", {.tools = TOOL_FORM_MISTRAL, .marks_arguments = true}},
    {"</think>", "What is <think>? Assistant:", {.reasoning = REASONING_POSSIBLE}},
    {"<think>", "Assistant:<think>\n", {.reasoning = REASONING_BEGUN}},
    {"<think>", "Assistant:<think>\n\n</think>\n\n", {.reasoning = REASONING_NONE}},
};

START_TEST(test_find) {
    struct reply_form form =
        reply_form_find(view(TEMPLATES[_i].source), view(TEMPLATES[_i].prompt));
    ck_assert_int_eq(form.tools, TEMPLATES[_i].form.tools);
    ck_assert_int_eq(form.reasoning, TEMPLATES[_i].form.reasoning);
    ck_assert_int_eq(form.marks_arguments, TEMPLATES[_i].form.marks_arguments);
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

/* Checks that the text is nothing but reasoning and calls of TOOLS, and counts the calls. */
static int count_calls(struct reply_form form, const struct buffer *text, const char *name) {
    struct reply_stream *stream = reply_stream_new(form);
    struct reply_pieces all =
        reply_stream_push(stream, (struct text_view){text->data, text->length}, view(""), true);
    int n_calls = 0;
    for (size_t i = all.pieces[0].part == REPLY_REASONING; i < all.count; i += 2, n_calls++) {
        ck_assert_msg(all.pieces[i].part == REPLY_CALL && i + 1 < all.count, "%s", text->data);
        char *called =
            memory_format("%.*s", (int)all.pieces[i].text.length, all.pieces[i].text.data);
        ck_assert(name == NULL || strcmp(called, name) == 0);
        struct reply_piece piece = all.pieces[i + 1];
        struct error error;
        cJSON *arguments = json_parse(piece.text.data, piece.text.length, LIMITS, &error);
        ck_assert_msg(piece.part == REPLY_ARGUMENTS && cJSON_IsObject(arguments), "%s", text->data);
        ck_assert(cJSON_IsString(json_get(arguments, "a")) == (strcmp(called, "bare") != 0));
        cJSON_Delete(arguments);
        free(called);
    }
    reply_stream_free(stream);
    return n_calls;
}

static const struct {
    struct reply_form form;
    const char *name;
    bool allows_many;
    bool gives_many;
} CHOICES[] = {
    {{TOOL_FORM_HERMES, REASONING_POSSIBLE, false}, NULL, true, true},
    {{TOOL_FORM_HERMES, REASONING_NONE, false}, "é\"", false, false},
    {{TOOL_FORM_LLAMA, REASONING_BEGUN, false}, NULL, true, false},
    {{TOOL_FORM_MISTRAL, REASONING_NONE, false}, NULL, true, true},
    {{TOOL_FORM_MISTRAL, REASONING_NONE, false}, "bare", false, false},
    {{TOOL_FORM_MISTRAL, REASONING_POSSIBLE, true}, NULL, true, true},
};

START_TEST(test_what_the_grammar_allows_is_read_back) {
    struct reply_form form = CHOICES[_i].form;
    struct tokenizer *tokenizer = tiny_tokenizer_open();
    struct lexicon *lexicon = lexicon_new(tokenizer, TINY_SIZE);
    struct rules *rules = rules_new();
    cJSON *tools = parse_tools(TOOLS);
    struct error error;
    term calls;
    ck_assert_msg(reply_form_calls(form, rules, tokenizer, tools, CHOICES[_i].name,
                                   CHOICES[_i].allows_many, &calls, &error),
                  "%s", error.message);
    term start = reply_form_after_reasoning(form, rules, tokenizer, calls);
    struct grammar *grammar = grammar_new(rules, start, lexicon, &error);
    ck_assert_msg(grammar != NULL, "%s", error.message);
    unsigned seed = 1;
    bool gave_many = false;
    for (int round = 0; round < 20; round++) {
        struct buffer text = {0};
        draw_text(grammar, &seed, &text);
        int n_calls = count_calls(form, &text, CHOICES[_i].name);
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
    struct reply_form form = {.tools = TOOL_FORM_MISTRAL, .marks_arguments = true};
    struct tokenizer *tokenizer = tiny_tokenizer_open();
    struct rules *rules = rules_new();
    cJSON *tools = parse_tools(REFUSALS[_i].tools);
    struct error error;
    term calls;
    ck_assert(
        !reply_form_calls(form, rules, tokenizer, tools, REFUSALS[_i].name, true, &calls, &error));
    ck_assert_msg(strstr(error.message, REFUSALS[_i].message) != NULL, "%s", error.message);
    cJSON_Delete(tools);
    rules_free(rules);
    tokenizer_close(tokenizer);
}
END_TEST

Suite *test_suite(void) {
    Suite *suite = suite_create("reply_form");
    TCase *cases = tcase_create("all");
    tcase_add_loop_test(cases, test_find, 0, COUNT_OF(TEMPLATES));
    tcase_add_loop_test(cases, test_what_the_grammar_allows_is_read_back, 0, COUNT_OF(CHOICES));
    tcase_add_loop_test(cases, test_refusal, 0, COUNT_OF(REFUSALS));
    suite_add_tcase(suite, cases);
    return suite;
}
