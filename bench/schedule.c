/* Times the host's share of a step: planning, packing and committing a full batch of decoding
 * sequences, one step ahead as on a GPU, with queues of several lengths behind it. Prints a line of
 * JSON for each queue. */
#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/memory.h"
#include "base/system.h"
#include "engine/pack.h"
#include "engine/scheduler.h"
#include "engine/sequence.h"

enum {
    N_SEQUENCES = 512,
    PROMPT_TOKENS = 750,
    N_TIMED_STEPS = 500, /* which makes the mean context about 1,000 */
    MAX_CONTEXT = 2048,
    DEPTH = 2,
};

static const struct step_limits LIMITS = {
    .max_context = MAX_CONTEXT,
    .max_spans = N_SEQUENCES,
    .max_rows = 1 << 16,
    .max_logit_rows = N_SEQUENCES,
    .max_mixed_rows = 1 << 16,
};

struct rig {
    struct scheduler *scheduler;
    struct step_span spans[DEPTH][N_SEQUENCES];
    struct step steps[DEPTH];
    int n_planned;
    char *block;
    struct sample_result results[N_SEQUENCES];
};

/* Returns the number of tokens that came out. */
static size_t advance(struct rig *rig) {
    int index = rig->n_planned++ % DEPTH;
    struct step *step = &rig->steps[index];
    step->spans = rig->spans[index];
    REQUIRE(scheduler_plan(rig->scheduler, step));
    struct pack_shape shape = {step->n_rows, step->n_spans, step->n_logit_rows,
                               step->n_rows > step->n_spans};
    pack_step(rig->block, shape, step);
    scheduler_commit(rig->scheduler, &rig->steps[rig->n_planned % DEPTH], rig->results);
    size_t n_events;
    scheduler_take_events(rig->scheduler, &n_events);
    return n_events;
}

static int compare_times(const void *left, const void *right) {
    return (*(const double *)left > *(const double *)right) -
           (*(const double *)left < *(const double *)right);
}

static void measure(int n_queued) {
    static const int32_t prompt[PROMPT_TOKENS];
    struct rig *rig = memory_new(1, sizeof(*rig));
    rig->scheduler = scheduler_new(&LIMITS, N_SEQUENCES * step_count_pages(MAX_CONTEXT));
    rig->block = memory_new(pack_max_bytes(&LIMITS), 1);
    struct request request = {
        .prompt = prompt, .n_prompt = PROMPT_TOKENS, .max_tokens = MAX_CONTEXT - PROMPT_TOKENS};
    for (int i = 0; i < N_SEQUENCES + n_queued; i++) {
        request.id = i;
        scheduler_add(rig->scheduler, sequence_new(&request));
    }
    while (advance(rig) < N_SEQUENCES) {
    }

    double us[N_TIMED_STEPS];
    for (int i = 0; i < N_TIMED_STEPS; i++) {
        double start = system_seconds();
        REQUIRE(advance(rig) == N_SEQUENCES);
        us[i] = (system_seconds() - start) * 1e6;
    }
    qsort(us, N_TIMED_STEPS, sizeof(double), compare_times);
    struct scheduler_counts counts = scheduler_counts(rig->scheduler);
    printf("{\"running\": %d, \"waiting\": %d, \"step_us\": {\"p50\": %.2f, \"p99\": %.2f}}\n",
           counts.n_running, counts.n_waiting, us[N_TIMED_STEPS / 2], us[N_TIMED_STEPS * 99 / 100]);
    scheduler_free(rig->scheduler);
    free(rig->block);
    free(rig);
}

int main(void) {
    static const int queues[] = {0, 1000, 10000};
    for (size_t i = 0; i < COUNT_OF(queues); i++) {
        measure(queues[i]);
    }
    return EXIT_SUCCESS;
}
