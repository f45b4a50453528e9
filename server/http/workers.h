/* Threads for work that would stall the loop, such as parsing and tokenizing a large body. Called
 * on the loop's thread. */
#ifndef GANNET_SERVER_HTTP_WORKERS_H
#define GANNET_SERVER_HTTP_WORKERS_H

#include <stdbool.h>
#include <stddef.h>

#include "server/http/loop.h"

/* `work` runs on a worker, with the context of `done`; then `done` runs on the loop. */
struct job {
    void (*work)(void *context);
    struct task done;
    size_t n_bytes;   /* what it holds while it waits */
    struct job *next; /* the workers' */
};

struct workers;

struct workers *workers_start(struct loop *loop, int n_threads, size_t max_waiting_bytes);
/* Finishes the work of every job. Their `done` may still be posted on return. */
void workers_stop(struct workers *workers);

/* The caller keeps the job alive until `done` runs. Jobs begin in the order given. Returns
 * false if others wait and this one would take them past `max_waiting_bytes`. */
bool workers_run(struct workers *workers, struct job *job);

#endif
