#include "server/http/workers.h"

#include <pthread.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/memory.h"

struct workers {
    struct loop *loop;
    pthread_t *threads;
    int n_threads;
    size_t max_waiting_bytes;
    pthread_mutex_t mutex; /* guards all below */
    pthread_cond_t changed;
    struct job *first;
    struct job **tail;
    size_t n_waiting_bytes;
    bool stopping;
};

/* NULL once the workers are stopping and no job is left. */
static struct job *take_job(struct workers *workers) {
    pthread_mutex_lock(&workers->mutex);
    while (workers->first == NULL && !workers->stopping) {
        pthread_cond_wait(&workers->changed, &workers->mutex);
    }
    struct job *job = workers->first;
    if (job != NULL) {
        workers->first = job->next;
        workers->n_waiting_bytes -= job->n_bytes;
    }
    if (workers->first == NULL) {
        workers->tail = &workers->first;
    }
    pthread_mutex_unlock(&workers->mutex);
    return job;
}

static void *work(void *context) {
    struct workers *workers = context;
    for (struct job *job = take_job(workers); job != NULL; job = take_job(workers)) {
        job->work(job->done.context);
        loop_post(workers->loop, &job->done);
    }
    return NULL;
}

struct workers *workers_start(struct loop *loop, int n_threads, size_t max_waiting_bytes) {
    struct workers *workers = memory_new(1, sizeof(*workers));
    workers->loop = loop;
    workers->threads = memory_new((size_t)n_threads, sizeof(pthread_t));
    workers->n_threads = n_threads;
    workers->max_waiting_bytes = max_waiting_bytes;
    pthread_mutex_init(&workers->mutex, NULL);
    pthread_cond_init(&workers->changed, NULL);
    workers->tail = &workers->first;
    for (int i = 0; i < n_threads; i++) {
        REQUIRE(pthread_create(&workers->threads[i], NULL, work, workers) == 0);
    }
    return workers;
}

void workers_stop(struct workers *workers) {
    pthread_mutex_lock(&workers->mutex);
    workers->stopping = true;
    pthread_cond_broadcast(&workers->changed);
    pthread_mutex_unlock(&workers->mutex);
    for (int i = 0; i < workers->n_threads; i++) {
        pthread_join(workers->threads[i], NULL);
    }
    pthread_cond_destroy(&workers->changed);
    pthread_mutex_destroy(&workers->mutex);
    free(workers->threads);
    free(workers);
}

bool workers_run(struct workers *workers, struct job *job) {
    pthread_mutex_lock(&workers->mutex);
    bool has_room = workers->first == NULL ||
                    workers->n_waiting_bytes + job->n_bytes <= workers->max_waiting_bytes;
    if (has_room) {
        workers->n_waiting_bytes += job->n_bytes;
        job->next = NULL;
        *workers->tail = job;
        workers->tail = &job->next;
        pthread_cond_signal(&workers->changed);
    }
    pthread_mutex_unlock(&workers->mutex);
    return has_room;
}
