/* Grammars for constrained decoding of a chat reply: forced tool calls in the model's tool-call
 * format, and free reasoning before a constrained answer. Any thread. */
#ifndef GANNET_TEXT_CHAT_CHAT_GRAMMAR_H
#define GANNET_TEXT_CHAT_CHAT_GRAMMAR_H

#include "base/json.h"
#include "text/chat/chat_format.h"
#include "text/grammar/rules.h"

/* One call or, with `allows_many`, several, of `tools`: an array of OpenAI's {"type": "function",
 * "function": {"name", "parameters"}}. A `name` that is not NULL picks one of them. Llama's format
 * has one call at most, and TOOL_CALLS_NONE is taken for Hermes', which any tokenizer can spell. */
bool chat_grammar_calls(struct chat_format format, struct rules *rules,
                        const struct tokenizer *tokenizer, const cJSON *tools, const char *name,
                        bool allows_many, term *out, struct error *error);
/* `answer`, after whatever reasoning the format allows. */
term chat_grammar_after_reasoning(struct chat_format format, struct rules *rules,
                                  const struct tokenizer *tokenizer, term answer);

#endif
