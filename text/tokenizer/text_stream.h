/* One request's generated tokens as text: joins split characters, keeps special tokens out and
 * watches for stop strings, in time linear in the output. A whole reply is the deltas joined, so
 * it cannot differ from a streamed one. One thread at a time. */
#ifndef GANNET_TEXT_TOKENIZER_TEXT_STREAM_H
#define GANNET_TEXT_TOKENIZER_TEXT_STREAM_H

#include "text/tokenizer/tokenizer.h"

/* Valid UTF-8, which may hold NULs and need not end in one. `data` is never NULL. */
struct text_view {
    const char *data;
    size_t length;
};

/* The text ends at the first stop string to be completed; of several at once, the longest. A
 * special token, though not in the text, ends it if a stop string is its whole spelling. */
struct text_stops {
    const struct text_view *strings; /* none is empty */
    size_t n_strings;
    bool keep;      /* the text ends after the stop string, and not before it */
    int min_tokens; /* a stop string completed by an earlier token than this is ordinary text */
};

enum text_position {
    TEXT_MORE, /* more tokens may follow */
    TEXT_LAST, /* the last token: all that was held back comes out */
    TEXT_EOS,  /* as TEXT_LAST, but the token stays out of the text even if it is not special */
};

/* The views last until the next call on the stream. */
struct text_step {
    /* The characters that this token completes: "", "", "€" for the bytes E2, 82, AC, and U+FFFD
     * for a broken one. A token that stays out of the text has its own spelling here. */
    struct text_view token_text;
    /* What the generated text grows by. It never holds a part of a stop string that is cut. */
    struct text_view delta;
    bool is_special;
    bool hit_stop; /* the text is complete */
};

struct text_stream;

/* Copies the stop strings. The tokenizer must outlive the stream. */
struct text_stream *text_stream_new(const struct tokenizer *tokenizer, struct text_stops stops);
/* Harmless for NULL. */
void text_stream_free(struct text_stream *stream);

/* An id that the tokenizer lacks has no text. Nothing may be pushed after the last token or a
 * step that hit a stop. */
struct text_step text_stream_push(struct text_stream *stream, int32_t id,
                                  enum text_position position);

#endif
