/* Reads `messages`, `tools` and the chat template's options, which the OpenAI and TGI dialects
 * spell alike. Any thread. */
#ifndef GANNET_SERVER_API_MESSAGES_H
#define GANNET_SERVER_API_MESSAGES_H

#include "server/generate/chat.h"

/* `values` is indexed by fields.h's enum field. Leaves the chat zeroed if there are no messages,
 * and refuses the options that need them. The caller frees the chat even after a failure. */
bool messages_read(const cJSON *const *values, struct chat *chat, struct error *error);

/* The part of that which suits any dialect: parallel_tool_calls and the template's options. */
bool messages_read_options(const cJSON *const *values, struct chat *chat, struct error *error);
/* Sets a variable of the template, unless chat_template_kwargs has. Takes `value`. */
void messages_offer_variable(struct chat *chat, const char *name, cJSON *value);
/* OpenAI's reasoning effort, which is optional. */
bool messages_read_effort(const cJSON *value, struct chat *chat, struct error *error);

#endif
