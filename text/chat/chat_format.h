/* A model's tool-call format and reasoning markers, recognised from its template. Any thread. */
#ifndef GANNET_TEXT_CHAT_CHAT_FORMAT_H
#define GANNET_TEXT_CHAT_CHAT_FORMAT_H

#include "text/tokenizer/detokenizer.h"

/* Each may be a special token, another added token or plain text. */
#define MARKER_THINK "<think>"
#define MARKER_THINK_END "</think>"
#define MARKER_HERMES "<tool_call>"
#define MARKER_HERMES_END "</tool_call>"
#define MARKER_LLAMA "<|python_tag|>"
#define MARKER_MISTRAL "[TOOL_CALLS]"
#define MARKER_MISTRAL_ID "[CALL_ID]"
#define MARKER_MISTRAL_ARGUMENTS "[ARGS]"

enum tool_call_format {
    TOOL_CALLS_NONE,
    TOOL_CALLS_HERMES, /* Qwen's too */
    TOOL_CALLS_LLAMA,
    TOOL_CALLS_MISTRAL,
};

enum reasoning {
    REASONING_NONE,
    REASONING_POSSIBLE, /* the reply may begin with <think> */
    REASONING_BEGUN,    /* the prompt ends inside <think> */
};

struct chat_format {
    enum tool_call_format tools;
    enum reasoning reasoning;
    bool marks_arguments; /* Mistral's later spelling, name[ARGS]{...} */
};

/* Recognises the format from a template's source and the end of the prompt that it rendered. With
 * `is_continued`, the prompt is what precedes a continued message, which may open reasoning anew.
 */
struct chat_format chat_format_find(struct text_view source, struct text_view prompt,
                                    bool is_continued);

#endif
