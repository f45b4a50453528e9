/* One choice's logprobs, in the three shapes that the OpenAI dialect has for them. Each token is
 * spelled as it comes. One thread at a time. */
#ifndef GANNET_SERVER_API_OPENAI_OPENAI_LOGPROBS_H
#define GANNET_SERVER_API_OPENAI_OPENAI_LOGPROBS_H

#include "server/api/dialect.h"
#include "server/api/openai/openai_request.h"

/* The buffers hold the items of arrays, with commas between. */
struct openai_logprobs {
    /* Set by the owner, who zeroes the rest. */
    const struct openai_wishes *wishes;
    const struct tokenizer *tokenizer;

    struct buffer content; /* of a chat */
    struct buffer tokens;  /* this and the next three, of a text completion */
    struct buffer token_logprobs;
    struct buffer top_logprobs;
    struct buffer text_offset;
    struct buffer prompt_logprobs; /* vLLM's, on either route */

    struct text_stream *prompt_text;
    size_t n_echoed_bytes; /* of the prompt's text, which the tokens so far account for */
    size_t n_characters;   /* where the next token begins in the choice's text */
};

void openai_logprobs_free(struct openai_logprobs *logprobs);
void openai_logprobs_take(struct openai_logprobs *logprobs, const struct completion *completion,
                          const struct delta *delta);
/* Appends `,"logprobs":...` with what was taken since the last call. */
void openai_logprobs_flush(struct openai_logprobs *logprobs, struct buffer *out);
/* Appends `,"prompt_logprobs":[...]`, if they were asked for. */
void openai_logprobs_flush_prompt(struct openai_logprobs *logprobs, struct buffer *out);

#endif
