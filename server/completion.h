/* What a client asks for, whichever dialect it speaks, and the checks that make it a request the
 * engine can take. One thread at a time. */
#ifndef GANNET_SERVER_COMPLETION_H
#define GANNET_SERVER_COMPLETION_H

#include "base/buffer.h"
#include "engine/engine.h"
#include "engine/model/model.h"
#include "engine/text/chat_template.h"
#include "engine/text/text_stream.h"

enum {
    COMPLETION_MAX_STOPS = 64,
    COMPLETION_MAX_STOP_BYTES = 1024,
    /* Leaves room for the model's EOS ids. */
    COMPLETION_MAX_STOP_TOKENS = REQUEST_MAX_STOP_TOKENS - MODEL_MAX_EOS_TOKENS,
};

/* The model as requests see it. Read-only, so any thread may use it. */
struct served_model {
    const char *name;
    const struct tokenizer *tokenizer;
    const struct chat_template *chat_template;
    const struct engine_info *info;
    int default_max_tokens;
};

struct token_list {
    int32_t *ids;
    int count;
};

/* Owns all that it points to. A dialect fills it within the limits above and in request.h, with
 * no negative id; what depends on the model is left to completion_prepare. */
struct completion {
    cJSON *messages;          /* from messages_read, until they are rendered into `text` */
    bool is_rendered;         /* `text` spells its own special tokens */
    struct buffer text;       /* the prompt, unless it came as ids */
    struct token_list prompt; /* once prepared, what the model reads */
    int truncate;             /* keep this many of the prompt's last tokens; 0 is off */
    bool echo;                /* the reply repeats the prompt: once prepared, `text` holds it */
    bool score_prompt;

    int max_tokens; /* 0 asks for the default */
    int min_tokens;
    struct sampling sampling;
    bool has_seed;
    struct token_bias *biases;
    int n_biases;

    struct token_list stop_tokens; /* once prepared, with the EOS ids unless they are ignored */
    bool ignore_eos;
    struct buffer *stops;
    int n_stops;
    bool keep_stop; /* what ended the text stays in it, unless that is EOS */

    bool stream;
};

/* Greedy, with everything else off. */
struct completion completion_new(void);
void completion_free(struct completion *completion);

/* Comes before completion_prepare if there are messages. Only the template's caps bound its time,
 * however short they are. */
bool completion_render(struct completion *completion, const struct served_model *model,
                       struct error *error);
/* Tokenizes, fills in defaults and checks all that request.h asks. Slow for a long prompt. */
bool completion_prepare(struct completion *completion, const struct served_model *model,
                        struct error *error);
/* The engine's view of a prepared completion, which it points into. */
struct request completion_request(const struct completion *completion, uint64_t id);

#endif
