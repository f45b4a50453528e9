/* The reading half of the OpenAI dialect. Any thread. */
#ifndef GANNET_SERVER_API_OPENAI_OPENAI_REQUEST_H
#define GANNET_SERVER_API_OPENAI_OPENAI_REQUEST_H

#include "server/api/fields.h"

enum {
    OPENAI_NO_LOGPROBS = -1
};

/* What a request says of the reply's form, beyond what the completion holds. */
struct openai_wishes {
    bool is_chat; /* set by the caller */
    /* How many of the likeliest tokens go with each logprob, or OPENAI_NO_LOGPROBS. */
    int logprobs;
    int prompt_logprobs;
    bool tokens_as_ids;
    bool include_reasoning;
    bool include_usage;
    bool continuous_usage;
    struct warnings warnings; /* the caller frees them, even after a failure */
};

bool openai_request_read(const cJSON *body, const struct served_model *model,
                         struct completion *completion, struct openai_wishes *wishes,
                         struct error *error);
/* Whether a key names an option that is honoured, or one that is known and refused. */
bool openai_request_takes(const char *key);
bool openai_request_refuses(const char *key);

#endif
