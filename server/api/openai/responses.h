/* The dialect of OpenAI's Responses API, without its stored state; docs/api.md is its reference. */
#ifndef GANNET_SERVER_API_OPENAI_RESPONSES_H
#define GANNET_SERVER_API_OPENAI_RESPONSES_H

#include "server/api/dialect.h"

extern const struct dialect OPENAI_RESPONSES;

#endif
