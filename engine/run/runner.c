#include "engine/run/runner.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "base/memory.h"
#include "base/system.h"
#include "engine/run/graphs.h"
#include "engine/run/pooler.h"
#include "engine/run/prefixes.h"
#include "engine/schedule/sequence.h"

enum {
    MAX_DEPTH = 2
};

/* Of a step's time. The rest is for the masks' overrun and for planning the next step. */
static const double MASKS_SHARE = 0.7;

_Static_assert((int)MAX_DEPTH <= (int)DEVICE_EVENTS, "each step in flight has an event");

/* A step in flight. Its index is also that of the event that follows it. */
struct flight {
    struct step step;
    char *input;                   /* pinned */
    int32_t *recalled;             /* pinned */
    struct sample_result *results; /* pinned */
    char *hidden_states;           /* pinned; only for an embedding model */
    struct sample_batch samples;
    bool is_sampled; /* its sampling has been enqueued */
};

struct runner {
    struct forward *forward;
    struct device *device;
    int n_groups;
    int max_spans; /* of a batch */
    char *input;   /* one buffer serves every step, as the copies keep the queue's order */
    struct graphs *graphs;
    struct shared_prefix *prefixes; /* [n_groups, max_spans] */
    uint32_t *staged_masks;         /* pinned, and filled only when no earlier step is in flight */
    uint32_t *masks;
    struct flight flights[MAX_DEPTH];
    int depth;
    int oldest;
    int n_in_flight;
    double oldest_began_seconds;
    double last_step_seconds[2];
};

static void recall_histories(const struct runner *runner, const struct flight *flight) {
    const struct history *history = &runner->forward->history;
    int32_t *staged = flight->recalled;
    for (int i = 0; i < flight->step.n_spans; i++) {
        const struct step_span *span = &flight->step.spans[i];
        if (span->n_recalled > 0) {
            size_t n_bytes = span->n_recalled * sizeof(int32_t);
            memcpy(staged, span->sequence->tokens, n_bytes);
            runner->device->calls->copy(runner->device,
                                        history->tokens + (size_t)span->slot * history->stride,
                                        staged, n_bytes);
            staged += span->n_recalled;
        }
    }
}

/* In the order of the spans, as a later one may have been given an earlier one's source. */
static void copy_forked_pages(const struct runner *runner, const struct step *step) {
    for (const struct step_span *span = step->spans; span < step->spans + step->n_spans; span++) {
        for (int group = 0; group < runner->n_groups && span->is_fork; group++) {
            const struct group_table *table = &span->table->groups[group];
            kv_cache_copy_page(&runner->forward->cache, runner->device,
                               table->pages[span->position / PAGE_TOKENS], table->copied);
        }
    }
}

/* Returns a bit for each cache group whose prefixes it has listed. */
static unsigned find_prefixes(const struct runner *runner, const struct step *step,
                              struct pack_prefixes *found) {
    const struct cache_layout *layout = &runner->forward->cache.layout;
    const struct device *device = runner->device;
    bool by_row = graphs_take_by_row(runner->graphs, step);
    unsigned groups = 0;
    for (int group = 0; group < runner->n_groups && device->shared_unit_keys > 0; group++) {
        size_t key_bytes = kv_page_bytes(device->kv_type, layout->heads[group]) / PAGE_TOKENS;
        struct sharing_rule rule = {device->shared_unit_keys,
                                    (int64_t)howmany(device->least_shared_bytes, key_bytes)};
        struct shared_prefix *own = runner->prefixes + (size_t)group * runner->max_spans;
        if (layout->groups.items[group].window == 0 &&
            prefixes_find(step, group, by_row, rule, own)) {
            found->groups[group] = own;
            groups |= 1U << group;
        }
    }
    return groups;
}

static void launch_pass(struct runner *runner, struct flight *flight) {
    struct device *device = runner->device;
    const struct step *step = &flight->step;
    struct pack_prefixes prefixes = {0};
    struct pack_shape shape = {
        .n_rows = step->n_rows,
        .n_spans = step->n_spans,
        .n_logit_rows = step->n_logit_rows,
        .has_long_spans = step->n_rows > step->n_spans,
        .n_groups = runner->n_groups,
        .n_runs = runner->forward->cache.layout.state_bytes > 0 ? step->n_spans : 0,
        .first_mtp_row = runner->forward->first_mtp_row,
        .has_adapters = lora_cache_fill(&runner->forward->lora, device, step),
        .shared_groups = find_prefixes(runner, step, &prefixes),
    };
    struct device_graph *graph = graphs_choose(runner->graphs, step, &shape);

    recall_histories(runner, flight);
    copy_forked_pages(runner, step);
    struct pack_extent extent = pack_step(flight->input, shape, step, &prefixes);
    device->calls->copy(device, runner->input, flight->input, extent.n_bytes);
    graphs_run(runner->graphs, graph, shape);
    struct pack_arrays arrays = pack_locate(runner->input, shape);
    flight->samples = (struct sample_batch){
        .n_rows = step->n_logit_rows,
        .rows = arrays.sample_rows,
        .biases = (const struct token_bias *)(runner->input + extent.biases_offset),
        .history = runner->forward->history,
        .filters = arrays.filters,
        .masks = runner->masks,
    };
    flight->is_sampled = false;
}

/* A host device has already run the pass, and a lone sequence holds up nobody. */
static double mask_deadline(const struct runner *runner, const struct step *step) {
    if (runner->device->is_host || step->n_spans == 1) {
        return INFINITY;
    }
    return runner->oldest_began_seconds +
           MASKS_SHARE * fmin(runner->last_step_seconds[0], runner->last_step_seconds[1]);
}

static void send_masks(struct runner *runner, const struct step *step) {
    int n_words = mask_words(runner->forward->model->vocabulary);
    double deadline_seconds = mask_deadline(runner, step);
    uint32_t *mask = runner->staged_masks;
    for (int i = 0; i < step->n_spans; i++) {
        const struct step_span *span = &step->spans[i];
        if (span->is_masked) {
            sequence_fill_masks(span->sequence, span->n_draft_tokens, deadline_seconds, mask,
                                n_words);
            mask += (size_t)(1 + span->n_draft_tokens) * n_words;
        }
    }
    runner->device->calls->copy(runner->device, runner->masks, runner->staged_masks,
                                (mask - runner->staged_masks) * sizeof(*mask));
}

static void launch_sampling(struct runner *runner, int index) {
    struct device *device = runner->device;
    struct flight *flight = &runner->flights[index];
    if (flight->step.n_masks > 0) {
        send_masks(runner, &flight->step);
    }
    if (flight->hidden_states != NULL) {
        size_t n_bytes =
            pooler_count_bytes(runner->forward, flight->step.n_rows, flight->step.n_logit_rows);
        device->calls->copy(device, flight->hidden_states, runner->forward->hidden_states, n_bytes);
    } else if (flight->samples.n_rows > 0) {
        device->ops->sample(device, &flight->samples, runner->forward->logits, flight->results);
    }
    device->calls->event_mark(device, index);
    flight->is_sampled = true;
}

static void sample_oldest(struct runner *runner) {
    if (runner->n_in_flight > 0 && !runner->flights[runner->oldest].is_sampled) {
        launch_sampling(runner, runner->oldest);
    }
}

bool runner_commit(struct runner *runner, struct scheduler *scheduler, struct error *error) {
    sample_oldest(runner);
    if (runner->n_in_flight == 0) {
        return true;
    }
    if (!runner->device->calls->event_wait(runner->device, runner->oldest, error)) {
        return false;
    }
    double now_seconds = system_seconds();
    runner->last_step_seconds[1] = runner->last_step_seconds[0];
    runner->last_step_seconds[0] = now_seconds - runner->oldest_began_seconds;
    runner->oldest_began_seconds = now_seconds;
    const struct flight *flight = &runner->flights[runner->oldest];
    if (flight->hidden_states != NULL) {
        pooler_take(runner->forward, &flight->step, flight->hidden_states, flight->results);
    }
    scheduler_note_time(scheduler, &flight->step, runner->last_step_seconds[0]);
    scheduler_commit(scheduler, &flight->step, flight->results);
    runner->oldest = (runner->oldest + 1) % runner->depth;
    runner->n_in_flight--;
    return true;
}

bool runner_advance(struct runner *runner, struct scheduler *scheduler, struct error *error) {
    sample_oldest(runner);
    int next = (runner->oldest + runner->n_in_flight) % runner->depth;
    if (scheduler_plan(scheduler, &runner->flights[next].step)) {
        if (runner->n_in_flight == 0) {
            runner->oldest_began_seconds = system_seconds();
        }
        launch_pass(runner, &runner->flights[next]);
        if (runner->n_in_flight == 0 || runner->flights[next].step.n_masks == 0) {
            launch_sampling(runner, next);
        }
        if (++runner->n_in_flight < runner->depth) {
            return true;
        }
    }
    return runner_commit(runner, scheduler, error);
}

static bool allocate_buffers(struct runner *runner, const struct step_limits *limits,
                             struct error *error) {
    struct device *device = runner->device;
    size_t input_bytes = pack_max_bytes(limits, &runner->forward->cache.layout.groups);
    size_t results_bytes = limits->max_logit_rows * sizeof(struct sample_result);
    for (int i = 0; i < runner->depth; i++) {
        struct flight *flight = &runner->flights[i];
        flight->step.spans = memory_new(limits->max_spans, sizeof(struct step_span));
        flight->input = device->calls->allocate_pinned(device, input_bytes, error);
        flight->recalled =
            device->calls->allocate_pinned(device, limits->max_context * sizeof(int32_t), error);
        flight->results = device->calls->allocate_pinned(device, results_bytes, error);
        if (flight->input == NULL || flight->recalled == NULL || flight->results == NULL) {
            return false;
        }
        if (runner->forward->hidden_states != NULL) {
            size_t n_bytes =
                pooler_count_bytes(runner->forward, limits->max_rows, limits->max_logit_rows);
            flight->hidden_states = device->calls->allocate_pinned(device, n_bytes, error);
            if (flight->hidden_states == NULL) {
                return false;
            }
        }
    }
    size_t masks_bytes =
        sizeof(uint32_t) * limits->max_logit_rows * mask_words(runner->forward->model->vocabulary);
    runner->input = device->calls->allocate(device, input_bytes, error);
    runner->masks = device->calls->allocate(device, masks_bytes, error);
    runner->staged_masks = device->calls->allocate_pinned(device, masks_bytes, error);
    return runner->input != NULL && runner->masks != NULL && runner->staged_masks != NULL;
}

struct runner *runner_new(struct forward *forward, const struct step_limits *limits,
                          struct error *error) {
    struct runner *runner = memory_new(1, sizeof(*runner));
    runner->forward = forward;
    runner->device = forward->device;
    runner->n_groups = forward->cache.layout.groups.count;
    runner->max_spans = limits->max_logit_rows;
    runner->prefixes =
        memory_new((size_t)runner->n_groups * runner->max_spans, sizeof(struct shared_prefix));
    runner->depth = forward->device->is_host ? 1 : MAX_DEPTH;
    if (!allocate_buffers(runner, limits, error)) {
        runner_free(runner);
        return NULL;
    }
    runner->graphs = graphs_new(forward, limits, runner->input);
    return runner;
}

void runner_free(struct runner *runner) {
    for (int i = 0; i < runner->depth; i++) {
        free(runner->flights[i].step.spans);
    }
    graphs_free(runner->graphs);
    free(runner->prefixes);
    free(runner);
}
