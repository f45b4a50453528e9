/* Tools for a template that leaves them out: their description, past calls and results are written
 * into the text of the messages. Any thread. */
#ifndef GANNET_TEXT_CHAT_TOOL_PROMPT_H
#define GANNET_TEXT_CHAT_TOOL_PROMPT_H

#include "base/json.h"
#include "text/chat/formats/tool_format.h"

/* These append, and fail only past the limits of rendering. Text keeps a tree's spelling of U+0000.
 */

/* As Python's json.dumps writes it, like the calls that models were trained on. */
bool tool_prompt_write_json(const cJSON *value, struct buffer *out, struct error *error);
/* `calls` is a message's "tool_calls". */
bool tool_prompt_write_calls(const struct tool_format *format, const cJSON *calls,
                             struct buffer *out, struct error *error);
/* The tools, and then an example of a call. */
bool tool_prompt_describe(const struct tool_format *format, const cJSON *tools, struct buffer *out,
                          struct error *error);
/* That example, which is the same for every request. */
void tool_prompt_write_example(const struct tool_format *format, struct buffer *out);

void tool_prompt_write_result(const char *text, struct buffer *out);
/* A result's tags are ordinary text to most such models, so the tokenizer cannot keep a user from
 * forging them. This writes the text with &lt; for the bracket of any tag of a call or a result. */
void tool_prompt_escape(const char *text, struct buffer *out);

#endif
