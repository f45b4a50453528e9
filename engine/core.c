#include "engine/core.h"

#include <stdlib.h>
#include <sys/param.h>

#include "base/memory.h"
#include "base/system.h"
#include "engine/schedule/sequence.h"
#include "engine/schedule/sizing.h"

static bool load_weights(struct model *model, struct device *device,
                         const struct step_limits *limits, struct error *error) {
    struct workload workload = {
        .hidden = model->hidden,
        .intermediate = model_widest_mlp(model),
        .vocabulary = model->vocabulary,
        .n_groups = 1,
        .heads = {model->layers[0].attention.heads},
        .max_context = limits->max_context,
        .max_rows = limits->max_rows,
        .max_spans = limits->max_logit_rows, /* short spans are packed row by row */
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
    return ok && model_release_files(model, device->is_host, error);
}

static struct scheduler_options choose_scheduling(struct core *core,
                                                  const struct engine_options *options) {
    const struct core *draft = core->draft.core;
    struct scheduler_options chosen = {
        .caches_prefixes = options->caches_prefixes,
        .guesser = sizing_price_guesses(core->forward.model, draft ? draft->forward.model : NULL,
                                        core->forward.device->is_host),
    };
    chosen.guesser.max_guesses = options->max_guesses;
    if (draft != NULL) {
        chosen.guesser.draft = draft_guess;
        chosen.guesser.context = &core->draft;
    }
    return chosen;
}

static bool allocate_pool(struct core *core, const struct engine_options *options,
                          struct error *error) {
    struct device *device = core->forward.device;
    struct memory_account memory;
    device->calls->memory(device, &memory.free, &memory.total);
    memory.used = core->first_free_bytes - MIN(memory.free, core->first_free_bytes);
    if (device->is_host) {
        memory.total = system_memory_bytes();
        memory.used = core->forward.model->weight_bytes;
    }
    int n_pages = sizing_choose_pool(options, device->is_host, memory,
                                     forward_page_bytes(&core->forward), &core->limits, error);
    if (n_pages == 0 || !forward_allocate_cache(&core->forward, n_pages, error)) {
        return false;
    }
    core->scheduler = scheduler_new(&core->limits, n_pages, choose_scheduling(core, options));
    core->beams = beams_new(core->scheduler, core->forward.model->vocabulary);
    return true;
}

/* A span too long to be packed row by row, and then one token, take both the direct and the
 * recorded pass. */
static bool warm_up(struct core *core, struct error *error) {
    static const int32_t prompt[MAX_GUESSES + 2];
    struct request request = {
        .prompt = prompt,
        .n_prompt = MIN((int)COUNT_OF(prompt), core->limits.max_context / 2),
        .max_tokens = MIN(2, core->limits.max_context / 2),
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

struct core *core_open(struct model *model, struct device *device, struct core *draft,
                       const struct engine_options *options, struct error *error) {
    struct core *core = memory_new(1, sizeof(*core));
    size_t free_bytes;
    size_t total_bytes;
    device->calls->memory(device, &free_bytes, &total_bytes);
    core->draft = (struct draft){.core = draft, .vocabulary = model->vocabulary};
    core->first_free_bytes = draft != NULL ? draft->first_free_bytes : free_bytes;
    bool has_limits = sizing_choose_limits(model, options, device->is_host, &core->limits, error);
    if (has_limits && !device->is_host) {
        sizing_bound_context(model, options, free_bytes, &core->limits);
    }
    if (has_limits && load_weights(model, device, &core->limits, error) &&
        forward_init(&core->forward, device, model, &core->limits, error)) {
        core->runner = runner_new(&core->forward, &core->limits, error);
    }
    if (core->runner == NULL || !allocate_pool(core, options, error) || !warm_up(core, error)) {
        core_close(core);
        return NULL;
    }
    return core;
}

void core_close(struct core *core) {
    if (core->scheduler != NULL) {
        beams_free(core->beams);
        scheduler_free(core->scheduler);
    }
    if (core->runner != NULL) {
        runner_free(core->runner);
    }
    free(core);
}

void core_add(struct core *core, struct sequence *sequence) {
    if (sequence->request.n_beams > 1) {
        beams_add(core->beams, sequence);
    } else {
        scheduler_add(core->scheduler, sequence);
    }
}

void core_cancel(struct core *core, uint64_t request_id) {
    beams_cancel(core->beams, request_id);
    scheduler_cancel(core->scheduler, request_id);
}

void core_end_all(struct core *core, enum finish finish) {
    beams_end_all(core->beams, finish);
    scheduler_end_all(core->scheduler, finish);
}

const struct event *core_take_events(struct core *core, size_t *n_events) {
    return beams_take_events(core->beams, n_events);
}

bool core_advance(struct core *core, struct error *error) {
    return runner_advance(core->runner, core->scheduler, error) &&
           (!core->draft.has_failed ||
            error_set(error, "the draft model: %s", core->draft.error.message));
}

bool core_is_busy(const struct core *core) {
    struct scheduler_counts counts = scheduler_counts(core->scheduler);
    return counts.n_waiting + counts.n_running > 0;
}
