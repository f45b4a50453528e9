/* One order from its first event to its last byte: the engine's events become deltas, which the
 * dialect spells and the exchange carries. Runs on the loop's thread. */
#ifndef GANNET_SERVER_API_GENERATION_H
#define GANNET_SERVER_API_GENERATION_H

#include "server/api/dialect.h"
#include "server/http/http.h"

struct generation;

/* Takes what the order owns. A stream's headers wait for its first event, so that one which never
 * begins can still be refused with a status. */
struct generation *generation_new(const struct served_model *model, const struct order *order,
                                  struct exchange *exchange);
void generation_free(struct generation *generation);

enum progress {
    PROGRESS_MORE,
    PROGRESS_CHOICE_ENDED, /* which a stop string brings about before the engine knows */
    PROGRESS_REPLY_ENDED,  /* with its last choice, or with a failure of any */
};

/* Takes an event of a choice that has not ended. */
enum progress generation_take(struct generation *generation, int choice, const struct event *event,
                              double now_seconds);

#endif
