/* The epoll event loop. Its thread owns every connection and every reply in progress, so those need
 * no locks; other threads reach it through loop_post alone. */
#ifndef GANNET_SERVER_HTTP_LOOP_H
#define GANNET_SERVER_HTTP_LOOP_H

#include <stdint.h>

/* A call for the loop to make. Its owner keeps it alive while it is posted or watching. */
struct task {
    void (*run)(void *context);
    void *context;
    struct task *next; /* the loop's */
};

struct loop;

struct loop *loop_new(void);
/* Only when nothing is posted. */
void loop_free(struct loop *loop);

/* Runs the task, if not NULL, whenever the descriptor shows one of these epoll events. */
void loop_watch(struct loop *loop, int descriptor, uint32_t events, struct task *task);
/* Only between turns, since a turn may have its task in hand. */
void loop_unwatch(struct loop *loop, int descriptor);

/* Any thread. Tasks run in the order posted; one may be posted again once it has begun. */
void loop_post(struct loop *loop, struct task *task);

/* Waits until something is ready or the time is up, and runs what is ready. */
void loop_turn(struct loop *loop, int timeout_ms);

#endif
