#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "tests/unit/suite.h"
#include "text/chat/reply_parser.h"

static const struct chat_format HERMES = {.tools = &FORMAT_HERMES};
static const struct chat_format LLAMA = {.tools = &FORMAT_LLAMA3};
static const struct chat_format MISTRAL = {.tools = &FORMAT_MISTRAL_LIST};
static const struct chat_format XML = {.tools = &FORMAT_QWEN_XML};
static const struct chat_format GLM = {.tools = &FORMAT_GLM};
static const struct chat_format DEEPSEEK = {.tools = &FORMAT_DEEPSEEK_V31};
static const struct chat_format GEMMA = {.tools = &FORMAT_GEMMA4};
static const struct chat_format PYTHON = {.tools = &FORMAT_PYTHONIC};
static const struct chat_format LIST = {.tools = &FORMAT_TAGGED_LIST};
static const struct chat_format HARMONY = {&FORMAT_HARMONY, NULL, REASONING_POSSIBLE};
static const struct chat_format PLAIN = {0};
static const struct chat_format MAY_THINK = {NULL, &THINK_TAGS, REASONING_POSSIBLE};
static const struct chat_format THINKING = {NULL, &THINK_TAGS, REASONING_BEGUN};
static const struct chat_format THINKING_LLAMA = {&FORMAT_LLAMA3, &THINK_TAGS, REASONING_BEGUN};
static const struct chat_format QWEN3 = {&FORMAT_HERMES, &THINK_TAGS, REASONING_POSSIBLE};
static const struct chat_format QWEN35 = {&FORMAT_QWEN_XML, &THINK_TAGS, REASONING_BEGUN};

static const char TOOLS[] =
    "[{'name':'g'},{'name':'f','parameters':{'$defs':{'t':{'enum':['1']}},'properties':{"
    "'port':{'type':'string'},'days':{'type':'integer'},'neap':{'type':'boolean'},"
    "'marks':{'type':'array'},'note':{'anyOf':[{'$ref':'#/$defs/t'},{'type':'null'}]}}}}]";

/* Single quotes stand for double ones, ~ for a single one, and what is between backticks is tried
 * as a special token and as text. The model ends a text that ends in $, and any other is cut. In
 * `parts`, each part begins with |R, |C, |F (a function) or |A; without `parts`, the text is all
 * content. */
static const struct example {
    const struct chat_format *format;
    const char *text;
    const char *parts;
} EXAMPLES[] = {
    {&PLAIN, " <think>a</think> <tool_call>{'name': 'f'}\n", NULL},

    {&HERMES, "`<tool_call>`\n{'name': 'f', 'arguments': {'a': [1, {}]}}\n`</tool_call>`\n",
     "|Ff|A{'a': [1, {}]}"},
    {&HERMES, " Voilà \n`<tool_call>`{'name':'f'}`</tool_call>`\n`<tool_call>`{'name':'g'} Done. ",
     "|C Voilà|Ff|A{}|Fg|A{}|C \nDone. "},
    {&HERMES, "`<tool_call>`{'arguments': {'name': 'x'}, 'n': -1e3, 'name': 'f\\u00e9'}",
     "|Ffé|A{'name': 'x'}"},
    {&HERMES, "`<tool_call>`{'name':'f','arguments':{'a':'`</tool_call>`}\\'\\\\'}}`</tool_call>`",
     "|Ff|A{'a':'</tool_call>}\\'\\\\'}"},
    {&HERMES, "`<tool_call>`{'name':'f','arguments':'{\\'a\\':1}'}", "|Ff|A{'a':1}"},
    {&HERMES, "`<tool_call>`{'name':'f','arguments':null}", "|Ff|A{}"},
    {&HERMES, "`<tool_call>`{'name':'f','name':'g','arguments':{},'arguments':[]}", "|Ff|A{}"},
    {&HERMES, "`<tool_call>`{'name':'f','arguments':{}\n`</tool_call>`", "|Ff|A{}"},
    {&HERMES, "`<tool_call>`{'name':'f','arguments':{'a':1`</tool_call>`b", "|Ff|A{'a':1|Cb"},
    {&HERMES, "`<tool_call>` `<tool_call>`{'name':'f'}", "|C<tool_call> |Ff|A{}"},
    {&HERMES, "<<tool_`<tool_call>`{'name':'f'}", "|C<<tool_|Ff|A{}"},
    {&HERMES, "`<tool_call>`{'name':'f','arguments':{'a':'b", "|Ff|A{'a':'b"},
    {&HERMES, "`<tool_call>`{'name':'f','arguments':'{", "|Ff|A'{"},
    {&HERMES, "`<tool_call>`{'name':'f','argu", "|Ff"},
    {&HERMES, "`<tool_call>`{'name':'f'}\n</tool_c", "|Ff|A{}"},
    {&HERMES, "a `<tool_call>`\n{'name': 'f", NULL},
    {&HERMES, "\n1 < 2 <tool_cal", NULL},
    {&HERMES, "Use `<tool_call>` and </tool_call>.", NULL},
    {&HERMES, "`<tool_call>`{'arguments': {}}</tool_call>", NULL},
    {&HERMES, "`<tool_call>`{'name': 7} `<tool_call>`{'name': ''} `<tool_call>`{'name' 'f'}", NULL},
    {&HERMES, "{'name': 'f', 'arguments': {}}", NULL},

    {&HERMES, "<tool_call>{'name':'f','arguments':{'a':'O\nb\\d'}}", "|Ff|A{'a':'O\\nb\\\\d'}"},
    {&HERMES, "<tool_call>{'name':'f','arguments':{}}}</tool_call>", "|Ff|A{}"},
    {&HERMES, "Checking\n<tool_call>{'name':'f'}</tool_call>\nnow.", "|CChecking|Ff|A{}|C\nnow."},
    {&HERMES, "a<tool_call>{'name':'f'}</tool_call> b", "|Ca|Ff|A{}|C b"},

    {&XML,
     "`<tool_call>`\n<function=f>\n<parameter=port>\n007\n</parameter>\n<parameter=days>\n3\n"
     "</parameter>\n<parameter=neap>\nTrue\n</parameter>\n<parameter=marks>\n['a']\n</parameter>\n"
     "</function>\n`</tool_call>`",
     "|Ff|A{'port': '007', 'days': 3, 'neap': true, 'marks': ['a']}"},
    {&XML, "<function=f><parameter=port>\n\n <a>'\n\n</parameter></function>\n</tool_call>",
     "|Ff|A{'port': '\\n <a>\\'\\n'}"},
    {&XML,
     "<function=f><parameter=note>1</parameter><parameter=note>None</parameter>"
     "<parameter=marks>[~a~, None]</parameter><parameter=days>soon$",
     "|Ff|A{'note': '1', 'note': null, 'marks': ['a', null], 'days': 'soon'}"},
    {&XML, "<tool_call><function=g></function></tool_call><function=f><parameter=port>Ob",
     "|Fg|A{}|Ff|A{'port': 'Ob"},
    {&XML, "<tool_call>{'name': 'f'} <function=a b>", NULL},
    {&GLM, "`<tool_call>`f`<arg_key>`port`</arg_key>``<arg_value>`12`</arg_value>``</tool_call>`",
     "|Ff|A{'port': '12'}"},
    {&GLM,
     "<tool_call>g</tool_call><tool_call>f\n<arg_key>x</arg_key>\n<arg_value>12</arg_value>\n</"
     "tool_call>",
     "|Fg|A{}|Ff|A{'x': 12}"},
    {&DEEPSEEK,
     "So`<｜tool▁calls▁begin｜>``<｜tool▁call▁begin｜>`f`<｜tool▁sep｜>`{'a':1}`<｜tool▁call▁end｜>"
     "`"
     "`<｜tool▁call▁begin｜>`g`<｜tool▁sep｜>`{}`<｜tool▁call▁end｜>``<｜tool▁calls▁end｜>`",
     "|CSo|Ff|A{'a':1}|Fg|A{}"},
    {&GEMMA,
     "`<|tool_call>`call:f{a:{b:[1.5,null,`<|'|>``<|'|>`]},port:`<|'|>`a, "
     "'b'}\\`<|'|>`}`<tool_call|>`",
     "|Ff|A{'a': {'b': [1.5, null, '']}, 'port': 'a, \\'b\\'}\\\\'}"},
    {&PYTHON,
     "`<|tool_call_start|>`[f(port=~Oban~, neap=True), f(port='a), b')]`<|tool_call_end|>`",
     "|Ff|A{'port': 'Oban', 'neap': true}|Ff|A{'port': 'a), b'}"},
    {&PYTHON,
     "<|tool_call_start|>[f(a=~it~s \\x41\\d\\n~, b=(1, -2e3,), c={~k~: None}, d=~~~a~, b~~~, "
     "e=~~), g(),]",
     "|Ff|A{'a': 'it~s \\u0041\\\\d\\n', 'b': [1, -2e3], 'c': {'k': null}, 'd': 'a~, b', 'e': "
     "''}|Fg|A{}"},
    {&PYTHON, "<|tool_call_start|>[f(a=[.5, -.5e1, 5., +1_000], b=[1_, ., 1.2.3, 007, true])]",
     "|Ff|A{'a': [0.5, -0.5e1, 5.0, 1000], 'b': ['1_', '.', '1.2.3', '007', true]}"},
    {&LIST, "`<tool_calls>`[{'name': 'f', 'arguments': {'a': 1}}, {'name': 'g'}]`</tool_calls>`",
     "|Ff|A{'a': 1}|Fg|A{}"},
    {&HARMONY,
     "`<|channel|>`analysis`<|message|>`Hm.`<|end|>``<|start|>`assistant`<|channel|>`final`<|"
     "message|>`Six.$",
     "|RHm.|CSix."},
    {&HARMONY,
     "`<|channel|>`commentary`<|message|>`Wait.`<|end|>``<|start|>`assistant`<|channel|>`"
     "commentary "
     "to=functions.f `<|constrain|>`json`<|message|>`{'a':1}$",
     "|CWait.|Ff|A{'a':1}"},
    {&HARMONY, " to=functions.f`<|channel|>`commentary json`<|message|>`{}`<|call|>`", "|Ff|A{}"},
    {&HARMONY, "`<|channel|>`analysis`<|message|>`a`<|end|>``<|start|>`assistant`<|channel|>`fin",
     "|Ra"},

    {&QWEN3, "<think>Look it up.`<tool_call>`{'name':'f'}`</tool_call>`$", "|RLook it up.|Ff|A{}"},
    {&QWEN3, "<think>a <tool_call>{'name':'f'}</tool_call>",
     "|Ra <tool_call>{'name':'f'}</tool_call>"},
    {&QWEN3, "<think><tool_call>{'name':'f'}</tool_call> no$",
     "|R<tool_call>{'name':'f'}</tool_call> no"},
    {&QWEN3, "<think><tool_call>{'name':'f','arguments':{'a\n</think>b$",
     "|R<tool_call>{'name':'f','arguments':{'a|Cb"},
    {&QWEN35, "Hm.\n<tool_call><function=g></function></tool_call>\n$", "|RHm.|Fg|A{}"},
    {&THINKING, "At six.$", "|RAt six.|CAt six."},
    {&THINKING, "At six.", "|RAt six."},
    {&THINKING, "a</think>$", "|Ra"},

    {&LLAMA, "{'name': 'Skua', 'parameters': {'wingspan': 140}}", NULL},
    {&LLAMA, "I will look.\n\n{'name': 'f', 'parameters': {}}", "|CI will look.|Ff|A{}"},
    {&LLAMA, "\n{'name': 'f', 'parameters': {'a': 1}}", "|Ff|A{'a': 1}"},
    {&LLAMA, "{'type':'function','parameters':{},'name':'f'}; {'name':'g','arguments':{'b':2}}",
     "|Ff|A{}|Fg|A{'b':2}"},
    {&LLAMA, "Wait. `<|python_tag|>`{'name': 'f'}", "|CWait.|Ff|A{}"},
    {&LLAMA, "{'name':'f','parameters':{}}\n{'a':1}", "|Ff|A{}|C{'a':1}"},
    {&LLAMA, " {'name': 'Ada'}", NULL},
    {&LLAMA, "{'name': 'f', 'description': 'a tool', 'parameters': {}}", NULL},
    {&LLAMA, "{'name': 'GPT-2', 'parameters': 124000000}", NULL},
    {&LLAMA, "Say {'name': 'f', 'parameters': {}}", NULL},
    {&LLAMA, "`<|python_tag|>`print({1})", NULL},
    {&LLAMA, "{'name': 'f', 'param", NULL},

    {&MISTRAL, "`[TOOL_CALLS]` [{'name':'f','arguments':{'a':']'},'id':'x'}, {'name':'g'}] Sent",
     "|Ff|A{'a':']'}|Fg|A{}|CSent"},
    {&MISTRAL, "Ok `[TOOL_CALLS]`f`[ARGS]`{'a':1}`[TOOL_CALLS]`g`[CALL_ID]`a1`[ARGS]` {}",
     "|COk|Ff|A{'a':1}|Fg|A{}"},
    {&MISTRAL, "`[TOOL_CALLS]`f{", "|Ff|A{"},
    {&MISTRAL, "`[TOOL_CALLS]`[] [TOOL] `[TOOL_CALLS]`is a marker {}", NULL},
    {&MISTRAL, "`[TOOL_CALLS]`a[0]{} `[TOOL_CALLS]``[ARGS]`{}", NULL},

    {&MAY_THINK, "\n`<think>`\na < b </t\n\nc\n`</think>`\n\nd \n", "|Ra < b </t\n\nc|Cd \n"},
    {&MAY_THINK, "`<think>`\n\n`</think>`\n\na", "|Ca"},
    {&MAY_THINK, "`<think>`a </thin", "|Ra </thin"},
    {&MAY_THINK, " <thing> <think>a</think>", NULL},
    {&THINKING, "\na`</think>` b</think>", "|Ra|Cb</think>"},
    {&THINKING, "`<think>`\na`</think>`b", "|Ra|Cb"},
    {&THINKING, "`</think>`b", "|Cb"},
    {&QWEN3, "`<think>`<tool_call>{'name':'g'}`</think>`\n\n`<tool_call>`{'name':'f'}",
     "|R<tool_call>{'name':'g'}|Ff|A{}"},
    {&QWEN3, "`<tool_call>`{'name':'f'}", "|Ff|A{}"},
    {&THINKING_LLAMA, "{a}`</think>`\n{'name':'f','parameters':{}}", "|R{a}|Ff|A{}"},
};

static const struct text_view NO_TEXT = {"", 0};

struct player {
    struct reply_parser *parser;
    struct buffer parts;
    char last_letter;
    bool is_ended; /* by the model */
};

static void take_text(void *context, enum reply_part part, struct text_view text) {
    struct player *player = context;
    char letter = "RCFA"[part];
    if (letter != player->last_letter || part == REPLY_CALL) {
        buffer_format(&player->parts, "|%c", letter);
    }
    player->last_letter = letter;
    REQUIRE(text.length > 0);
    buffer_append(&player->parts, text.data, text.length);
}

static void take_marker(void *context, struct text_view marker) {
    (void)context;
    REQUIRE(marker.data[0] == '<' || marker.data[0] == '[');
}

static void play(struct player *player, struct text_view text, struct text_view special,
                 bool is_last) {
    struct reply_sink sink = {take_text, take_marker, player};
    bool has_end = text.length > 0 && text.data[text.length - 1] == '$';
    player->is_ended |= has_end;
    text.length -= has_end;
    reply_parser_push(player->parser, text, sink);
    if (reply_parser_expects(player->parser, special)) {
        reply_parser_push(player->parser, special, sink);
    }
    if (is_last) {
        reply_parser_finish(player->parser, !player->is_ended, sink);
    }
}

static char *end_play(struct player *player) {
    reply_parser_free(player->parser);
    buffer_append_text(&player->parts, "");
    return player->parts.data;
}

static char *spell(const char *text, bool keeps_backticks) {
    struct buffer out = {0};
    buffer_append_text(&out, "");
    for (; *text != '\0'; text++) {
        if (*text != '`' || keeps_backticks) {
            buffer_append(&out, *text == '\'' ? "\"" : *text == '~' ? "'" : text, 1);
        }
    }
    return out.data;
}

static struct reply_parser *open_parser(struct chat_format format, struct text_view prefix) {
    char *text = spell(TOOLS, false);
    struct tool_use use = {.tools = cJSON_Parse(text), .choice = TOOL_CHOICE_AUTO};
    REQUIRE(use.tools != NULL);
    format.markers = &FORMAT_HARMONY == format.tools ? FORMAT_HARMONY.channels : format.markers;
    struct reply_parser *parser = reply_parser_new(format, &use, prefix);
    cJSON_Delete(use.tools);
    free(text);
    return parser;
}

/* Cuts after `first_cut` bytes, and then after every 1 to `max_bytes`. */
static char *split_cut(struct chat_format format, const char *text, size_t first_cut,
                       size_t max_bytes) {
    struct player player = {.parser = open_parser(format, NO_TEXT)};
    unsigned seed = first_cut;
    size_t left = strlen(text);
    for (size_t length = first_cut; left > 0; length = 1 + rand_r(&seed) % max_bytes) {
        length = length < left ? length : left;
        left -= length;
        play(&player, (struct text_view){text, length}, NO_TEXT, left == 0);
        text += length;
    }
    return end_play(&player);
}

static char *split_at_special_tokens(struct chat_format format, const char *text) {
    struct player player = {.parser = open_parser(format, NO_TEXT)};
    for (bool is_special = false; *text != '\0'; is_special = !is_special) {
        struct text_view run = {text, strcspn(text, "`")};
        play(&player, is_special ? NO_TEXT : run, is_special ? run : NO_TEXT, false);
        play(&player, NO_TEXT, (struct text_view){"<pad>", strlen("<pad>")}, false);
        text += run.length + (text[run.length] == '`');
    }
    play(&player, NO_TEXT, (struct text_view){"</s>", strlen("</s>")}, true);
    return end_play(&player);
}

static void expect(char *parts, const char *expected) {
    if (strcmp(parts, expected) != 0) {
        ck_abort_msg("got %s, not %s", parts, expected);
    }
    free(parts);
}

START_TEST(test_example) {
    const struct example *example = &EXAMPLES[_i];
    char *text = spell(example->text, false);
    char *marked = spell(example->text, true);
    char *expected = example->parts ? spell(example->parts, false) : memory_format("|C%s", text);
    for (size_t cut = 0; cut <= strlen(text); cut++) {
        expect(split_cut(*example->format, text, cut, 1), expected);
        expect(split_cut(*example->format, text, cut, 6), expected);
        expect(split_cut(*example->format, text, cut, SIZE_MAX), expected);
    }
    expect(split_at_special_tokens(*example->format, marked), expected);
    free(expected);
    free(marked);
    free(text);
}
END_TEST

/* The prefix ends at the ^. */
static const struct example CONTINUED[] = {
    {&MAY_THINK, "<think>\nZ^hmm</think>yes", "|Rhmm|Cyes"},
    {&MAY_THINK, "<think>Z ^ hmm</think>yes", "|R hmm|Cyes"},
    {&MAY_THINK, "<think>Z</th^ink>yes", "|Cyes"},
    {&MAY_THINK, "<think>Z</th^at", "|Rat"},
    {&MAY_THINK, "<think>Z</think>So^ <think>a</think>", "|C <think>a</think>"},
    {&THINKING, "Z^a</think>b", "|Ra|Cb"},
    {&HERMES, "Say <tool^box", "|Cbox"},
    {&HERMES, "<tool_call>^{'name':'f'}</tool_call>", "|Ff|A{}"},
    {&HERMES, "<tool_call>{'name':'f','arguments':{'a^':1}}</tool_call>", "|Ff|A{'a':1}"},
    {&HERMES, "<tool_call>{'name':'f'}^</tool_call><tool_call>{'name':'g'}", "|Fg|A{}"},
    {&HERMES, "<tool_call>{'name':'f'}</tool_call><tool_call>{'name':'g^h'}", "|Fgh|A{}"},
    {&LLAMA, "{'name': 'Ada', ^'born': 1815}", "|C'born': 1815}"},
    {&XML, "<function=f><parameter=port>0^7</parameter></function>", "|Ff|A{'port': '07'}"},
    {&GEMMA, "<|tool_call>call:f{a:<|'^|>b<|'|>}", "|Ff|A{'a': 'b'}"},
    {&MISTRAL, "[TOOL_CALLS]f^[ARGS]{'a':1}", "|Ff|A{'a':1}"},
};

START_TEST(test_a_prefix_sets_the_state) {
    char *text = spell(CONTINUED[_i].text, false);
    char *expected = spell(CONTINUED[_i].parts, false);
    struct text_view prefix = {text, strcspn(text, "^")};
    const char *rest = text + prefix.length + 1;
    struct reply_parser *start = open_parser(*CONTINUED[_i].format, prefix);
    for (int choice = 0; choice < 2; choice++) {
        struct player player = {.parser = reply_parser_copy(start)};
        play(&player, (struct text_view){rest, strlen(rest)}, NO_TEXT, true);
        expect(end_play(&player), expected);
    }
    reply_parser_free(start);
    free(expected);
    free(text);
}
END_TEST

START_TEST(test_arguments_come_as_they_are_written) {
    struct player player = {.parser = open_parser(HERMES, NO_TEXT)};
    const char *steps[][2] = {
        {"Hi <", "|CHi"},
        {"tool_call>{\"name\": \"f", "|CHi"},
        {"\"", "|CHi|Ff"},
        {", \"arguments\": {\"a", "|CHi|Ff|A{\"a"},
    };
    for (size_t i = 0; i < COUNT_OF(steps); i++) {
        play(&player, (struct text_view){steps[i][0], strlen(steps[i][0])}, NO_TEXT, false);
        ck_assert_str_eq(player.parts.data, steps[i][1]);
    }
    free(end_play(&player));
}
END_TEST

START_TEST(test_special_markers_of_other_forms_stay_out) {
    expect(split_at_special_tokens(PLAIN, "a`<tool_call>`b`<think>`"), "|Cab");
    expect(split_at_special_tokens(LLAMA, "a`[TOOL_CALLS]`b"), "|Cab");
}
END_TEST

START_TEST(test_jumbles_lose_nothing_unless_they_call) {
    static const char *const SCRAPS[] = {
        "<tool_call>",
        "</tool_call>",
        "<|python_tag|>",
        "[TOOL_CALLS]",
        "[ARGS]",
        "{\"name\":\"f\"",
        ",\"arguments\":",
        "{",
        "}",
        "[",
        "]",
        "\"",
        "\\",
        ";",
        " ",
        "\n",
        "<",
        "a",
    };
    unsigned seed = 1;
    int n_calls = 0;
    const int n_rounds = 6000;
    for (int round = 0; round < n_rounds; round++) {
        struct chat_format format =
            *(const struct chat_format *[]){&HERMES, &LLAMA, &MISTRAL}[round % 3];
        struct buffer text = {0};
        buffer_append_text(&text, "|C");
        for (int i = 0; i <= round % 20; i++) {
            buffer_append_text(&text, SCRAPS[rand_r(&seed) % COUNT_OF(SCRAPS)]);
        }
        char *whole = split_cut(format, text.data + 2, SIZE_MAX, 1);
        bool has_call = strstr(whole, "|F") != NULL;
        n_calls += has_call;
        expect(split_cut(format, text.data + 2, round % 5, 4), whole);
        ck_assert(has_call || strcmp(whole, text.data) == 0);
        free(whole);
        buffer_free(&text);
    }
    ck_assert_int_gt(n_calls, n_rounds / 100);
}
END_TEST

Suite *test_suite(void) {
    Suite *suite = suite_create("reply_parser");
    TCase *cases = tcase_create("all");
    tcase_add_loop_test(cases, test_example, 0, COUNT_OF(EXAMPLES));
    tcase_add_loop_test(cases, test_a_prefix_sets_the_state, 0, COUNT_OF(CONTINUED));
    tcase_add_test(cases, test_arguments_come_as_they_are_written);
    tcase_add_test(cases, test_special_markers_of_other_forms_stay_out);
    tcase_add_test(cases, test_jumbles_lose_nothing_unless_they_call);
    suite_add_tcase(suite, cases);
    return suite;
}
