#include "engine/runner.h"

#include <stdlib.h>
#include <sys/param.h>

#include "base/memory.h"
#include "engine/pack.h"

enum {
    MAX_DEPTH = 2,
    FINE_BUCKET_ROWS = 8,
    FINE_BUCKETS_END = 128,
    COARSE_BUCKET_ROWS = 16,
};

_Static_assert((int)MAX_DEPTH <= (int)DEVICE_EVENTS, "each step in flight has an event");

/* A step in flight. Its index is also that of the event that follows it. */
struct flight {
    struct step step;
    char *input;                   /* pinned */
    struct sample_result *results; /* pinned */
};

/* The forward pass over steps of one shape. */
struct pass {
    const struct runner *runner;
    struct pack_shape shape;
    struct recording *recording;
};

struct runner {
    const struct forward *forward;
    struct device *device;
    int max_spans;
    char *input;           /* one block serves every step, as the copies keep the queue's order */
    struct pass *recorded; /* [max_spans + 1], by row count */
    struct flight flights[MAX_DEPTH];
    int depth;
    int oldest;
    int n_in_flight;
};

static void enqueue_pass(void *context) {
    const struct pass *pass = context;
    struct pack_arrays arrays = pack_locate(pass->runner->input, pass->shape);
    struct batch batch = {
        .n_rows = pass->shape.n_rows,
        .n_spans = pass->shape.n_spans,
        .has_long_spans = pass->shape.has_long_spans,
        .rows = arrays.rows,
        .spans = arrays.spans,
        .pages = arrays.pages,
    };
    forward_run(pass->runner->forward, &batch, pass->shape.n_logit_rows, arrays.logit_rows);
}

static int bucket_rows(const struct runner *runner, int n_rows) {
    if (runner->device->is_host || n_rows <= 2) {
        return n_rows;
    }
    int multiple = n_rows > FINE_BUCKETS_END ? COARSE_BUCKET_ROWS : FINE_BUCKET_ROWS;
    int bucket = n_rows <= 4 ? 4 : roundup(n_rows, multiple);
    return MIN(bucket, runner->max_spans);
}

static const struct pass *recorded_pass(struct runner *runner, int n_step_rows) {
    int n_rows = bucket_rows(runner, n_step_rows);
    struct pass *pass = &runner->recorded[n_rows];
    if (pass->runner == NULL) {
        *pass = (struct pass){.runner = runner, .shape = {n_rows, n_rows, n_rows, false}};
        pass->recording = runner->device->calls->record(runner->device, enqueue_pass, pass);
    }
    return pass;
}

static void launch(struct runner *runner, int index) {
    struct device *device = runner->device;
    const struct flight *flight = &runner->flights[index];
    const struct step *step = &flight->step;
    bool has_long_spans = step->n_rows > step->n_spans;
    bool replays = !has_long_spans && step->n_logit_rows == step->n_rows;
    struct pass pass = {
        .runner = runner,
        .shape = {step->n_rows, step->n_spans, step->n_logit_rows, has_long_spans},
    };
    if (replays) {
        pass = *recorded_pass(runner, step->n_rows);
    }

    struct pack_extent extent = pack_step(flight->input, pass.shape, step);
    device->calls->copy(device, runner->input, flight->input, extent.n_bytes);
    if (replays) {
        device->calls->replay(device, pass.recording);
    } else {
        enqueue_pass(&pass);
    }
    if (step->n_logit_rows > 0) {
        struct sample_batch batch = {
            .n_rows = step->n_logit_rows,
            .rows = pack_locate(runner->input, pass.shape).sample_rows,
            .biases = (const struct token_bias *)(runner->input + extent.biases_offset),
            .history = runner->forward->history,
        };
        device->ops->sample(device, &batch, runner->forward->logits, flight->results);
    }
    device->calls->event_mark(device, index);
}

bool runner_advance(struct runner *runner, struct scheduler *scheduler, struct error *error) {
    int next = (runner->oldest + runner->n_in_flight) % runner->depth;
    if (scheduler_plan(scheduler, &runner->flights[next].step)) {
        launch(runner, next);
        if (++runner->n_in_flight < runner->depth) {
            return true;
        }
    }
    if (runner->n_in_flight == 0) {
        return true;
    }
    if (!runner->device->calls->event_wait(runner->device, runner->oldest, error)) {
        return false;
    }
    const struct flight *flight = &runner->flights[runner->oldest];
    scheduler_commit(scheduler, &flight->step, flight->results);
    runner->oldest = (runner->oldest + 1) % runner->depth;
    runner->n_in_flight--;
    return true;
}

static bool allocate_buffers(struct runner *runner, const struct step_limits *limits,
                             struct error *error) {
    struct device *device = runner->device;
    size_t input_bytes = pack_max_bytes(limits);
    size_t results_bytes = limits->max_logit_rows * sizeof(struct sample_result);
    for (int i = 0; i < runner->depth; i++) {
        struct flight *flight = &runner->flights[i];
        flight->step.spans = memory_new(limits->max_spans, sizeof(struct step_span));
        flight->input = device->calls->allocate_pinned(device, input_bytes, error);
        if (flight->input == NULL) {
            return false;
        }
        flight->results = device->calls->allocate_pinned(device, results_bytes, error);
        if (flight->results == NULL) {
            return false;
        }
    }
    runner->input = device->calls->allocate(device, input_bytes, error);
    return runner->input != NULL;
}

struct runner *runner_new(const struct forward *forward, const struct step_limits *limits,
                          struct error *error) {
    struct runner *runner = memory_new(1, sizeof(*runner));
    runner->forward = forward;
    runner->device = forward->device;
    runner->max_spans = limits->max_spans;
    runner->recorded = memory_new(limits->max_spans + 1, sizeof(struct pass));
    runner->depth = forward->device->is_host ? 1 : MAX_DEPTH;
    if (!allocate_buffers(runner, limits, error)) {
        runner_free(runner);
        return NULL;
    }
    return runner;
}

void runner_free(struct runner *runner) {
    for (int i = 0; i < runner->depth; i++) {
        free(runner->flights[i].step.spans);
    }
    free(runner->recorded);
    free(runner);
}
