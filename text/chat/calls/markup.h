/* Small builders of grammar terms for a chat format's markup. One thread at a time. */
#ifndef GANNET_TEXT_CHAT_CALLS_MARKUP_H
#define GANNET_TEXT_CHAT_CALLS_MARKUP_H

#include "text/grammar/rules.h"
#include "text/tokenizer/tokenizer.h"

/* The special tokens that `text` spells, and the bytes between them. NULL is the empty text. */
term markup_tokens(struct rules *rules, const struct tokenizer *tokenizer, const char *text);
/* The same, where each line feed may be left out. */
term markup_loose_tokens(struct rules *rules, const struct tokenizer *tokenizer, const char *text);
term markup_bytes(struct rules *rules, const char *text);
term markup_json_string(struct rules *rules, const char *text, size_t n_bytes);

term markup_optional(struct rules *rules, term item);
term markup_enclose(struct rules *rules, term before, term inside, term after);
/* One item or more. */
term markup_series(struct rules *rules, term item, term separator);
term markup_any_text(struct rules *rules);
/* Any text in which `banned` does not occur. */
term markup_text_without(struct rules *rules, term banned);

#endif
