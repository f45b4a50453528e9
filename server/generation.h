/* One order from its first event to its last byte: the engine's events become deltas, which the
 * dialect spells and the exchange carries. Runs on the loop's thread. */
#ifndef GANNET_SERVER_GENERATION_H
#define GANNET_SERVER_GENERATION_H

#include "server/dialect.h"
#include "server/http.h"

struct generation;

/* Takes what the order owns, and begins the reply if it is a stream. */
struct generation *generation_new(const struct served_model *model, const struct order *order,
                                  struct exchange *exchange);
void generation_free(struct generation *generation);

/* Returns true once the reply is complete, which a stop string makes it before the engine knows. */
bool generation_take(struct generation *generation, const struct event *event);

#endif
