/* GLM-4.5 onwards, of which the earlier put line feeds between the tags:
 * <tool_call>tide<arg_key>port</arg_key><arg_value>Oban</arg_value></tool_call> */
#include "base/memory.h"
#include "text/chat/formats/tool_format.h"

#define OPEN "<tool_call>"
#define CLOSE "</tool_call>"
#define KEY_OPEN "<arg_key>"
#define KEY_CLOSE "</arg_key>"
#define VALUE_OPEN "<arg_value>"
#define VALUE_CLOSE "</arg_value>"

enum {
    NAME = FIRST_OWN_STATE,
    EMPTY,
    KEY,
    KEYED,
    VALUE,
    TAGS
};

static const struct parse_state STATES[] = {
    [STATE_CONTENT] = {READ_CONTENT, .edges = {{OPEN, NAME}}},
    [NAME] = {READ_NAME, .edges = {{KEY_OPEN, KEY}, {CLOSE, EMPTY}}},
    [EMPTY] = {READ_NO_ARGUMENTS, .next = STATE_CONTENT},
    [KEY] = {READ_KEY, .edges = {{KEY_CLOSE, KEYED}}},
    [KEYED] = {READ_TAGS, .edges = {{VALUE_OPEN, VALUE}}},
    [VALUE] = {READ_VALUE, .edges = {{VALUE_CLOSE, TAGS}}},
    [TAGS] = {READ_TAGS, .edges = {{KEY_OPEN, KEY}, {CLOSE, STATE_CONTENT}}},
};

static const struct argument_syntax ARGUMENTS = {
    .before_key = KEY_OPEN,
    .after_key = KEY_CLOSE VALUE_OPEN,
    .after_value = VALUE_CLOSE,
    .quote = "",
    .not_in_string = {VALUE_CLOSE},
};

const struct tool_format FORMAT_GLM = {
    .name = "GLM",
    .signs = {OPEN, KEY_OPEN, VALUE_OPEN},
    .states = STATES,
    .n_states = COUNT_OF(STATES),
    .spelling = {.before_name = OPEN,
                 .arguments = &ARGUMENTS,
                 .after_arguments = CLOSE,
                 .separator = ""},
};
