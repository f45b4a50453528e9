/* The grammar of a whole chat reply, for constrained decoding: free reasoning, then content, tool
 * calls or both. The reply parser reads back whatever it allows. Any thread. */
#ifndef GANNET_TEXT_CHAT_CHAT_GRAMMAR_H
#define GANNET_TEXT_CHAT_CHAT_GRAMMAR_H

#include "text/chat/chat_format.h"
#include "text/chat/tool_use.h"
#include "text/grammar/rules.h"

/* Whether the tools alone call for one: a call is required, a tool is strict, or some tool is shown
 * that may not be called. */
bool chat_grammar_is_needed(const struct tool_use *use);

/* `content` is what the content must match, unless calls take its place. If it is NULL and no call
 * is required, text is free, and only strict tools are held to their schemas. */
bool chat_grammar_build(struct chat_format format, const struct tool_use *use, const term *content,
                        struct rules *rules, const struct tokenizer *tokenizer, term *out,
                        struct error *error);

#endif
