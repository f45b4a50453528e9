/* Submits each choice of a request to the engine, and routes the engine's events back to the
 * request's generation. The engine's thread only queues events and wakes the event loop, which
 * hands them out for a bounded time each turn. An event names its request by id, so one for a
 * client that has left, or for a text that a stop string has ended, finds nothing and is dropped.
 * Called on the loop's thread, except where stated. */
#ifndef GANNET_SERVER_GENERATE_RELAY_H
#define GANNET_SERVER_GENERATE_RELAY_H

#include "server/generate/generation.h"

struct relay;

/* `wake`, which any thread may call, must have the loop call relay_hand_out once. */
struct relay *relay_new(void (*wake)(void *context), void *context);
/* After the engine has closed and the loop has run what was posted. */
void relay_free(struct relay *relay);

/* The engine's `on_events`, with the relay as its context. */
void relay_on_events(void *context, const struct event *events, size_t n_events);
/* Gives queued events to their subscribers, and wakes the loop again if time runs out first. */
void relay_hand_out(void *context);

struct subscriber {
    struct generation *generation;
    struct record *record;
    /* Called after each event. If `has_ended`, the subscription is already cancelled. */
    void (*on_event)(void *context, bool has_ended);
    void *context;
};

/* One request's ids, and where their events go. */
struct subscription;

struct subscription *relay_subscribe(struct relay *relay, struct engine *engine,
                                     struct subscriber subscriber);
/* Any thread, once. The engine copies the prompt for each choice, which can take long. */
enum submit_result relay_submit(struct subscription *subscription);
/* Stops the events and the engine's work, even during relay_submit. Harmless a second time. */
void relay_cancel(struct subscription *subscription);
/* Once it is cancelled, and not during relay_submit. */
void relay_unsubscribe(struct subscription *subscription);

#endif
