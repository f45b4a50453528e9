/* Splits a chat reply, as it is generated, into reasoning, content and tool calls, in time linear
 * in its length. The pieces, joined, do not depend on where the text was cut. One thread at a
 * time. */
#ifndef GANNET_TEXT_CHAT_REPLY_STREAM_H
#define GANNET_TEXT_CHAT_REPLY_STREAM_H

#include "text/chat/reply_form.h"

enum reply_part {
    REPLY_REASONING,
    REPLY_CONTENT,
    REPLY_CALL,      /* a call begins; the text is the whole name of its function */
    REPLY_ARGUMENTS, /* of the latest call */
};

struct reply_piece {
    enum reply_part part;
    struct text_view text; /* not empty */
};

/* They last until the next call on the stream. */
struct reply_pieces {
    const struct reply_piece *pieces;
    size_t count;
};

struct reply_stream;

/* With TOOL_FORM_NONE and REASONING_NONE, all is content, unchanged. */
struct reply_stream *reply_stream_new(struct reply_form form);
/* Harmless for NULL. */
void reply_stream_free(struct reply_stream *stream);

/* Takes what one token adds to the text. A special token adds nothing there, and gives its
 * spelling as `special`, which is otherwise empty. After the last, nothing is held back. */
struct reply_pieces reply_stream_push(struct reply_stream *stream, struct text_view text,
                                      struct text_view special, bool is_last);
/* Whether a special token's spelling is a marker in any form. All the text that came before such a
 * token must be pushed no later than the token. */
bool reply_stream_is_marker(struct text_view special);

#endif
