#include "server/http/loop.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/error.h"
#include "base/memory.h"

enum {
    EVENTS_PER_TURN = 256
};

struct loop {
    int epoll;
    int wake;
    struct task on_wake;
    pthread_mutex_t mutex; /* guards the posted tasks */
    struct task *first;
    struct task **tail;
};

static void run_posted(void *context) {
    struct loop *loop = context;
    eventfd_t n_wakes = 0;
    (void)eventfd_read(loop->wake, &n_wakes);

    pthread_mutex_lock(&loop->mutex);
    struct task *task = loop->first;
    loop->first = NULL;
    loop->tail = &loop->first;
    pthread_mutex_unlock(&loop->mutex);

    while (task != NULL) {
        struct task *next = task->next;
        task->run(task->context);
        task = next;
    }
}

struct loop *loop_new(void) {
    struct loop *loop = memory_new(1, sizeof(*loop));
    loop->epoll = epoll_create1(EPOLL_CLOEXEC);
    loop->wake = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    REQUIRE(loop->epoll >= 0 && loop->wake >= 0);
    loop->on_wake = (struct task){.run = run_posted, .context = loop};
    pthread_mutex_init(&loop->mutex, NULL);
    loop->tail = &loop->first;
    loop_watch(loop, loop->wake, EPOLLIN, &loop->on_wake);
    return loop;
}

void loop_free(struct loop *loop) {
    REQUIRE(loop->first == NULL);
    pthread_mutex_destroy(&loop->mutex);
    close(loop->wake);
    close(loop->epoll);
    free(loop);
}

void loop_watch(struct loop *loop, int descriptor, uint32_t events, struct task *task) {
    struct epoll_event event = {.events = events, .data.ptr = task};
    REQUIRE(epoll_ctl(loop->epoll, EPOLL_CTL_ADD, descriptor, &event) == 0);
}

void loop_unwatch(struct loop *loop, int descriptor) {
    REQUIRE(epoll_ctl(loop->epoll, EPOLL_CTL_DEL, descriptor, NULL) == 0);
}

void loop_post(struct loop *loop, struct task *task) {
    pthread_mutex_lock(&loop->mutex);
    bool was_empty = loop->first == NULL;
    task->next = NULL;
    *loop->tail = task;
    loop->tail = &task->next;
    pthread_mutex_unlock(&loop->mutex);
    if (was_empty) {
        REQUIRE(eventfd_write(loop->wake, 1) == 0);
    }
}

void loop_turn(struct loop *loop, int timeout_ms) {
    struct epoll_event events[EVENTS_PER_TURN];
    int n_events = epoll_wait(loop->epoll, events, EVENTS_PER_TURN, timeout_ms);
    REQUIRE(n_events >= 0 || errno == EINTR);
    for (int i = 0; i < n_events; i++) {
        struct task *task = events[i].data.ptr;
        if (task != NULL) {
            task->run(task->context);
        }
    }
}
