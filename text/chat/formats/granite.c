/* Granite 3.1 to 3.3, whose list has no closing marker:
 * <|tool_call|>[{"name": "tide", "arguments": {"port": "Oban"}}] */
#include "base/memory.h"
#include "text/chat/formats/tool_format.h"

#define OPEN "<|tool_call|>"

enum {
    OPENED = FIRST_OWN_STATE,
    CALL,
    AFTER
};

static const struct parse_state STATES[] = {
    [STATE_CONTENT] = {READ_CONTENT, .edges = {{OPEN, OPENED}}},
    [OPENED] = {READ_SPACE, .edges = {{"[", OPENED}, {"{", CALL}}},
    [CALL] = {READ_JSON_CALL, .next = AFTER},
    [AFTER] = {READ_AFTER_CALL,
               .edges = {{"]", STATE_CONTENT}, {"{", CALL}, {",", AFTER}, {"}", AFTER}}},
};

const struct tool_format FORMAT_GRANITE = {
    .name = "Granite",
    .signs = {OPEN},
    .request = "JSON list",
    .states = STATES,
    .n_states = COUNT_OF(STATES),
    .spelling = {.openings = {OPEN "["},
                 .before_name = "{\"name\": ",
                 .quotes_name = true,
                 .after_name = ", \"arguments\": ",
                 .after_arguments = "}",
                 .separator = ", ",
                 .closing = "]"},
};
