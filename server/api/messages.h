/* Reads `messages`, `tools` and the chat template's options, which the OpenAI and TGI dialects
 * spell alike. Any thread. */
#ifndef GANNET_SERVER_API_MESSAGES_H
#define GANNET_SERVER_API_MESSAGES_H

#include "server/generate/chat.h"

/* `values` is indexed by fields.h's enum field. Leaves the chat zeroed if there are no messages,
 * and refuses the options that need them. The caller frees the chat even after a failure. */
bool messages_read(const cJSON *const *values, struct chat *chat, struct error *error);

#endif
