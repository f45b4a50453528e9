/* Parses a POST body, then replies at once or submits a request to the engine. Called on the event
 * loop's thread; a worker parses a large body, renders messages and compiles grammars, and gives
 * that up if the client leaves. */
#ifndef GANNET_SERVER_API_POST_H
#define GANNET_SERVER_API_POST_H

#include "server/api/answer.h"
#include "server/api/dialect.h"
#include "server/api/service.h"

struct post_action {
    const struct dialect *dialect;
    /* Optional: the dialect of a body, in place of that one. */
    const struct dialect *(*choose)(const cJSON *body);
    answerer *answer;                   /* without it, the body asks for a generation */
    bool (*is_slow)(const cJSON *body); /* optional: whether `answer` is, on a short body */
    int key_number;                     /* of the request's API key; see keys_admit */
};

/* Takes the body's memory, and sees the exchange through. */
void post_start(const struct service *service, struct post_action action, struct exchange *exchange,
                struct buffer *body);

#endif
