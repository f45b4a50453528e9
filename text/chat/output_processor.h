/* One sequence's way from generated tokens to a reply: incremental detokenization, then for a chat
 * the reasoning and tool-call parser, then stop strings. A whole reply is the steps joined, so it
 * cannot differ from a streamed one. One thread at a time.
 *
 * Stop strings match free text only: never inside a tool call, and in a split reply only the
 * content. One that is the whole spelling of a special token, or of a marker such as </think>,
 * ends the reply there, though neither is in the text. */
#ifndef GANNET_TEXT_CHAT_OUTPUT_PROCESSOR_H
#define GANNET_TEXT_CHAT_OUTPUT_PROCESSOR_H

#include "text/chat/reply_parser.h"

struct output_options {
    const struct buffer *stops; /* none is empty */
    size_t n_stops;
    bool keeps_stop; /* the text ends after the stop string, and not before it */
    int min_tokens;  /* a stop string completed by an earlier token than this is ordinary text */
    bool keeps_special_tokens;         /* their spellings are in the text */
    const struct reply_parser *parser; /* for a chat, where its reply starts; else NULL */
    bool splits_reply;                 /* into `pieces`, in place of `delta`; needs a parser */
};

enum text_position {
    TEXT_MORE, /* more tokens may follow */
    TEXT_LAST, /* the last token: all that was held back comes out */
    TEXT_EOS,  /* as TEXT_LAST, but the token stays out of the text even if it is not special */
};

struct reply_piece {
    enum reply_part part;
    struct text_view text; /* not empty */
};

struct reply_pieces {
    const struct reply_piece *pieces;
    size_t count;
};

/* The views last until the next push. Neither `delta` nor `pieces` ever holds a part of a stop
 * string that is cut. */
struct output_step {
    /* The characters that this token completes, or its spelling if it stays out of the text. */
    struct text_view token_text;
    struct text_view delta;     /* what the text grows by, unless the reply is split */
    struct reply_pieces pieces; /* what the parts grow by, if it is */
    bool hit_stop;              /* the reply is complete */
    size_t stop_index;          /* if so, by this one of the options' stops */
};

struct output_processor;

/* Copies what the options point to. The tokenizer must outlive the processor. */
struct output_processor *output_processor_new(const struct tokenizer *tokenizer,
                                              struct output_options options);
/* Harmless for NULL. */
void output_processor_free(struct output_processor *processor);

/* Nothing may be pushed after the last token or a step that hit a stop. */
struct output_step output_processor_push(struct output_processor *processor, int32_t id,
                                         enum text_position position);

#endif
