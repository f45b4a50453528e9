/* Writes logprobs in the three shapes that the OpenAI dialect has for them: a chat's `content`, a
 * text completion's parallel arrays, and vLLM's `prompt_logprobs`. */
#ifndef GANNET_SERVER_API_OPENAI_OPENAI_LOGPROBS_H
#define GANNET_SERVER_API_OPENAI_OPENAI_LOGPROBS_H

#include "server/api/dialect.h"
#include "server/api/openai/openai_request.h"

/* The member `logprobs` of a choice. */
void openai_logprobs_write(const struct openai_reply_options *options,
                           const struct transcript *transcript, const struct delta *delta,
                           struct json_writer *json);
/* The member `prompt_logprobs`, if that was asked for. */
void openai_logprobs_write_prompt(const struct openai_reply_options *options,
                                  const struct transcript *transcript, int choice,
                                  struct json_writer *json);

#endif
