/* The kinds of error that a request can get. Each dialect maps them to its statuses and codes. */
#ifndef GANNET_SERVER_HTTP_FAILURE_H
#define GANNET_SERVER_HTTP_FAILURE_H

#include "base/error.h"
#include "base/json_writer.h"

enum failure {
    FAILURE_BAD_JSON,
    FAILURE_INVALID,
    FAILURE_CONTEXT,  /* a prompt and its new tokens do not fit */
    FAILURE_TEMPLATE, /* there is no chat template, or it refused the messages */
    FAILURE_NOT_FOUND,
    FAILURE_WRONG_METHOD,
    FAILURE_TOO_LARGE,
    FAILURE_ENCODING, /* of the body */
    FAILURE_OVERLOADED,
    FAILURE_UNAVAILABLE, /* loading, or shutting down */
    FAILURE_GENERATION,
    FAILURE_UNAUTHORIZED,
    FAILURE_FORBIDDEN, /* for its Origin or Host */
    FAILURE_TOO_SLOW,  /* the client, in sending or in reading */
};

/* Writes the JSON of an error, and returns the HTTP status that goes with it. */
typedef int failure_writer(enum failure failure, const struct error *error,
                           struct json_writer *json);

#endif
