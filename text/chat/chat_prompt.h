/* A rendered conversation, and its tokenization without special-token injection: only bytes that
 * the template wrote become control tokens, and a client's `<|im_end|>` stays text. Text that
 * spells no control token gets the ids that transformers gives. Any thread.
 *
 * A control token is an added token that is special, is bracketed like <tool_response> (HTML tags
 * aside), or is markup that the template spells. Runs of spaces and added words are not. An
 * assistant's text may also hold the markers that a model writes in its turn, such as <think>. */
#ifndef GANNET_TEXT_CHAT_CHAT_PROMPT_H
#define GANNET_TEXT_CHAT_CHAT_PROMPT_H

#include "text/chat/chat_format.h"
#include "text/jinja/jinja.h"

/* A zeroed struct is empty. */
struct chat_prompt {
    struct rendered rendered;
    struct text_view source;    /* of the template, which owns it */
    struct text_view continued; /* the text's end, from where a continued assistant's turn begins */
    struct chat_format format;  /* of the reply, as of the start of `continued` */
};

/* As tokenizer_encode, with a filter of its own. */
bool chat_prompt_encode(const struct chat_prompt *prompt, const struct tokenizer *tokenizer,
                        struct encode_options options, struct encoding *encoding,
                        struct error *error);
/* Whether the text begins with a marker that an assistant's text may hold. */
bool chat_prompt_begins_with_marker(const char *text);
void chat_prompt_free(struct chat_prompt *prompt);

#endif
