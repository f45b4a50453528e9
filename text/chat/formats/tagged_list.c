/* A JSON list in tags, as Hunyuan and Jamba write it:
 * <tool_calls>[{"name": "tide", "arguments": {"port": "Oban"}}]</tool_calls> */
#include "base/memory.h"
#include "text/chat/formats/tool_format.h"

#define OPEN "<tool_calls>"
#define CLOSE "</tool_calls>"

enum {
    OPENED = FIRST_OWN_STATE,
    CALL,
    AFTER
};

static const struct parse_state STATES[] = {
    [STATE_CONTENT] = {READ_CONTENT, .edges = {{OPEN, OPENED}}},
    [OPENED] = {READ_SPACE, .edges = {{"[", OPENED}, {"{", CALL}}},
    [CALL] = {READ_JSON_CALL, .next = AFTER},
    [AFTER] =
        {READ_AFTER_CALL,
         .edges = {{CLOSE, STATE_CONTENT}, {"{", CALL}, {",", AFTER}, {"]", AFTER}, {"}", AFTER}}},
};

const struct tool_format FORMAT_TAGGED_LIST = {
    .name = "a list in tags",
    .signs = {OPEN},
    .request = "\"arguments\":",
    .states = STATES,
    .n_states = COUNT_OF(STATES),
    .spelling = {.openings = {OPEN "[", OPEN "\n["},
                 .before_name = "{\"name\": ",
                 .quotes_name = true,
                 .after_name = ", \"arguments\": ",
                 .after_arguments = "}",
                 .separator = ", ",
                 .closing = "]" CLOSE},
};
