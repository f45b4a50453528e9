/* Work stealing: each thread starts on its own range of tasks, then takes what is left of the
 * others'. A job ends when its tasks are done, not when every thread has reported, so a thread that
 * the system has descheduled delays nobody unless it holds a task. */
#include "kernels/cpu/pool.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/system.h"

enum {
    CACHE_LINE_BYTES = 64,
    SPINS_PER_CLOCK_READ = 32,
};

/* Longer than the gaps within a step and between two steps, since a wake-up costs as much as a
 * small GEMM. */
static const double SPIN_SECONDS = 100e-6;

/* A number that threads can wait on. */
struct counter {
    atomic_uint value;
    atomic_int n_sleepers;
    pthread_mutex_t mutex;
    pthread_cond_t changed;
    char own_line[CACHE_LINE_BYTES];
};

struct worker {
    /* The range's end above its next task. One word, so that a claim cannot mix two jobs. */
    _Atomic uint64_t range;
    struct pool *pool;
    pthread_t thread;
    char own_line[CACHE_LINE_BYTES];
};

struct pool {
    struct counter n_jobs;
    struct counter n_done;
    /* Read only while holding a task, which keeps the job from epilogue. */
    pool_task *run;
    const void *context;
    atomic_bool is_closing;
    int n_threads;
    int n_started;
    struct worker *workers;
};

static void relax(void) {
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
}

static void counter_init(struct counter *counter) {
    pthread_mutex_init(&counter->mutex, NULL);
    pthread_cond_init(&counter->changed, NULL);
}

static void counter_destroy(struct counter *counter) {
    pthread_mutex_destroy(&counter->mutex);
    pthread_cond_destroy(&counter->changed);
}

static void counter_add(struct counter *counter, unsigned amount) {
    atomic_fetch_add(&counter->value, amount);
    if (atomic_load(&counter->n_sleepers) > 0) {
        pthread_mutex_lock(&counter->mutex);
        pthread_cond_broadcast(&counter->changed);
        pthread_mutex_unlock(&counter->mutex);
    }
}

/* Returns the first value seen that differs from `old`. */
static unsigned counter_wait(struct counter *counter, unsigned old) {
    double deadline = system_seconds() + SPIN_SECONDS;
    do {
        for (int i = 0; i < SPINS_PER_CLOCK_READ; i++) {
            unsigned value = atomic_load(&counter->value);
            if (value != old) {
                return value;
            }
            relax();
        }
    } while (system_seconds() < deadline);

    pthread_mutex_lock(&counter->mutex);
    atomic_fetch_add(&counter->n_sleepers, 1);
    while (atomic_load(&counter->value) == old) {
        pthread_cond_wait(&counter->changed, &counter->mutex);
    }
    atomic_fetch_sub(&counter->n_sleepers, 1);
    pthread_mutex_unlock(&counter->mutex);
    return atomic_load(&counter->value);
}

static bool has_task(uint64_t range) {
    return (uint32_t)range < (uint32_t)(range >> 32);
}

static void run_tasks(struct pool *pool, int thread) {
    unsigned n_done = 0;
    for (int i = 0; i < pool->n_threads; i++) {
        struct worker *owner = &pool->workers[(thread + i) % pool->n_threads];
        while (has_task(atomic_load(&owner->range))) {
            uint64_t range = atomic_fetch_add(&owner->range, 1);
            if (has_task(range)) {
                pool->run(pool->context, (int)(uint32_t)range, thread);
                n_done++;
            }
        }
    }
    if (n_done > 0) {
        counter_add(&pool->n_done, n_done);
    }
}

static void *work(void *argument) {
    struct worker *worker = argument;
    struct pool *pool = worker->pool;
    unsigned n_jobs = 0;
    for (;;) {
        n_jobs = counter_wait(&pool->n_jobs, n_jobs);
        if (atomic_load(&pool->is_closing)) {
            return NULL;
        }
        run_tasks(pool, (int)(worker - pool->workers));
    }
}

struct pool *pool_open(int n_threads, struct error *error) {
    struct pool *pool = memory_new(1, sizeof *pool);
    counter_init(&pool->n_jobs);
    counter_init(&pool->n_done);
    pool->n_threads = n_threads;
    pool->workers = memory_new(n_threads, sizeof *pool->workers);
    for (pool->n_started = 1; pool->n_started < n_threads; pool->n_started++) {
        struct worker *worker = &pool->workers[pool->n_started];
        worker->pool = pool;
        int status = pthread_create(&worker->thread, NULL, work, worker);
        if (status != 0) {
            error_set(error, "cannot start %d threads: %s", n_threads, strerror(status));
            pool_close(pool);
            return NULL;
        }
    }
    return pool;
}

void pool_run(struct pool *pool, int n_tasks, pool_task *run, const void *context) {
    if (n_tasks <= 1 || pool->n_threads == 1) {
        for (int task = 0; task < n_tasks; task++) {
            run(context, task, 0);
        }
        return;
    }
    pool->run = run;
    pool->context = context;
    unsigned target = atomic_load(&pool->n_done.value) + n_tasks;
    for (int i = 0; i < pool->n_threads; i++) {
        uint64_t first = (uint64_t)n_tasks * i / pool->n_threads;
        uint64_t end = (uint64_t)n_tasks * (i + 1) / pool->n_threads;
        atomic_store_explicit(&pool->workers[i].range, end << 32 | first, memory_order_release);
    }
    counter_add(&pool->n_jobs, 1);
    run_tasks(pool, 0);
    for (unsigned n_done = atomic_load(&pool->n_done.value); n_done != target;) {
        n_done = counter_wait(&pool->n_done, n_done);
    }
}

void pool_close(struct pool *pool) {
    atomic_store(&pool->is_closing, true);
    counter_add(&pool->n_jobs, 1);
    for (int i = 1; i < pool->n_started; i++) {
        pthread_join(pool->workers[i].thread, NULL);
    }
    counter_destroy(&pool->n_jobs);
    counter_destroy(&pool->n_done);
    free(pool->workers);
    free(pool);
}
