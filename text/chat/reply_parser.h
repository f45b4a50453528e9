/* Streaming reasoning and tool-call parser: splits a chat reply into reasoning, content and tool
 * calls, in time linear in its length. The parts, joined, do not depend on where the text was cut.
 * One thread at a time, though any number may copy one parser. */
#ifndef GANNET_TEXT_CHAT_REPLY_PARSER_H
#define GANNET_TEXT_CHAT_REPLY_PARSER_H

#include "text/chat/chat_format.h"
#include "text/chat/tool_use.h"

enum reply_part {
    REPLY_REASONING,
    REPLY_CONTENT,
    REPLY_CALL,      /* a call begins; the text is the whole name of its function */
    REPLY_ARGUMENTS, /* of the latest call */
};

/* Where a parser's findings go, in the order of the text. */
struct reply_sink {
    /* `text` is not empty, and may be a part of a character. */
    void (*on_text)(void *context, enum reply_part part, struct text_view text);
    /* A marker such as </think> has been taken as markup, outside any call. */
    void (*on_marker)(void *context, struct text_view marker);
    void *context;
};

struct reply_parser;

/* Starts in the state that `prefix` leaves: the text, maybe empty, of a message that the reply
 * continues. None of the prefix reaches a sink, except that a call which it leaves open comes
 * whole. Calls are read only if `use` allows them; it need not outlive this call. */
struct reply_parser *reply_parser_new(struct chat_format format, const struct tool_use *use,
                                      struct text_view prefix);
struct reply_parser *reply_parser_copy(const struct reply_parser *parser);
/* Roughly what it takes, and so each copy. 0 for NULL. */
size_t reply_parser_count_bytes(const struct reply_parser *parser);
/* Harmless for NULL. */
void reply_parser_free(struct reply_parser *parser);

void reply_parser_push(struct reply_parser *parser, struct text_view text, struct reply_sink sink);
/* Gives up what was held back. Unless the reply `is_cut`, the model ended it, and may have
 * forgotten to close its reasoning: calls at the end of that are then calls. Without any, reasoning
 * that the prompt opened comes again as content. */
void reply_parser_finish(struct reply_parser *parser, bool is_cut, struct reply_sink sink);

/* Whether a special token with this spelling would be a marker here, and so must be pushed as text
 * though the detokenizer skips it. */
bool reply_parser_expects(const struct reply_parser *parser, struct text_view special);
/* Inside a tool call, or what may yet prove to be one. */
bool reply_parser_is_in_call(const struct reply_parser *parser);
/* What may still come of reasoning. */
enum reasoning reply_parser_reasoning(const struct reply_parser *parser);

#endif
