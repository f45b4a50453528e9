#include <semaphore.h>

#include "server/http/workers.h"
#include "tests/unit/suite.h"

/* A job that runs until the test lets it end. */
struct gate {
    struct job job;
    sem_t begun;
    sem_t may_end;
    bool is_done;
};

static void wait_at_gate(void *context) {
    struct gate *gate = context;
    sem_post(&gate->begun);
    sem_wait(&gate->may_end);
}

static void note_done(void *context) {
    struct gate *gate = context;
    gate->is_done = true;
}

static bool run(struct workers *workers, struct gate *gate, size_t n_bytes, bool is_small) {
    *gate = (struct gate){.job = {.work = wait_at_gate,
                                  .done = {.run = note_done, .context = gate},
                                  .n_bytes = n_bytes,
                                  .is_small = is_small}};
    sem_init(&gate->begun, 0, 0);
    sem_init(&gate->may_end, 0, 0);
    return workers_run(workers, &gate->job);
}

START_TEST(small_job_passes_a_full_line) {
    struct loop *loop = loop_new();
    struct workers *workers = workers_start(loop, 1, 100);
    struct gate running;
    struct gate waiting;
    struct gate refused;
    struct gate small;
    ck_assert(run(workers, &running, 100, false));
    sem_wait(&running.begun);
    ck_assert(run(workers, &waiting, 100, false));
    ck_assert(!run(workers, &refused, 1, false));
    ck_assert(run(workers, &small, 1, true));
    sem_wait(&small.begun);
    ck_assert(!workers_cancel(workers, &running.job));
    ck_assert(workers_cancel(workers, &waiting.job));
    sem_post(&small.may_end);
    sem_post(&running.may_end);
    workers_stop(workers);
    loop_turn(loop, 0);
    ck_assert(running.is_done && small.is_done && !waiting.is_done);
    loop_free(loop);
}

/* Jobs begin in order, so by the time the second small one has a thread, the one that takes any
 * job has passed over the second large one. */
START_TEST(huge_jobs_run_one_at_a_time) {
    struct loop *loop = loop_new();
    struct workers *workers = workers_start(loop, 2, SIZE_MAX);
    struct gate gates[4];
    for (int i = 0; i < 4; i++) {
        ck_assert(run(workers, &gates[i], WORKERS_MAX_RUNNING_BYTES, i >= 2));
        if (i != 1) {
            sem_wait(&gates[i].begun);
        }
    }
    ck_assert_int_ne(sem_trywait(&gates[1].begun), 0);
    for (int i = 0; i < 4; i++) {
        sem_post(&gates[i].may_end);
    }
    workers_stop(workers);
    loop_turn(loop, 0);
    ck_assert(gates[1].is_done);
    loop_free(loop);
}

Suite *test_suite(void) {
    TCase *cases = tcase_create("workers");
    tcase_add_test(cases, small_job_passes_a_full_line);
    tcase_add_test(cases, huge_jobs_run_one_at_a_time);
    Suite *suite = suite_create("workers");
    suite_add_tcase(suite, cases);
    return suite;
}
