#include "server/api/relay.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/system.h"
#include "server/api/generation.h"

enum {
    /* Ids count up, so they spread evenly, and chains stay short at any number of connections. */
    N_BUCKETS = 1 << 14
};

struct event_list {
    struct event *events;
    size_t count;
    size_t capacity;
};

/* One choice of an order: a request to the engine. */
struct entry {
    uint64_t id;
    struct flight *flight; /* NULL once its events are no longer wanted */
    struct entry *next;
};

/* An order whose reply is still wanted. */
struct flight {
    struct generation *generation;
    struct relay *relay;
    struct engine *engine;
    int n_entries;
    struct entry entries[];
};

struct relay {
    struct loop *loop;
    struct task on_arrival; /* posted while `arrived` is not empty */
    pthread_mutex_t mutex;  /* guards `arrived` */
    struct event_list arrived;
    struct event_list taken;
    uint64_t last_id;
    struct entry *buckets[N_BUCKETS];
};

/* The link that points at the entry, or at NULL if there is none. */
static struct entry **find_link(struct relay *relay, uint64_t id) {
    struct entry **link = &relay->buckets[id % N_BUCKETS];
    while (*link != NULL && (*link)->id != id) {
        link = &(*link)->next;
    }
    return link;
}

/* Cancelling is harmless if the engine has ended the request itself. */
static void end_entry(struct entry *entry) {
    engine_cancel(entry->flight->engine, entry->id);
    *find_link(entry->flight->relay, entry->id) = entry->next;
    entry->flight = NULL;
}

static void end_flight(void *context) {
    struct flight *flight = context;
    for (int i = 0; i < flight->n_entries; i++) {
        if (flight->entries[i].flight != NULL) {
            end_entry(&flight->entries[i]);
        }
    }
    generation_free(flight->generation);
    free(flight);
}

static void hand_out_events(void *context) {
    struct relay *relay = context;
    pthread_mutex_lock(&relay->mutex);
    struct event_list batch = relay->arrived;
    relay->arrived = relay->taken;
    relay->arrived.count = 0;
    relay->taken = batch;
    pthread_mutex_unlock(&relay->mutex);

    double now_seconds = system_seconds();
    for (size_t i = 0; i < batch.count; i++) {
        const struct event *event = &batch.events[i];
        struct entry *entry = *find_link(relay, event->request_id);
        if (entry == NULL) {
            continue;
        }
        struct flight *flight = entry->flight;
        enum progress progress =
            generation_take(flight->generation, (int)(entry - flight->entries), event, now_seconds);
        if (progress == PROGRESS_REPLY_ENDED) {
            end_flight(flight);
        } else if (progress == PROGRESS_CHOICE_ENDED) {
            end_entry(entry);
        }
    }
}

void relay_on_events(void *context, const struct event *events, size_t n_events) {
    if (n_events == 0) {
        return;
    }
    struct relay *relay = context;
    struct event_list *list = &relay->arrived;
    pthread_mutex_lock(&relay->mutex);
    bool was_empty = list->count == 0;
    list->events =
        memory_grow(list->events, &list->capacity, list->count + n_events, sizeof(*events));
    memcpy(list->events + list->count, events, n_events * sizeof(*events));
    list->count += n_events;
    pthread_mutex_unlock(&relay->mutex);
    if (was_empty) {
        loop_post(relay->loop, &relay->on_arrival);
    }
}

enum submit_result relay_submit(struct relay *relay, struct engine *engine,
                                const struct served_model *model, const struct order *order,
                                struct exchange *exchange) {
    int n_choices = completion_count_choices(&order->completion);
    struct request *requests = memory_new((size_t)n_choices, sizeof(*requests));
    for (int i = 0; i < n_choices; i++) {
        requests[i] = completion_request(&order->completion, i, ++relay->last_id);
    }
    enum submit_result result = engine_submit(engine, requests, n_choices);
    if (result == SUBMIT_ACCEPTED) {
        struct flight *flight =
            memory_new(1, sizeof(*flight) + (size_t)n_choices * sizeof(struct entry));
        flight->generation = generation_new(model, order, exchange);
        flight->relay = relay;
        flight->engine = engine;
        flight->n_entries = n_choices;
        for (int i = 0; i < n_choices; i++) {
            flight->entries[i] = (struct entry){.id = requests[i].id, .flight = flight};
            *find_link(relay, requests[i].id) = &flight->entries[i];
        }
        http_on_gone(exchange, end_flight, flight);
    }
    free(requests);
    return result;
}

struct relay *relay_new(struct loop *loop) {
    struct relay *relay = memory_new(1, sizeof(*relay));
    relay->loop = loop;
    relay->on_arrival = (struct task){.run = hand_out_events, .context = relay};
    pthread_mutex_init(&relay->mutex, NULL);
    return relay;
}

void relay_free(struct relay *relay) {
    pthread_mutex_destroy(&relay->mutex);
    free(relay->arrived.events);
    free(relay->taken.events);
    free(relay);
}
