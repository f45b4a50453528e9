/* A generation request from its parsing to its last byte: joins the engine's events, the dialect
 * that serializes them and the HTTP exchange, and counts the request's memory against the bound. */
#ifndef GANNET_SERVER_API_REPLY_H
#define GANNET_SERVER_API_REPLY_H

#include "server/api/dialect.h"
#include "server/api/service.h"

struct reply;

/* Any thread. Takes the prepared completion, leaving it empty, and the dialect's state. */
struct reply *reply_new(const struct service *service, const struct dialect *dialect,
                        struct completion *completion, void *state);
/* For one that was never started. Harmless for NULL. */
void reply_free(struct reply *reply);

/* On the loop's thread. Submits the request or refuses it, and gives the reply to the exchange. */
void reply_start(struct reply *reply, struct exchange *exchange, size_t n_body_bytes);

#endif
