/* An embedding model's input as the messages that sentence-transformers gives to a chat template.
 * Any thread. */
#ifndef GANNET_TEXT_CHAT_CHAT_INPUT_H
#define GANNET_TEXT_CHAT_CHAT_INPUT_H

#include "text/chat/chat_template.h"

struct chat_input {
    struct text_view prompt; /* the checkpoint's own; the system's message, unless it is empty */
    struct text_view text;   /* the user's */
    bool has_parts;          /* each content is a list of one part */
    const cJSON *arguments;  /* as in struct conversation, and the next too */
    const atomic_bool *cancel;
};

/* As chat_template_render, but always on one date, so that stored vectors stay comparable. */
bool chat_input_render(const struct chat_template *chat, const struct chat_input *input,
                       struct chat_prompt *prompt, struct error *error);

#endif
