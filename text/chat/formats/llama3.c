/* Llama 3.1 to 3.3, whose calls are JSON at the start of a line, with or without a marker:
 * {"name": "tide", "parameters": {"port": "Oban"}} */
#include "base/memory.h"
#include "text/chat/formats/tool_format.h"

#define TAG "<|python_tag|>"
#define TYPED "{\"type\": \"function\", "

enum {
    TAGGED = FIRST_OWN_STATE,
    CALL,
    BARE_CALL,
    AFTER
};

static const struct parse_state STATES[] = {
    [STATE_CONTENT] = {READ_CONTENT, .edges = {{TAG, TAGGED}, {"\n{", BARE_CALL}}},
    [STATE_START] = {READ_CONTENT, .edges = {{"{", BARE_CALL}}},
    [TAGGED] = {READ_SPACE, .edges = {{"{", CALL}}},
    [CALL] = {READ_JSON_CALL, .next = AFTER},
    [BARE_CALL] = {READ_BARE_CALL, .next = AFTER},
    [AFTER] = {READ_AFTER_CALL, .edges = {{",", AFTER}, {";", AFTER}, {"}", AFTER}}},
};

const struct tool_format FORMAT_LLAMA3 = {
    .name = "Llama 3",
    .signs = {"ipython", "\"parameters\":"}, /* the first is the role of results */
    .states = STATES,
    .n_states = COUNT_OF(STATES),
    .spelling = {.openings = {"{", TAG "{", TYPED, TAG TYPED},
                 .before_name = "\"name\": ",
                 .quotes_name = true,
                 .after_name = ", \"parameters\": ",
                 .after_arguments = "}"},
};
