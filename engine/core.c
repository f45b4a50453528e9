#include "engine/core.h"

#include <stdlib.h>
#include <sys/param.h>

#include "base/memory.h"
#include "base/system.h"
#include "engine/sequence.h"
#include "engine/sizing.h"

static bool load_weights(struct model *model, struct device *device,
                         const struct step_limits *limits, struct error *error) {
    struct workload workload = {
        .hidden = model->hidden,
        .intermediate = model->intermediate,
        .vocabulary = model->vocabulary,
        .heads = model->heads,
        .max_context = limits->max_context,
        .max_rows = limits->max_rows,
        .max_spans = limits->max_spans,
        .max_logit_rows = limits->max_logit_rows,
    };
    if (!device->calls->reserve(device, &workload, error) ||
        !sizing_check_weights(model, device, error)) {
        return false;
    }
    int n_weights;
    struct weight **weights = model_list_weights(model, &n_weights);
    bool ok = device->calls->load(device, weights, n_weights, error);
    free(weights);
    return ok;
}

static bool allocate_pool(struct core *core, const struct engine_options *options,
                          size_t free_at_start, struct error *error) {
    struct device *device = core->forward.device;
    struct memory_account memory;
    device->calls->memory(device, &memory.free, &memory.total);
    memory.used = free_at_start - MIN(memory.free, free_at_start);
    if (device->is_host) {
        memory.total = system_memory_bytes();
        memory.used = core->forward.model->weight_bytes;
    }
    int n_pages = sizing_choose_pool(options, device->is_host, memory,
                                     forward_page_bytes(&core->forward), &core->limits, error);
    if (n_pages == 0 || !forward_allocate_cache(&core->forward, n_pages, error)) {
        return false;
    }
    core->scheduler = scheduler_new(&core->limits, n_pages);
    return true;
}

/* Two tokens in and two out take both the direct and the recorded pass. */
static bool warm_up(struct core *core, struct error *error) {
    static const int32_t prompt[2] = {0, 0};
    int n_tokens = MIN(2, core->limits.max_context / 2);
    struct request request = {
        .prompt = prompt,
        .n_prompt = n_tokens,
        .max_tokens = n_tokens,
        .sampling = {.repetition_penalty = 1, .top_p = 1},
    };
    scheduler_add(core->scheduler, sequence_new(&request));
    while (core_is_busy(core)) {
        if (!runner_advance(core->runner, core->scheduler, error)) {
            return error_prefix(error, "the first step failed");
        }
    }
    size_t n_events;
    scheduler_take_events(core->scheduler, &n_events);
    return true;
}

struct core *core_open(struct model *model, struct device *device,
                       const struct engine_options *options, struct error *error) {
    struct core *core = memory_new(1, sizeof(*core));
    size_t free_bytes;
    size_t total_bytes;
    device->calls->memory(device, &free_bytes, &total_bytes);
    bool has_limits = sizing_choose_limits(model, options, device->is_host, &core->limits, error);
    if (has_limits && !device->is_host) {
        sizing_bound_context(model, options, free_bytes, &core->limits);
    }
    if (has_limits && load_weights(model, device, &core->limits, error) &&
        forward_init(&core->forward, device, model, &core->limits, error)) {
        core->runner = runner_new(&core->forward, &core->limits, error);
    }
    if (core->runner == NULL || !allocate_pool(core, options, free_bytes, error) ||
        !warm_up(core, error)) {
        core_close(core);
        return NULL;
    }
    return core;
}

void core_close(struct core *core) {
    if (core->scheduler != NULL) {
        scheduler_free(core->scheduler);
    }
    if (core->runner != NULL) {
        runner_free(core->runner);
    }
    free(core);
}

bool core_is_busy(const struct core *core) {
    struct scheduler_counts counts = scheduler_counts(core->scheduler);
    return counts.n_waiting + counts.n_running > 0;
}
