#include "server/relay.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "server/generation.h"

enum {
    /* Ids count up, so they spread evenly, and chains stay short at any number of connections. */
    N_BUCKETS = 1 << 14
};

struct event_list {
    struct event *events;
    size_t count;
    size_t capacity;
};

/* A request whose reply is still wanted. */
struct entry {
    uint64_t id;
    struct generation *generation;
    struct relay *relay;
    struct engine *engine;
    struct entry *next;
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

static void forget(struct entry *entry) {
    *find_link(entry->relay, entry->id) = entry->next;
    generation_free(entry->generation);
    free(entry);
}

static void cancel(void *context) {
    struct entry *entry = context;
    engine_cancel(entry->engine, entry->id);
    forget(entry);
}

static void hand_out_events(void *context) {
    struct relay *relay = context;
    pthread_mutex_lock(&relay->mutex);
    struct event_list batch = relay->arrived;
    relay->arrived = relay->taken;
    relay->arrived.count = 0;
    relay->taken = batch;
    pthread_mutex_unlock(&relay->mutex);

    for (size_t i = 0; i < batch.count; i++) {
        const struct event *event = &batch.events[i];
        struct entry *entry = *find_link(relay, event->request_id);
        if (entry == NULL || !generation_take(entry->generation, event)) {
            continue;
        }
        if (event->finish == FINISH_NONE) {
            cancel(entry);
        } else {
            forget(entry);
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
    struct request request = completion_request(&order->completion, ++relay->last_id);
    enum submit_result result = engine_submit(engine, &request, 1);
    if (result == SUBMIT_ACCEPTED) {
        struct entry *entry = memory_new(1, sizeof(*entry));
        entry->id = request.id;
        entry->generation = generation_new(model, order, exchange);
        entry->relay = relay;
        entry->engine = engine;
        *find_link(relay, entry->id) = entry;
        http_on_gone(exchange, cancel, entry);
    }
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
