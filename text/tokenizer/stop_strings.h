/* Finds stop strings in text that arrives in pieces, in linear time (Knuth-Morris-Pratt), and holds
 * back whatever may be the start of one. The text ends at the first stop string to be completed;
 * of several at once, the longest. One thread at a time. */
#ifndef GANNET_TEXT_TOKENIZER_STOP_STRINGS_H
#define GANNET_TEXT_TOKENIZER_STOP_STRINGS_H

#include "text/tokenizer/detokenizer.h"

struct stop_strings;

/* Copies the strings, none of which is empty. With `keeps_stop` the text ends after the stop
 * string, and not before it. */
struct stop_strings *stop_strings_new(const struct buffer *strings, size_t n_strings,
                                      bool keeps_stop);
void stop_strings_free(struct stop_strings *stops);

/* Whether `text` is exactly one of the strings. */
bool stop_strings_has(struct stop_strings *stops, struct text_view text);
/* Appends to `out` what can no longer be cut. True if the text has ended, which takes `may_stop`:
 * without it, a stop string is ordinary text. */
bool stop_strings_push(struct stop_strings *stops, struct text_view text, bool may_stop,
                       struct buffer *out);
/* The index of the string that either of those two found last. */
size_t stop_strings_last_match(const struct stop_strings *stops);
/* Appends what is held back. No stop string matches across this point. */
void stop_strings_flush(struct stop_strings *stops, struct buffer *out);

#endif
