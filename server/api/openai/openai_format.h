/* Parses `response_format` and vLLM's `guided_choice` into a constraint. Any thread. Given NULL,
 * each leaves the constraint alone. */
#ifndef GANNET_SERVER_API_OPENAI_OPENAI_FORMAT_H
#define GANNET_SERVER_API_OPENAI_OPENAI_FORMAT_H

#include "server/generate/constraint.h"

/* `response_format`, as OpenAI, TGI and Hugging Face's client spell it. */
bool openai_format_read(const cJSON *format, struct constraint *constraint, struct error *error);
/* An array of strings, of which the reply must be one. */
bool openai_format_read_choices(const cJSON *choices, const char *option,
                                struct constraint *constraint, struct error *error);

#endif
