/* How one reply is marked up: the model's tool-call format and reasoning markers, and where in its
 * reasoning the prompt leaves it. Any thread. */
#ifndef GANNET_TEXT_CHAT_CHAT_FORMAT_H
#define GANNET_TEXT_CHAT_CHAT_FORMAT_H

#include "text/chat/formats/tool_format.h"
#include "text/tokenizer/detokenizer.h"

enum {
    MAX_REASONING_MARKER_BYTES = 32
};

enum reasoning {
    REASONING_NONE,
    REASONING_POSSIBLE, /* the reply may begin with the opening marker */
    REASONING_BEGUN,    /* the prompt ends after it */
};

/* A zeroed struct is plain text. */
struct chat_format {
    const struct tool_format *tools;         /* NULL if it is not recognised */
    const struct reasoning_markers *markers; /* NULL if the model does not reason */
    enum reasoning reasoning;
};

extern const struct reasoning_markers THINK_TAGS;

/* The markers that a template's source spells, or that its tool-call format, if any, implies. */
const struct reasoning_markers *chat_format_find_markers(const char *source,
                                                         const struct tool_format *tools);
/* `end` is that of the prompt. With `is_continued`, it is of what precedes a continued message,
 * which may open reasoning anew. */
enum reasoning chat_format_find_reasoning(const struct reasoning_markers *markers,
                                          struct text_view end, bool is_continued);

#endif
