/* A model's chat template with the special tokens that it may name: a conversation to the text that
 * transformers' apply_chat_template gives. Read-only once open, so any thread may render. */
#ifndef GANNET_TEXT_CHAT_CHAT_TEMPLATE_H
#define GANNET_TEXT_CHAT_CHAT_TEMPLATE_H

#include "base/json.h"
#include "text/chat/chat_prompt.h"
#include "text/chat/tool_use.h"

struct chat_template;

struct conversation {
    const cJSON *messages;  /* an array */
    const cJSON *tools;     /* an array, or NULL */
    const cJSON *arguments; /* chat_template_kwargs: an object of more variables, or NULL */
    bool add_generation_prompt;
    bool continues_last;       /* continue_final_message: the text stops inside the last message */
    bool trusts_system;        /* its messages are the model's own, and may spell control tokens */
    const struct tm *date;     /* as in struct render_options */
    const atomic_bool *cancel; /* optional: once another thread sets it, the rendering fails */
};

/* Takes the file at `override_path`, or else the folder's template files, or else the
 * `chat_template` of its tokenizer_config.json. Fails only if there is an override: a model whose
 * own template is missing or broken can still complete text, so each render says what is wrong. */
struct chat_template *chat_template_open(const char *folder, const char *override_path,
                                         struct error *error);
void chat_template_close(struct chat_template *chat);

/* The text of the template that would render; NULL if there is none that can. */
const char *chat_template_source(const struct chat_template *chat, bool has_tools);
/* NULL if requests with tools are refused. */
const struct tool_format *chat_template_tool_format(const struct chat_template *chat);
/* The text of "eos_token" or the like; NULL if the model states none. */
const char *chat_template_token(const struct chat_template *chat, const char *name);

/* Rewrites a client's messages and tools, in place, so that the template renders them whole, and
 * describes the tools in the messages if it would leave them out. Refuses tools that may be called
 * if the template's tool-call format is not recognised; others it then drops from `use`. */
bool chat_template_fit(const struct chat_template *chat, cJSON *messages, struct tool_use *use,
                       struct error *error);

/* On success the caller frees the prompt. Its text spells its own special tokens, so the tokenizer
 * need add none. Every failure is the request's or the template's, and its message suits a client.
 */
bool chat_template_render(const struct chat_template *chat, const struct conversation *conversation,
                          struct chat_prompt *prompt, struct error *error);

#endif
