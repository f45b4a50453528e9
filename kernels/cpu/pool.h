/* A pool of threads that runs numbered tasks. One thread at a time calls it, and works too. */
#ifndef GANNET_KERNELS_CPU_POOL_H
#define GANNET_KERNELS_CPU_POOL_H

#include "base/error.h"

struct pool;

/* `thread` is below the pool's size, and no two tasks that run at once share it. */
typedef void pool_task(const void *context, int task, int thread);

/* `n_threads` counts the caller. */
struct pool *pool_open(int n_threads, struct error *error);
/* Returns when every task is done. Neighbouring tasks mostly run in order on one thread. */
void pool_run(struct pool *pool, int n_tasks, pool_task *run, const void *context);
void pool_close(struct pool *pool);

#endif
