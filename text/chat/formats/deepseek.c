/* DeepSeek. V3.1 has the name, a separator and JSON between its markers. V3 and R1 have the word
 * "function", the separator, the name, and JSON in a Markdown fence. */
#include "base/memory.h"
#include "text/chat/formats/tool_format.h"

#define CALLS "<｜tool▁calls▁begin｜>"
#define CALLS_END "<｜tool▁calls▁end｜>"
#define CALL "<｜tool▁call▁begin｜>"
#define CALL_END "<｜tool▁call▁end｜>"
#define SEPARATOR "<｜tool▁sep｜>"
#define FENCE "```"

enum {
    OPENED = FIRST_OWN_STATE,
    HEAD,
    NAME,
    NAMED,
    ARGUMENTS,
    AFTER
};

static const struct parse_state R1_STATES[] = {
    /* R1's template has the outer marker in a conversation's first calls only. */
    [STATE_CONTENT] = {READ_CONTENT, .edges = {{CALLS, OPENED}, {CALL, HEAD}}},
    [OPENED] = {READ_SPACE, .edges = {{CALL, HEAD}}},
    [HEAD] = {READ_SPACE, .edges = {{"function", HEAD}, {SEPARATOR, NAME}}},
    [NAME] = {READ_NAME, .edges = {{FENCE "json", NAMED}, {FENCE, NAMED}, {"{", ARGUMENTS}}},
    [NAMED] = {READ_SPACE, .edges = {{"{", ARGUMENTS}}},
    [ARGUMENTS] = {READ_JSON_ARGUMENTS, .next = AFTER},
    [AFTER] = {READ_AFTER_CALL, .edges = {{FENCE, AFTER},
                                          {CALL_END, AFTER},
                                          {"}", AFTER},
                                          {CALLS_END, STATE_CONTENT}}},
};

static const struct parse_state V31_STATES[] = {
    [STATE_CONTENT] = {READ_CONTENT, .edges = {{CALLS, OPENED}, {CALL, NAME}}},
    [OPENED] = {READ_SPACE, .edges = {{CALL, NAME}}},
    [NAME] = {READ_NAME, .edges = {{SEPARATOR, NAMED}}},
    [NAMED] = {READ_SPACE, .edges = {{"{", ARGUMENTS}}},
    [ARGUMENTS] = {READ_JSON_ARGUMENTS, .next = AFTER},
    [AFTER] = {READ_AFTER_CALL,
               .edges = {{CALL_END, AFTER}, {"}", AFTER}, {CALLS_END, STATE_CONTENT}}},
};

const struct tool_format FORMAT_DEEPSEEK_R1 = {
    .name = "DeepSeek R1",
    .signs = {CALL, FENCE "json"},
    .states = R1_STATES,
    .n_states = COUNT_OF(R1_STATES),
    .spelling = {.openings = {CALLS},
                 .before_name = CALL "function" SEPARATOR,
                 .after_name = "\n" FENCE "json\n",
                 .after_arguments = "\n" FENCE CALL_END,
                 .separator = "\n",
                 .closing = CALLS_END},
};

const struct tool_format FORMAT_DEEPSEEK_V31 = {
    .name = "DeepSeek V3.1",
    .signs = {CALL, SEPARATOR},
    .states = V31_STATES,
    .n_states = COUNT_OF(V31_STATES),
    .spelling = {.openings = {CALLS},
                 .before_name = CALL,
                 .after_name = SEPARATOR,
                 .after_arguments = CALL_END,
                 .separator = "",
                 .closing = CALLS_END},
};
