/* Parses the body of /v1/responses into a completion. Any thread. */
#ifndef GANNET_SERVER_API_OPENAI_RESPONSES_REQUEST_H
#define GANNET_SERVER_API_OPENAI_RESPONSES_REQUEST_H

#include "server/api/openai/responses_tools.h"

/* What the reply needs to know of the request. */
struct responses_reply_options {
    struct responses_tools tools; /* the caller frees them, even after a failure */
    bool parallel_tool_calls;
    struct warnings warnings;
};

bool responses_request_read(const cJSON *body, const struct served_model *model,
                            struct completion *completion, struct responses_reply_options *options,
                            struct error *error);

#endif
