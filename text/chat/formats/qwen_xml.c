/* Qwen3-Coder and Qwen3.5 onwards, with a line feed after each tag and each value:
 * <tool_call><function=tide><parameter=port>Oban</parameter></function></tool_call> */
#include "base/memory.h"
#include "text/chat/formats/tool_format.h"

#define OPEN "<tool_call>"
#define CLOSE "</tool_call>"
#define FUNCTION "<function="
#define FUNCTION_END "</function>"
#define PARAMETER "<parameter="
#define PARAMETER_END "</parameter>"

enum {
    OPENED = FIRST_OWN_STATE,
    NAME,
    TAGS,
    KEY,
    VALUE,
    LINES,
    AFTER
};

static const struct parse_state STATES[] = {
    /* Qwen3-Coder often leaves out the outer tag. */
    [STATE_CONTENT] = {READ_CONTENT, .edges = {{OPEN, OPENED}, {FUNCTION, NAME}}},
    [OPENED] = {READ_SPACE, .edges = {{FUNCTION, NAME}}},
    [NAME] = {READ_NAME, .edges = {{">", TAGS}}},
    [TAGS] = {READ_TAGS,
              .edges = {{PARAMETER, KEY}, {FUNCTION_END, AFTER}, {CLOSE, STATE_CONTENT}}},
    [KEY] = {READ_KEY, .edges = {{">\n", LINES}, {">", VALUE}}},
    [VALUE] = {READ_VALUE, .edges = {{"\n" PARAMETER_END, TAGS}, {PARAMETER_END, TAGS}}},
    /* A value on lines of its own may hold the closing tag, as XML files do. */
    [LINES] = {READ_VALUE, .edges = {{"\n" PARAMETER_END, TAGS},
                                     {PARAMETER_END PARAMETER, KEY},
                                     {PARAMETER_END "\n" PARAMETER, KEY},
                                     {PARAMETER_END FUNCTION_END, AFTER},
                                     {PARAMETER_END "\n" FUNCTION_END, AFTER},
                                     {PARAMETER_END "\n" CLOSE, STATE_CONTENT}}},
    [AFTER] = {READ_AFTER_CALL, .edges = {{CLOSE, STATE_CONTENT}}},
};

static const struct argument_syntax ARGUMENTS = {
    .before_key = PARAMETER,
    .after_key = ">\n",
    .after_value = "\n" PARAMETER_END "\n",
    .quote = "",
    .not_in_string = {PARAMETER_END},
    .has_python_words = true,
};

const struct tool_format FORMAT_QWEN_XML = {
    .name = "Qwen XML",
    .signs = {OPEN, FUNCTION, PARAMETER},
    .states = STATES,
    .n_states = COUNT_OF(STATES),
    .spelling = {.before_name = OPEN "\n" FUNCTION,
                 .after_name = ">\n",
                 .arguments = &ARGUMENTS,
                 .after_arguments = "</function>\n" CLOSE,
                 .separator = "\n"},
};
