/* A thread pool for work that would stall the event loop, such as parsing and tokenizing a large
 * body. Small jobs have a queue and a thread of their own, so that they never wait behind large
 * ones. Large jobs take many times their size in memory while they run, so they run together only
 * up to WORKERS_MAX_RUNNING_BYTES. Called on the loop's thread. */
#ifndef GANNET_SERVER_HTTP_WORKERS_H
#define GANNET_SERVER_HTTP_WORKERS_H

#include <stdbool.h>
#include <stddef.h>
#include <sys/queue.h>

#include "server/http/loop.h"

enum {
    WORKERS_MAX_RUNNING_BYTES = 5 << 20 /* of `n_bytes`; a larger job runs alone */
};

/* `work` runs on a worker, with the context of `done`; then `done` runs on the loop. */
struct job {
    void (*work)(void *context);
    struct task done;
    size_t n_bytes; /* what it holds while it waits */
    bool is_small;

    /* The rest is the workers'. */
    TAILQ_ENTRY(job) link;
    uint64_t ticket;
    bool is_waiting;
};

struct workers;

/* Starts `n_threads` for any job, and one more for small jobs. */
struct workers *workers_start(struct loop *loop, int n_threads, size_t max_waiting_bytes);
/* Finishes the work of every job. Their `done` may still be posted on return. */
void workers_stop(struct workers *workers);

/* The caller keeps the job alive until `done` runs. Jobs of one size begin in the order given.
 * Returns false if others of its size wait, and it would take them past `max_waiting_bytes`. */
bool workers_run(struct workers *workers, struct job *job);
/* Puts it ahead of all that wait. For the second step of a request that has waited once. */
void workers_run_first(struct workers *workers, struct job *job);
/* Returns true if the job had not begun. Then neither `work` nor `done` will run. */
bool workers_cancel(struct workers *workers, struct job *job);

#endif
