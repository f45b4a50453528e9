/* A wire dialect: it reads a body into a completion, and spells that completion's deltas. It never
 * sees a socket or the engine. One thread at a time works on one reply. */
#ifndef GANNET_SERVER_API_DIALECT_H
#define GANNET_SERVER_API_DIALECT_H

#include "base/json.h"
#include "server/generate/completion.h"
#include "server/http/failure.h"
#include "text/chat/reply_stream.h"

enum delta_kind {
    DELTA_PROMPT, /* under score_prompt, each of the prompt's tokens; the first has no logprob */
    DELTA_TOKEN,
    DELTA_END, /* no token: ends a choice for which none was asked */
};

enum ending {
    ENDING_NONE,
    ENDING_LENGTH,
    ENDING_EOS,  /* or the grammar's text is complete, or the one call that was allowed */
    ENDING_STOP, /* a stop string or stop token of the request's own */
};

struct delta_token {
    int32_t id;
    struct text_view text; /* may hold a part of a character, unless it was generated */
    float logprob;         /* finite */
    bool is_special;
};

/* Of a whole order. A prompt counts once, however many choices continue it. */
struct usage {
    int prompt_tokens;
    int completion_tokens;
    int cached_tokens; /* of prompt_tokens, the hits of each prompt's first choice */
};

/* One choice's deltas come in order, and those of several are interleaved. All that one points to
 * lasts only for the call. */
struct delta {
    enum delta_kind kind;
    int choice;
    int index; /* among its choice's deltas of its kind, from 0 */
    struct delta_token token;
    const struct delta_token
        *top; /* the likeliest tokens in its place; none for a prompt's first */
    int n_top;
    struct text_view text;      /* what the generated text grows by */
    struct reply_pieces pieces; /* under splits_reply, what the parts of the reply grow by */
    enum ending ending;         /* ENDING_NONE for all but its choice's last */
    bool is_last;               /* of the order */
    struct usage usage;         /* so far, with this delta */
};

struct dialect {
    /* Returns the reply's own state, or NULL for an invalid request. */
    void *(*read)(const cJSON *body, const struct served_model *model,
                  struct completion *completion, struct error *error);
    /* Appends a stream's events, if the delta makes any; or else nothing until the last delta, and
     * then the whole reply. */
    void (*write)(void *reply, const struct completion *completion, const struct delta *delta,
                  struct buffer *out);
    void (*free_reply)(void *reply);
    failure_writer *write_failure;
};

/* A request that has been read and prepared. It owns the completion and the reply. */
struct order {
    const struct dialect *dialect;
    struct completion completion;
    void *reply; /* NULL until it has been read */
};

void order_free(struct order *order);

#endif
