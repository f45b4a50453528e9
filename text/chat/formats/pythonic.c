/* A Python list of calls with keyword arguments, as LFM2 writes it:
 * <|tool_call_start|>[tide(port='Oban', neap=True)]<|tool_call_end|> */
#include "base/memory.h"
#include "text/chat/formats/tool_format.h"

#define OPEN "<|tool_call_start|>"
#define CLOSE "<|tool_call_end|>"

enum {
    OPENED = FIRST_OWN_STATE,
    NAME,
    ARGUMENTS,
    AFTER,
    AFTER_COMMA
};

static const struct parse_state STATES[] = {
    [STATE_CONTENT] = {READ_CONTENT, .edges = {{OPEN, OPENED}}},
    [OPENED] = {READ_SPACE, .edges = {{"[", NAME}}, .next = NAME},
    [NAME] = {READ_NAME, .edges = {{"(", ARGUMENTS}}},
    [ARGUMENTS] = {READ_LITERAL, .next = AFTER},
    [AFTER] = {READ_AFTER_CALL,
               .edges = {{",", AFTER_COMMA}, {"]", AFTER}, {CLOSE, STATE_CONTENT}}},
    [AFTER_COMMA] = {READ_AFTER_CALL, .edges = {{"]", AFTER}}, .next = NAME},
};

static const struct argument_syntax SYNTAX = {
    .open = "(",
    .after_key = "=",
    .separator = ", ",
    .close = ")",
    .quote = "'",
    .not_in_string = {"'", "\\"},
    .has_json_strings = true,
    .has_python_words = true,
    .nests_arrays = true,
};

const struct tool_format FORMAT_PYTHONIC = {
    .name = "Pythonic",
    .signs = {OPEN},
    .states = STATES,
    .n_states = COUNT_OF(STATES),
    .spelling = {.openings = {OPEN "["},
                 .arguments = &SYNTAX,
                 .separator = ", ",
                 .closing = "]" CLOSE},
};
