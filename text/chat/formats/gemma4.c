/* Gemma 4, whose keys are bare and whose strings lie, unescaped, between two special tokens:
 * <|tool_call>call:tide{days:3,port:<|"|>Oban<|"|>}<tool_call|> */
#include "base/memory.h"
#include "text/chat/formats/tool_format.h"

#define OPEN "<|tool_call>"
#define CLOSE "<tool_call|>"
#define QUOTE "<|\"|>"

enum {
    OPENED = FIRST_OWN_STATE,
    NAME,
    ARGUMENTS,
    STRING,
    AFTER
};

static const struct parse_state STATES[] = {
    [STATE_CONTENT] = {READ_CONTENT, .edges = {{OPEN, OPENED}}},
    [OPENED] = {READ_SPACE, .edges = {{"call:", NAME}}},
    [NAME] = {READ_NAME, .edges = {{"{", ARGUMENTS}}},
    [ARGUMENTS] = {READ_LITERAL, .edges = {{QUOTE, STRING}}, .next = AFTER},
    [STRING] = {READ_RAW_STRING, .edges = {{QUOTE, ARGUMENTS}}},
    [AFTER] = {READ_AFTER_CALL, .edges = {{CLOSE, STATE_CONTENT}, {"}", AFTER}}},
};

static const struct argument_syntax SYNTAX = {
    .open = "{",
    .after_key = ":",
    .separator = ",",
    .close = "}",
    .quote = QUOTE,
    .not_in_string = {QUOTE},
    .nests_arrays = true,
    .nests_objects = true,
    .sorts_keys = true,
};

const struct tool_format FORMAT_GEMMA4 = {
    .name = "Gemma 4",
    .signs = {OPEN, QUOTE},
    .states = STATES,
    .n_states = COUNT_OF(STATES),
    .spelling = {.before_name = OPEN "call:",
                 .arguments = &SYNTAX,
                 .after_arguments = CLOSE,
                 .separator = ""},
};
