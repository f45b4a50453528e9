/* Reads a conversation, which every dialect spells alike, into the form that chat templates expect.
 * Any thread. */
#ifndef GANNET_SERVER_MESSAGES_H
#define GANNET_SERVER_MESSAGES_H

#include "base/json.h"

/* Returns a copy, for cJSON_Delete, in which each message has a string `role` and a string
 * `content`. Its other members are kept, unless they are null. */
cJSON *messages_read(const cJSON *value, struct error *error);

#endif
