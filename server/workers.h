/* Threads for work that would stall the loop, such as parsing and tokenizing a large body. Called
 * on the loop's thread. */
#ifndef GANNET_SERVER_WORKERS_H
#define GANNET_SERVER_WORKERS_H

#include "server/loop.h"

/* `work` runs on a worker, with the context of `done`; then `done` runs on the loop. */
struct job {
    void (*work)(void *context);
    struct task done;
    struct job *next; /* the workers' */
};

struct workers;

struct workers *workers_start(struct loop *loop, int n_threads);
/* Finishes the work of every job. Their `done` may still be posted on return. */
void workers_stop(struct workers *workers);

/* The caller keeps the job alive until `done` runs. Jobs begin in the order given. */
void workers_run(struct workers *workers, struct job *job);

#endif
