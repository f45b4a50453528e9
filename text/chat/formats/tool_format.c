#include "text/chat/formats/tool_format.h"

const struct tool_format *const TOOL_FORMATS[] = {
    &FORMAT_HARMONY,      &FORMAT_GEMMA4,
    &FORMAT_DEEPSEEK_R1,  &FORMAT_DEEPSEEK_V31,
    &FORMAT_PYTHONIC,     &FORMAT_MISTRAL_NAMED,
    &FORMAT_MISTRAL_LIST, &FORMAT_QWEN_XML,
    &FORMAT_GLM,          &FORMAT_GRANITE,
    &FORMAT_TAGGED_LIST,  &FORMAT_HERMES,
    &FORMAT_LLAMA3,       NULL,
};
