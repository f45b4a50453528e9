/* Times the host's share of a step: planning, packing and committing a full batch of decoding
 * sequences, one step ahead as on a GPU, with queues of several lengths behind it. The prefix cache
 * starts full, so that each new page evicts one. Prints a line of JSON for each case. */
#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/memory.h"
#include "base/system.h"
#include "engine/run/pack.h"
#include "engine/schedule/scheduler.h"
#include "engine/schedule/sequence.h"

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
    .min_prefill_share = 1 << 16,
};

static const struct cache_groups GROUPS = {.page_tokens = PAGE_TOKENS, .count = 1};

struct rig {
    struct scheduler *scheduler;
    struct step_span spans[DEPTH][N_SEQUENCES];
    struct step steps[DEPTH];
    int n_planned;
    int n_requests;
    char *buffer;
    struct sample_result results[N_SEQUENCES];
};

/* Returns the number of tokens that came out. */
static size_t advance(struct rig *rig) {
    int index = rig->n_planned++ % DEPTH;
    struct step *step = &rig->steps[index];
    step->spans = rig->spans[index];
    REQUIRE(scheduler_plan(rig->scheduler, step));
    struct pack_shape shape = {.n_rows = step->n_rows,
                               .n_spans = step->n_spans,
                               .n_logit_rows = step->n_logit_rows,
                               .has_long_spans = step->n_rows > step->n_spans,
                               .n_groups = GROUPS.count};
    pack_step(rig->buffer, shape, step, NULL);
    scheduler_commit(rig->scheduler, &rig->steps[rig->n_planned % DEPTH], rig->results);
    size_t n_events;
    scheduler_take_events(rig->scheduler, &n_events);
    return n_events;
}

static int compare_times(const void *left, const void *right) {
    return (*(const double *)left > *(const double *)right) -
           (*(const double *)left < *(const double *)right);
}

/* No two prompts share a page. */
static void add_request(struct rig *rig, int n_prompt, int max_tokens) {
    int32_t prompt[MAX_CONTEXT] = {rig->n_requests};
    struct request request = {
        .id = rig->n_requests++, .prompt = prompt, .n_prompt = n_prompt, .max_tokens = max_tokens};
    scheduler_add(rig->scheduler, sequence_new(&request));
}

static void fill_cache(struct rig *rig) {
    while (scheduler_counts(rig->scheduler).n_pages_free > 1) {
        add_request(rig, PAGE_TOKENS + 1, 1);
        struct step step = {.spans = rig->spans[0]};
        REQUIRE(scheduler_plan(rig->scheduler, &step));
        scheduler_commit(rig->scheduler, &step, rig->results);
        size_t n_events;
        scheduler_take_events(rig->scheduler, &n_events);
    }
}

static void measure(int n_queued, bool caches_prefixes) {
    struct rig *rig = memory_new(1, sizeof(*rig));
    rig->scheduler = scheduler_new(&LIMITS, &GROUPS, N_SEQUENCES * step_count_pages(MAX_CONTEXT),
                                   caches_prefixes);
    rig->buffer = memory_new(pack_max_bytes(&LIMITS, &GROUPS), 1);
    if (caches_prefixes) {
        fill_cache(rig);
    }
    /* Ragged lengths give every step its share of new pages. */
    for (int i = 0; i < N_SEQUENCES + n_queued; i++) {
        int n_prompt = PROMPT_TOKENS - PAGE_TOKENS / 2 + i % PAGE_TOKENS;
        add_request(rig, n_prompt, MAX_CONTEXT - n_prompt);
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
    printf("{\"running\": %d, \"waiting\": %d, \"cached_pages\": %d, "
           "\"step_us\": {\"p50\": %.2f, \"p99\": %.2f}}\n",
           counts.n_running, counts.n_waiting, counts.n_pages_cached, us[N_TIMED_STEPS / 2],
           us[N_TIMED_STEPS * 99 / 100]);
    scheduler_free(rig->scheduler);
    free(rig->buffer);
    free(rig);
}

int main(void) {
    static const int queues[] = {0, 1000, 10000};
    measure(0, false);
    for (size_t i = 0; i < COUNT_OF(queues); i++) {
        measure(queues[i], true);
    }
    return EXIT_SUCCESS;
}
