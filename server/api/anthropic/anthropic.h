/* The dialect of Anthropic's Messages API; docs/api.md is its reference. */
#ifndef GANNET_SERVER_API_ANTHROPIC_ANTHROPIC_H
#define GANNET_SERVER_API_ANTHROPIC_ANTHROPIC_H

#include "server/api/answer.h"
#include "server/api/dialect.h"

extern const struct dialect ANTHROPIC_MESSAGES;

/* Counts the prompt of a Messages body, however long. It renders the template, and so is slow. */
answerer anthropic_count_tokens;

#endif
