/* Carries orders to the engine, and its events back to the loop. The engine's thread only queues
 * them and wakes the loop. An event names its request by id, so one for a client that has left, or
 * for a text that a stop string has ended, finds nothing and is dropped. */
#ifndef GANNET_SERVER_API_RELAY_H
#define GANNET_SERVER_API_RELAY_H

#include "server/api/dialect.h"
#include "server/http/http.h"

struct relay;

struct relay *relay_new(struct loop *loop);
/* After the engine has closed and the loop has run what was posted. */
void relay_free(struct relay *relay);

/* The engine's `on_events`, with the relay as its context. */
void relay_on_events(void *context, const struct event *events, size_t n_events);

/* If the engine accepts the order, takes what that owns and sees the exchange through. Called on
 * the loop's thread. */
enum submit_result relay_submit(struct relay *relay, struct engine *engine,
                                const struct served_model *model, const struct order *order,
                                struct exchange *exchange);

#endif
