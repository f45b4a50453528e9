/* Why a request gets an error. Each dialect has a status and a spelling for each. */
#ifndef GANNET_SERVER_HTTP_FAILURE_H
#define GANNET_SERVER_HTTP_FAILURE_H

#include "base/buffer.h"

enum failure {
    FAILURE_BAD_JSON,
    FAILURE_INVALID,
    FAILURE_CONTEXT,  /* a prompt and its new tokens do not fit */
    FAILURE_TEMPLATE, /* there is no chat template, or it refused the messages */
    FAILURE_NOT_FOUND,
    FAILURE_WRONG_METHOD,
    FAILURE_TOO_LARGE,
    FAILURE_OVERLOADED,
    FAILURE_UNAVAILABLE, /* loading, or shutting down */
    FAILURE_GENERATION,
    FAILURE_UNAUTHORIZED,
    FAILURE_TOO_SLOW, /* the client, in sending or in reading */
};

/* Appends the JSON of an error, and returns the HTTP status that goes with it. */
typedef int failure_writer(enum failure failure, const char *message, struct buffer *out);

#endif
