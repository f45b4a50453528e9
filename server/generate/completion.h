/* A generation request, whichever dialect it came in: prompts or a chat, sampling parameters and
 * stop conditions. Preparing it renders, tokenizes and validates it, after which each choice is one
 * request to the engine. One thread at a time. */
#ifndef GANNET_SERVER_GENERATE_COMPLETION_H
#define GANNET_SERVER_GENERATE_COMPLETION_H

#include "engine/model/model.h"
#include "server/generate/constraint.h"
#include "server/generate/served_model.h"
#include "server/generate/token_rules.h"
#include "text/chat/output_processor.h"

enum {
    COMPLETION_MAX_STOPS = 64,
    COMPLETION_MAX_STOP_BYTES = 1024,
    /* Leaves room for the model's EOS ids. */
    COMPLETION_MAX_STOP_TOKENS = REQUEST_MAX_STOP_TOKENS - MODEL_MAX_EOS_TOKENS,
    COMPLETION_MAX_SALT_BYTES = 256,
    COMPLETION_MAX_N = 128,
    COMPLETION_MAX_CHOICES = 1024, /* prompts times n */

    MAX_TOKENS_UNSTATED = -1,
};

struct token_list {
    int32_t *ids;
    int count;
};

struct prompt {
    struct buffer text;         /* unless it came as ids; once prepared, filled only under `echo` */
    struct token_list tokens;   /* once prepared, what the model reads */
    struct token_range *ranges; /* once rendered under `keeps_ranges`, of each token in the text */
    int max_tokens;             /* once prepared, how many may follow it */
    int n_transient;            /* once prepared; see struct request */
    struct anchors anchors;     /* likewise */
    int n_unpooled;             /* likewise */
};

/* Of a completion whose choices are vectors, one for each prompt. Its max_tokens is 0. */
struct embedding_options {
    int dimensions;  /* 0 for a completion that generates */
    bool normalizes; /* as in struct pooling, and the next two */
    bool truncates_left;
    enum pooling_input input;
    struct buffer prompt; /* which comes before each text */
    int n_unpooled;       /* once prepared, that prompt's tokens if a mean leaves them out */
};

/* Owns all that it points to. A dialect fills it within the limits above and in request.h, with
 * no negative id; what depends on the model is left to completion_prepare.
 *
 * Each prompt is continued `n` times: choice c continues prompt c / n. */
struct completion {
    struct chat chat;            /* if it has messages, they are rendered into the one prompt */
    bool is_chat;                /* once rendered, that there were messages */
    bool splits_reply;           /* a chat's deltas tell reasoning and calls from content */
    struct chat_format format;   /* once rendered, how to tell them */
    struct reply_parser *parser; /* once rendered, in the state that each choice starts from */

    struct embedding_options embedding;
    struct prompt *prompts;
    int n_prompts;
    int n;
    bool add_special_tokens; /* to a text; a chat template spells its own */
    int truncate;            /* keep this many of a prompt's last tokens; 0 is off */
    bool echo;               /* the reply repeats the prompt */
    bool score_prompt;       /* once for each prompt, by its first choice */
    int key_number;          /* of the API key that it came with; see keys_admit */
    char *cache_salt;        /* optional; once prepared, it tells API keys apart too */
    struct adapter *adapter; /* optional; a reference */
    bool lists_tokens;       /* the reply holds each token's id or logprob */
    bool lists_only_ids;
    bool ranks_only_prompt; /* no top logprobs are listed for the sampled tokens */
    bool reports_processed; /* once prepared; see struct request */
    int priority;           /* see struct request */

    int max_tokens;         /* may be MAX_TOKENS_UNSTATED; 0 only with `echo` */
    int default_max_tokens; /* the route's own, if not 0 */
    int min_tokens;
    struct sampling sampling;
    float typical_p; /* 1 is off */
    bool has_seed;
    int n_beams; /* above 1, with nothing that request.h rules out, and no stop string */
    float length_penalty;
    struct token_bias *biases;
    int n_biases;
    struct token_rules token_rules;
    struct token_filter *token_filter; /* once prepared, in their place; NULL if none binds */
    struct constraint constraint;
    struct grammar *grammar; /* once prepared, of the constraint and the calls that are forced */

    struct token_list stop_tokens; /* once prepared, with the EOS ids unless they are ignored */
    bool ignore_eos;
    struct buffer *stops;
    int n_stops;
    bool keep_stop; /* what ended the text stays in it, unless that is EOS */

    bool keeps_special_tokens; /* they are spelled in the text, but for a final EOS */
    const atomic_bool *cancel; /* optional, borrowed: once set, rendering and preparing fail */
    bool keeps_ranges;         /* only for a chat that is rendered and not run */
    bool stream;
    bool overflows_context; /* why it could not be prepared */
};

/* One greedy choice, with everything else off and no prompt yet. */
struct completion completion_new(void);
void completion_free(struct completion *completion);
/* The defaults of a route that answers with an assistant's message. */
void completion_expect_chat(struct completion *completion);

/* True if rendering or preparing it can take long, however short the body was. */
bool completion_is_slow(const struct completion *completion);
/* Makes messages the one prompt, and tokenizes it. Comes before completion_prepare. */
bool completion_render(struct completion *completion, const struct served_model *model,
                       struct error *error);
/* Tokenizes, compiles the grammar, fills in defaults and checks all that request.h asks. */
bool completion_prepare(struct completion *completion, const struct served_model *model,
                        struct error *error);
/* Frees the tools and the schema, which a prepared completion no longer needs. */
void completion_drop_trees(struct completion *completion);
/* Roughly what a prepared completion and the engine's copies of it take while they wait. */
size_t completion_count_bytes(const struct completion *completion);

/* Frees the encoding. */
struct token_list completion_take_ids(struct encoding *encoding);
/* Fails, naming `place`, on an id that is not below `vocabulary`. */
bool completion_check_tokens(struct token_list tokens, const char *place, int vocabulary,
                             struct error *error);
/* The name that its reply carries. */
const char *completion_model_name(const struct completion *completion,
                                  const struct served_model *model);
int completion_count_choices(const struct completion *completion);
const struct prompt *completion_prompt(const struct completion *completion, int choice);
/* How each choice of a prepared completion becomes text. It points into the completion. */
struct output_options completion_output_options(const struct completion *completion);
/* The engine's view of one choice of a prepared completion, which it points into. Its seed depends
 * only on the completion's and on `choice % n`, and the first is the completion's own. */
struct request completion_request(const struct completion *completion, int choice, uint64_t id);

/* ---- completion_embedding.c ---- */

/* Gives each prompt of the completion its tokens, none of which overflows the model's limit. */
bool completion_prepare_inputs(struct completion *completion, const struct served_model *model,
                               struct error *error);
/* Returns the reply's `dimensions` values, for the caller to free, or NULL if one is not finite. */
float *completion_finish_vector(const struct completion *completion, const double *pooled);

/* ---- completion_logprobs.c ---- */

/* Sets `reports_processed` in a completion that is otherwise prepared. Refuses one that wants
 * processed logprobs which the sampler cannot give. */
bool completion_prepare_logprobs(struct completion *completion, const struct served_model *model,
                                 struct error *error);

#endif
