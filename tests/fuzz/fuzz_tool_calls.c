/* An input is a model's reply, which every tool-call format parses from each state of reasoning.
 * A copy of the parser that takes over in the middle must give the same parts. Arguments follow a
 * name, and those that a format translates between tags are JSON once the model has ended. */
#include <string.h>

#include "tests/fuzz/harness.h"
#include "text/chat/reply_parser.h"

static const char TOOLS[] =
    "[{\"name\":\"f\",\"parameters\":{\"properties\":{\"s\":{\"type\":\"string\"},"
    "\"n\":{\"type\":\"number\"},\"a\":{\"type\":[\"array\",\"string\",\"null\"]}}}}]";

struct parts {
    struct buffer all;
    struct buffer arguments;
    enum reply_part last;
    bool checks_json;
};

static void end_call(struct parts *parts) {
    if (parts->checks_json && parts->arguments.length > 0) {
        fuzz_check_json(parts->arguments.data, parts->arguments.length);
    }
    buffer_clear(&parts->arguments);
}

static void take_text(void *context, enum reply_part part, struct text_view text) {
    struct parts *parts = context;
    REQUIRE(text.length > 0);
    if (part == REPLY_ARGUMENTS) {
        REQUIRE(parts->last == REPLY_CALL || parts->last == REPLY_ARGUMENTS);
        buffer_append(&parts->arguments, text.data, text.length);
    } else {
        end_call(parts);
    }
    buffer_append(&parts->all, &"RCFA"[part], part != parts->last);
    buffer_append(&parts->all, text.data, text.length);
    parts->last = part;
}

static void take_marker(void *context, struct text_view marker) {
    (void)context;
    REQUIRE(marker.length > 1);
}

static struct buffer parse(struct reply_parser *start, struct text_view reply, size_t cut,
                           bool checks_json) {
    struct parts parts = {.checks_json = checks_json};
    struct reply_sink sink = {take_text, take_marker, &parts};
    struct reply_parser *first = reply_parser_copy(start);
    reply_parser_push(first, (struct text_view){reply.data, cut}, sink);
    struct reply_parser *second = reply_parser_copy(first);
    reply_parser_free(first);
    reply_parser_push(second, (struct text_view){reply.data + cut, reply.length - cut}, sink);
    reply_parser_finish(second, false, sink);
    reply_parser_free(second);
    end_call(&parts);
    buffer_free(&parts.arguments);
    buffer_append_text(&parts.all, "");
    return parts.all;
}

void fuzz_input(struct text_view input) {
    if (!fuzz_is_utf8(input.data, input.length)) {
        return;
    }
    unsigned seed = fuzz_seed(input);
    size_t cut = seed % (input.length + 1);
    struct tool_use use = {.tools = cJSON_Parse(TOOLS), .choice = TOOL_CHOICE_AUTO};
    for (const struct tool_format *const *row = TOOL_FORMATS; *row != NULL; row++) {
        struct chat_format format = {*row, chat_format_find_markers("<think>", *row),
                                     seed / 7 % (REASONING_BEGUN + 1)};
        const struct argument_syntax *syntax = (*row)->spelling.arguments;
        struct reply_parser *start = reply_parser_new(format, &use, (struct text_view){"", 0});
        struct buffer whole = parse(start, input, 0, syntax != NULL && syntax->quote[0] == '\0');
        struct buffer joined = parse(start, input, cut, false);
        REQUIRE(whole.length == joined.length &&
                memcmp(whole.data, joined.data, whole.length) == 0);
        REQUIRE(fuzz_is_utf8(whole.data, whole.length));
        buffer_free(&whole);
        buffer_free(&joined);
        reply_parser_free(start);

        /* The first part as a message that is continued. */
        start = reply_parser_new(format, &use, (struct text_view){input.data, cut});
        joined = parse(start, (struct text_view){input.data + cut, input.length - cut}, 0, false);
        buffer_free(&joined);
        reply_parser_free(start);
    }
    cJSON_Delete(use.tools);
}
