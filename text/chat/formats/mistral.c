/* Mistral. Up to Nemo: [TOOL_CALLS][{"name": "tide", "arguments": {"port": "Oban"}}]
 * Later: [TOOL_CALLS]tide[ARGS]{"port": "Oban"}, in some with [CALL_ID] and an id after the name.
 */
#include "base/memory.h"
#include "text/chat/formats/tool_format.h"

#define CALLS "[TOOL_CALLS]"
#define ARGS "[ARGS]"

enum {
    ID_CHARACTERS = 9
};

enum {
    OPENED = FIRST_OWN_STATE,
    LIST,
    CALL,
    NAME,
    ID,
    NAMED,
    ARGUMENTS,
    AFTER
};

static const struct parse_state STATES[] = {
    [STATE_CONTENT] = {READ_CONTENT, .edges = {{CALLS, OPENED}}},
    [OPENED] = {READ_SPACE, .edges = {{"[", LIST}, {"{", CALL}}, .next = NAME},
    [LIST] = {READ_SPACE, .edges = {{"{", CALL}}},
    [CALL] = {READ_JSON_CALL, .next = AFTER},
    [NAME] = {READ_NAME, .edges = {{ARGS, NAMED}, {"[CALL_ID]", ID}, {"{", ARGUMENTS}}},
    [ID] = {READ_SKIPPED, .edges = {{ARGS, NAMED}}},
    [NAMED] = {READ_SPACE, .edges = {{"{", ARGUMENTS}}},
    [ARGUMENTS] = {READ_JSON_ARGUMENTS, .next = AFTER},
    [AFTER] = {READ_AFTER_CALL,
               .edges = {{"]", STATE_CONTENT}, {"{", CALL}, {",", AFTER}, {"}", AFTER}}},
};

const struct tool_format FORMAT_MISTRAL_LIST = {
    .name = "Mistral, a list",
    .signs = {CALLS},
    .states = STATES,
    .n_states = COUNT_OF(STATES),
    .spelling = {.openings = {CALLS "[", CALLS " ["},
                 .before_name = "{\"name\": ",
                 .quotes_name = true,
                 .after_name = ", \"arguments\": ",
                 .after_arguments = "}",
                 .separator = ", ",
                 .closing = "]"},
    .n_id_characters = ID_CHARACTERS,
};

const struct tool_format FORMAT_MISTRAL_NAMED = {
    .name = "Mistral, by name",
    .signs = {CALLS, ARGS},
    .states = STATES,
    .n_states = COUNT_OF(STATES),
    .spelling = {.before_name = CALLS, .after_name = ARGS, .separator = ""},
    .n_id_characters = ID_CHARACTERS,
};
