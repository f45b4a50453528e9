#include "server/http/workers.h"

#include <pthread.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/memory.h"

enum {
    MIN_PURGED_JOB_BYTES = 256 << 10
};

/* jemalloc's, and so NULL in a build with sanitizers. */
int mallctl(const char *name, void *old_value, size_t *n_old_bytes, void *new_value,
            size_t n_new_bytes) __attribute__((weak));

struct queue {
    TAILQ_HEAD(, job) jobs;
    size_t n_bytes;
};

struct workers {
    struct loop *loop;
    pthread_t *threads;
    int n_threads;
    size_t max_waiting_bytes;
    pthread_mutex_t mutex; /* guards all below */
    pthread_cond_t has_any;
    pthread_cond_t has_small;
    struct queue large;
    struct queue small;
    size_t n_running_bytes; /* of the large jobs */
    uint64_t last_ticket;
    bool stopping;
};

static struct queue *find_queue(struct workers *workers, const struct job *job) {
    return job->is_small ? &workers->small : &workers->large;
}

static void remove_job(struct workers *workers, struct job *job) {
    struct queue *queue = find_queue(workers, job);
    TAILQ_REMOVE(&queue->jobs, job, link);
    queue->n_bytes -= job->n_bytes;
    job->is_waiting = false;
}

static struct job *find_oldest(struct workers *workers, bool only_small) {
    struct job *small = TAILQ_FIRST(&workers->small.jobs);
    struct job *large = only_small ? NULL : TAILQ_FIRST(&workers->large.jobs);
    if (large != NULL && workers->n_running_bytes > 0 &&
        workers->n_running_bytes + large->n_bytes > WORKERS_MAX_RUNNING_BYTES) {
        large = NULL;
    }
    return small == NULL || (large != NULL && large->ticket < small->ticket) ? large : small;
}

static size_t count_running_bytes(const struct job *job) {
    return job->is_small ? 0 : job->n_bytes;
}

/* NULL once the workers are stopping, and any job that is left is another thread's to take. */
static struct job *take_job(struct workers *workers, bool only_small) {
    pthread_mutex_lock(&workers->mutex);
    while (find_oldest(workers, only_small) == NULL && !workers->stopping) {
        pthread_cond_wait(only_small ? &workers->has_small : &workers->has_any, &workers->mutex);
    }
    struct job *job = find_oldest(workers, only_small);
    if (job != NULL) {
        remove_job(workers, job);
        workers->n_running_bytes += count_running_bytes(job);
    }
    pthread_mutex_unlock(&workers->mutex);
    return job;
}

/* jemalloc keeps freed pages for seconds, in an arena that the other workers cannot use. */
static void return_memory(struct workers *workers, size_t n_bytes) {
    if (n_bytes >= MIN_PURGED_JOB_BYTES && mallctl != NULL) {
        mallctl("arena.4096.purge", NULL, NULL, NULL, 0); /* MALLCTL_ARENAS_ALL */
    }
    pthread_mutex_lock(&workers->mutex);
    workers->n_running_bytes -= n_bytes;
    if (!TAILQ_EMPTY(&workers->large.jobs)) {
        pthread_cond_broadcast(&workers->has_any);
    }
    pthread_mutex_unlock(&workers->mutex);
}

static void work(struct workers *workers, bool only_small) {
    for (struct job *job = take_job(workers, only_small); job != NULL;
         job = take_job(workers, only_small)) {
        size_t n_bytes = count_running_bytes(job);
        job->work(job->done.context);
        loop_post(workers->loop, &job->done);
        return_memory(workers, n_bytes);
    }
}

static void *work_on_any(void *context) {
    work(context, false);
    return NULL;
}

static void *work_on_small(void *context) {
    work(context, true);
    return NULL;
}

struct workers *workers_start(struct loop *loop, int n_threads, size_t max_waiting_bytes) {
    struct workers *workers = memory_new(1, sizeof(*workers));
    workers->loop = loop;
    workers->n_threads = n_threads + 1;
    workers->threads = memory_new((size_t)workers->n_threads, sizeof(pthread_t));
    workers->max_waiting_bytes = max_waiting_bytes;
    pthread_mutex_init(&workers->mutex, NULL);
    pthread_cond_init(&workers->has_any, NULL);
    pthread_cond_init(&workers->has_small, NULL);
    TAILQ_INIT(&workers->large.jobs);
    TAILQ_INIT(&workers->small.jobs);
    for (int i = 0; i < workers->n_threads; i++) {
        REQUIRE(pthread_create(&workers->threads[i], NULL, i == 0 ? work_on_small : work_on_any,
                               workers) == 0);
    }
    return workers;
}

void workers_stop(struct workers *workers) {
    pthread_mutex_lock(&workers->mutex);
    workers->stopping = true;
    pthread_cond_broadcast(&workers->has_any);
    pthread_cond_broadcast(&workers->has_small);
    pthread_mutex_unlock(&workers->mutex);
    for (int i = 0; i < workers->n_threads; i++) {
        pthread_join(workers->threads[i], NULL);
    }
    pthread_cond_destroy(&workers->has_any);
    pthread_cond_destroy(&workers->has_small);
    pthread_mutex_destroy(&workers->mutex);
    free(workers->threads);
    free(workers);
}

static void announce(struct workers *workers, struct job *job) {
    find_queue(workers, job)->n_bytes += job->n_bytes;
    job->is_waiting = true;
    if (job->is_small) {
        pthread_cond_signal(&workers->has_small);
    }
    pthread_cond_signal(&workers->has_any);
}

bool workers_run(struct workers *workers, struct job *job) {
    pthread_mutex_lock(&workers->mutex);
    struct queue *queue = find_queue(workers, job);
    bool has_room =
        TAILQ_EMPTY(&queue->jobs) || queue->n_bytes + job->n_bytes <= workers->max_waiting_bytes;
    if (has_room) {
        job->ticket = ++workers->last_ticket;
        TAILQ_INSERT_TAIL(&queue->jobs, job, link);
        announce(workers, job);
    }
    pthread_mutex_unlock(&workers->mutex);
    return has_room;
}

void workers_run_first(struct workers *workers, struct job *job) {
    pthread_mutex_lock(&workers->mutex);
    job->ticket = 0;
    TAILQ_INSERT_HEAD(&find_queue(workers, job)->jobs, job, link);
    announce(workers, job);
    pthread_mutex_unlock(&workers->mutex);
}

bool workers_cancel(struct workers *workers, struct job *job) {
    pthread_mutex_lock(&workers->mutex);
    bool was_waiting = job->is_waiting;
    if (was_waiting) {
        remove_job(workers, job);
        pthread_cond_signal(&workers->has_any); /* the next may fit where this did not */
    }
    pthread_mutex_unlock(&workers->mutex);
    return was_waiting;
}
