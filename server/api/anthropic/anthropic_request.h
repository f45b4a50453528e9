/* Parses the body of /v1/messages into a completion. Any thread. */
#ifndef GANNET_SERVER_API_ANTHROPIC_ANTHROPIC_REQUEST_H
#define GANNET_SERVER_API_ANTHROPIC_ANTHROPIC_REQUEST_H

#include "server/api/fields.h"

bool anthropic_request_read(const cJSON *body, const struct served_model *model,
                            struct completion *completion, struct warnings *warnings,
                            struct error *error);

#endif
