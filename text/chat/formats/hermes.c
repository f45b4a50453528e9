/* Hermes 2 and 3, Qwen2.5 and Qwen3, and the generic format for templates without tools:
 * <tool_call>{"name": "tide", "arguments": {"port": "Oban"}}</tool_call> */
#include "base/memory.h"
#include "text/chat/formats/tool_format.h"

#define OPEN "<tool_call>"
#define CLOSE "</tool_call>"

enum {
    OPENED = FIRST_OWN_STATE,
    CALL,
    AFTER
};

static const struct parse_state STATES[] = {
    [STATE_CONTENT] = {READ_CONTENT, .edges = {{OPEN, OPENED}}},
    [OPENED] = {READ_SPACE, .edges = {{"{", CALL}}},
    [CALL] = {READ_JSON_CALL, .next = AFTER},
    /* Models write a brace too many, or a second call inside the same tags. */
    [AFTER] = {READ_AFTER_CALL, .edges = {{CLOSE, STATE_CONTENT}, {"}", AFTER}, {"{", CALL}}},
};

#define CALL_SPELLING                                                                              \
    .before_name = OPEN "\n{\"name\": ", .quotes_name = true,                                      \
    .after_name = ", \"arguments\": ", .after_arguments = "}\n" CLOSE

const struct tool_format FORMAT_HERMES = {
    .name = "Hermes",
    .signs = {OPEN},
    .request = "\"arguments\":",
    .states = STATES,
    .n_states = COUNT_OF(STATES),
    .spelling = {CALL_SPELLING, .separator = "\n"},
};

/* A model that was not trained on calls goes on with a line feed after one. As a separator, that
 * would commit it to another forced call, and so on to its token limit. */
const struct tool_format FORMAT_GENERIC = {
    .name = "generic",
    .states = STATES,
    .n_states = COUNT_OF(STATES),
    .spelling = {CALL_SPELLING, .separator = ""},
};
