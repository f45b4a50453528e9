/* Parses the body of /v1/completions or /v1/chat/completions, with vLLM's extra parameters, into a
 * completion. Any thread. */
#ifndef GANNET_SERVER_API_OPENAI_OPENAI_REQUEST_H
#define GANNET_SERVER_API_OPENAI_OPENAI_REQUEST_H

#include "server/api/fields.h"

enum {
    OPENAI_NO_LOGPROBS = -1
};

/* Parameters that affect only how the reply is written. */
struct openai_reply_options {
    bool is_chat; /* set by the caller */
    /* How many of the likeliest tokens go with each logprob, or OPENAI_NO_LOGPROBS. */
    int logprobs;
    int prompt_logprobs;
    bool tokens_as_ids;
    bool lists_token_ids;
    bool include_reasoning;
    bool include_usage;
    bool continuous_usage;
    struct warnings warnings;
};

bool openai_request_read(const cJSON *body, const struct served_model *model,
                         struct completion *completion, struct openai_reply_options *options,
                         struct error *error);

#endif
