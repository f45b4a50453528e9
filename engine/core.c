#include "engine/core.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "base/memory.h"
#include "base/system.h"
#include "engine/decode/lookup.h"
#include "engine/mtp.h"
#include "engine/schedule/sequence.h"
#include "engine/schedule/sizing.h"
#include "engine/schedule/step_cost.h"

static bool reserve_device(const struct model *model, struct device *device,
                           const struct cache_layout *layout, const struct step_limits *limits,
                           struct error *error) {
    struct workload workload = {
        .hidden = model->hidden,
        .intermediate = model_widest_mlp(model),
        .vocabulary = model->vocabulary,
        .n_groups = layout->groups.count,
        .max_context = limits->max_context,
        .max_rows = limits->max_rows,
        .max_spans = limits->max_logit_rows, /* short spans are packed row by row */
        .max_logit_rows = limits->max_logit_rows,
        .has_attention_gates = model_has_attention_gates(model),
        .layer_inputs = model->layer_inputs.tokens.n_columns,
        .experts = model_largest_experts(model),
        .n_adapters = limits->max_loras,
        .adapter_rank = lora_cache_padded_rank(limits->max_lora_rank),
    };
    for (const struct layer *layer = model->layers; layer < model->layers + model->n_layers;
         layer++) {
        workload.has_attention_gates |= layer->attention.qkv.has_gate;
        if (layer->mixer == MIXER_RECURRENT) {
            workload.recurrent = layer->recurrent.shape;
        }
    }
    for (int group = 0; group < layout->groups.count; group++) {
        workload.heads[group] = layout->heads[group];
        workload.windows[group] = layout->groups.items[group].window;
    }
    return device->calls->reserve(device, &workload, error) &&
           sizing_check_weights(model, device, error);
}

bool core_load_weights(struct model *model, struct device *device, struct error *error) {
    if (device->is_host) {
        /* The CPU reads weights where they lie, and is spared a second output head. */
        model->mtp.draft_matrix = (struct weight){0};
    }
    int n_weights;
    struct weight **weights = model_list_weights(model, &n_weights);
    bool ok = device->calls->load(device, weights, n_weights, error);
    free(weights);
    for (int i = 0; ok && i < model_count_layers(model); i++) {
        if (model->layers[i].feed_forward != FEED_FORWARD_DENSE) {
            ok = device->calls->prepare_experts(device, &model->layers[i].moe, error);
        }
    }
    return ok && model_release_files(model, device->is_host, error);
}

static size_t count_free_bytes(struct device *device) {
    size_t free_bytes;
    size_t total_bytes;
    device->calls->memory(device, &free_bytes, &total_bytes);
    return free_bytes;
}

/* `first_free_bytes` were free before this core or its proposer took any. */
static struct memory_account count_memory(const struct forward *forward, size_t first_free_bytes) {
    struct device *device = forward->device;
    struct memory_account memory;
    device->calls->memory(device, &memory.free, &memory.total);
    memory.used = first_free_bytes - MIN(memory.free, first_free_bytes);
    if (device->is_host) {
        memory.total = system_memory_bytes();
        memory.used = forward->model->weight_bytes + forward->lora.n_bytes;
    }
    return memory;
}

static bool allocate_pool(struct core *core, size_t first_free_bytes,
                          const struct engine_options *options, struct error *error) {
    struct device *device = core->forward.device;
    struct kv_cache *cache = &core->forward.cache;
    const struct cache_groups *groups = &cache->layout.groups;
    struct memory_account memory = count_memory(&core->forward, first_free_bytes);
    int n_pages = groups->count * sizing_choose_pool(options, device->is_host, memory,
                                                     &cache->layout, &core->limits, error);
    if (n_pages == 0 || !kv_cache_allocate(cache, device, n_pages, core->limits.n_states, error)) {
        return false;
    }
    /* A mean needs every token's hidden state, which the cache does not keep. */
    bool caches = options->caches_prefixes && core->forward.model->pooling.mode != POOLING_MEAN;
    core->scheduler = scheduler_new(&core->limits, groups, n_pages, caches);
    core->beams = beams_new(core->scheduler, core->forward.model->vocabulary);
    return true;
}

/* A span too long to be packed row by row, and then one token, take both the eager pass and a
 * CUDA graph. */
static bool warm_up(struct core *core, struct error *error) {
    static const int32_t prompt[MAX_DRAFT_TOKENS + 2];
    bool is_embedding = core->forward.model->pooling.mode != POOLING_NONE;
    struct request request = {
        .prompt = prompt,
        .n_prompt = MIN((int)COUNT_OF(prompt), core->limits.max_context / 2),
        .max_tokens = MIN(is_embedding ? 1 : 2, core->limits.max_context / 2),
        .is_embedding = is_embedding,
        .sampling = {.repetition_penalty = 1, .top_p = 1},
    };
    scheduler_add(core->scheduler, sequence_new(&request));
    while (core_is_busy(core)) {
        if (!runner_advance(core->runner, core->scheduler, error)) {
            return error_prefix(error, "the first step failed");
        }
    }
    size_t n_events;
    const struct event *events = scheduler_take_events(core->scheduler, &n_events);
    free(events[n_events - 1].embedding);
    return true;
}

/* All that comes before the weights. */
static bool prepare_device(const struct model *model, struct device *device,
                           const struct engine_options *options, struct step_limits *limits,
                           struct cache_layout *layout, struct error *error) {
    if (!sizing_choose_limits(model, options, device->is_host, limits, error) ||
        !cache_layout_choose(layout, model, device->kv_type, limits, error)) {
        return false;
    }
    cache_layout_place_states(layout, model, device->activation_type);
    if (!device->is_host) {
        sizing_bound_context(model, options, layout, count_free_bytes(device), limits);
    }
    return reserve_device(model, device, layout, limits, error);
}

bool core_dry_run(const struct model *model, struct device *device,
                  const struct engine_options *options, struct step_limits *limits,
                  struct error *error) {
    size_t free_bytes = count_free_bytes(device);
    struct cache_layout layout;
    struct forward forward;
    if (!prepare_device(model, device, options, limits, &layout, error) ||
        (device->is_host && !model_check_host_memory(model, error)) ||
        !forward_init(&forward, device, model, &layout, limits, error)) {
        return false;
    }
    struct memory_account memory = count_memory(&forward, free_bytes);
    if (!device->is_host) {
        size_t weight_bytes = sizing_weight_bytes(model, false);
        memory.used += weight_bytes;
        memory.free -= MIN(weight_bytes, memory.free);
    }
    return sizing_choose_pool(options, device->is_host, memory, &layout, limits, error) > 0;
}

static bool open_runner(struct core *core, struct model *model, struct device *device,
                        const struct engine_options *options, struct error *error) {
    struct step_limits *limits = &core->limits;
    struct cache_layout layout;
    if (prepare_device(model, device, options, limits, &layout, error) &&
        core_load_weights(model, device, error) &&
        forward_init(&core->forward, device, model, &layout, limits, error)) {
        core->runner = runner_new(&core->forward, limits, error);
    }
    return core->runner != NULL;
}

static bool open_speculation(struct core *core, struct error *error) {
    struct speculation *speculation = &core->speculation;
    const struct forward *forward = &core->forward;
    if (speculation->proposer == NULL) {
        speculation->proposer =
            forward->model->has_mtp ? mtp_open(forward, &core->limits, error) : lookup_open();
    }
    if (speculation->proposer == NULL) {
        return false;
    }
    speculation->costs =
        step_cost_of_speculation(forward->model, speculation->proposer, forward->device->is_host);
    return true;
}

struct core *core_open(struct model *model, struct device *device, struct proposer *proposer,
                       const struct engine_options *options, struct error *error) {
    struct core *core = memory_new(1, sizeof(*core));
    REQUIRE(options->max_draft_tokens <= MAX_DRAFT_TOKENS);
    core->speculation.proposer = proposer;
    core->speculation.max_draft_tokens = options->max_draft_tokens;
    size_t free_bytes = count_free_bytes(device);
    if (!open_runner(core, model, device, options, error) || !open_speculation(core, error) ||
        !allocate_pool(core, free_bytes + core->speculation.proposer->device_bytes, options,
                       error) ||
        !warm_up(core, error)) {
        core_close(core);
        return NULL;
    }
    size_t left_bytes = count_free_bytes(device);
    core->device_bytes = free_bytes - MIN(left_bytes, free_bytes);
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
    if (core->speculation.proposer != NULL) {
        core->speculation.proposer->calls->close(core->speculation.proposer);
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

/* Draft tokens follow committed ones, so the steps in flight must end before they are proposed. */
bool core_advance(struct core *core, struct error *error) {
    const struct speculation *speculation = &core->speculation;
    struct scheduler_counts counts = scheduler_counts(core->scheduler);
    if (speculation->max_draft_tokens > 0 && counts.n_running < SPECULATION_MAX_RUNNING) {
        struct draft *drafts[SPECULATION_MAX_RUNNING];
        int n_drafts = scheduler_list_drafts(core->scheduler, drafts);
        if (speculation_weigh(speculation, drafts, n_drafts, counts.n_running,
                              core->limits.max_logit_rows - n_drafts)) {
            if (counts.n_steps_in_flight > 0) {
                return runner_commit(core->runner, core->scheduler, error);
            }
            if (speculation->proposer->writes_pages) {
                scheduler_reserve_draft_pages(core->scheduler);
            }
            if (!speculation_propose(speculation, drafts, n_drafts, error)) {
                return false;
            }
        }
    }
    return runner_advance(core->runner, core->scheduler, error);
}

bool core_is_busy(const struct core *core) {
    struct scheduler_counts counts = scheduler_counts(core->scheduler);
    return counts.n_waiting + counts.n_running > 0;
}

int core_count_full_pages(const struct core *core, int n_pages) {
    return howmany(n_pages, core->forward.cache.layout.groups.count);
}
