/* How a model writes its turn of a chat: reasoning, content and tool calls. Any thread. */
#ifndef GANNET_TEXT_CHAT_REPLY_FORM_H
#define GANNET_TEXT_CHAT_REPLY_FORM_H

#include "base/json.h"
#include "text/grammar/rules.h"
#include "text/tokenizer/text_stream.h"

/* Each may be a special token, another added token or plain text. */
#define MARKER_THINK "<think>"
#define MARKER_THINK_END "</think>"
#define MARKER_HERMES "<tool_call>"
#define MARKER_HERMES_END "</tool_call>"
#define MARKER_LLAMA "<|python_tag|>"
#define MARKER_MISTRAL "[TOOL_CALLS]"
#define MARKER_MISTRAL_ID "[CALL_ID]"
#define MARKER_MISTRAL_ARGUMENTS "[ARGS]"

enum tool_form {
    TOOL_FORM_NONE,
    TOOL_FORM_HERMES, /* Qwen's too */
    TOOL_FORM_LLAMA,
    TOOL_FORM_MISTRAL,
};

enum reasoning {
    REASONING_NONE,
    REASONING_POSSIBLE, /* the reply may begin with <think> */
    REASONING_BEGUN,    /* the prompt ends inside <think> */
};

struct reply_form {
    enum tool_form tools;
    enum reasoning reasoning;
    bool marks_arguments; /* Mistral's later spelling, name[ARGS]{...} */
};

/* Recognises the form from a template's source and the prompt that it rendered. */
struct reply_form reply_form_find(struct text_view source, struct text_view prompt);

/* One call or, with `allows_many`, several, of `tools`: an array of OpenAI's {"type": "function",
 * "function": {"name", "parameters"}}. A `name` that is not NULL picks one of them. Llama's form
 * has one call at most, and TOOL_FORM_NONE is taken for Hermes', which any tokenizer can spell. */
bool reply_form_calls(struct reply_form form, struct rules *rules,
                      const struct tokenizer *tokenizer, const cJSON *tools, const char *name,
                      bool allows_many, term *out, struct error *error);
/* `answer`, after whatever reasoning the form allows. */
term reply_form_after_reasoning(struct reply_form form, struct rules *rules,
                                const struct tokenizer *tokenizer, term answer);

#endif
