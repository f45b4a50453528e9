/* A body's way from bytes to an answer or an order. Called on the loop's thread; a worker reads a
 * large body, renders messages and compiles grammars. */
#ifndef GANNET_SERVER_API_POST_H
#define GANNET_SERVER_API_POST_H

#include "server/api/service.h"

struct post_action {
    const struct dialect *dialect;
    /* Answers from the body alone, on any thread. Without it, the body orders a generation. */
    bool (*answer)(const cJSON *body, const struct served_model *model, struct buffer *out,
                   enum failure *failure, struct error *error);
    bool (*is_slow)(const cJSON *body); /* optional: whether `answer` is, on a short body */
    int key_number;                     /* of the request's API key; see keys_admit */
};

/* Takes the body's memory, and sees the exchange through. */
void post_start(const struct service *service, struct post_action action, struct exchange *exchange,
                struct buffer *body);

#endif
