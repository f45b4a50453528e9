#include "engine/loaded.h"

#include <inttypes.h>

#include "base/log.h"
#include "base/system.h"
#include "engine/draft_model.h"
#include "engine/schedule/sizing.h"

static const double MIB = 1 << 20;

struct model *loaded_open_model(const char *folder, bool wants_mtp,
                                const struct engine_options *options, struct error *error) {
    struct model *model = model_open(folder, wants_mtp, error);
    if (model == NULL) {
        return NULL;
    }
    model_choose_rope(model, options->max_context);
    if (options->quantizes) {
        model_quantize(model);
    }
    return model;
}

static bool open_parts(struct loaded *loaded, const char *folder,
                       const struct engine_options *options, struct error *error) {
    loaded->model = loaded_open_model(folder, engine_options_want_mtp(options), options, error);
    if (loaded->model == NULL) {
        return false;
    }
    if (options->allows_updates) {
        loaded->blueprint = blueprint_new(loaded->model);
    }
    loaded->device = sizing_open_device(loaded->model, options, error);
    return loaded->device != NULL;
}

static bool open_core(struct loaded *loaded, struct core *draft,
                      const struct engine_options *options, struct error *error) {
    struct proposer *proposer =
        draft != NULL ? draft_model_open(draft, loaded->model->vocabulary) : NULL;
    loaded->core = core_open(loaded->model, loaded->device, proposer, options, error);
    return loaded->core != NULL;
}

static void log_model(const char *role, const struct model *model, double start_seconds) {
    const char *four_bit = four_bit_name(&model->four_bit);
    log_info("%s: %s, %d layers%s, %.0f MiB of %s%s%s%s weights, loaded in %.2f s", role,
             model->architecture, model->n_layers, model->has_mtp ? " and an MTP head" : "",
             model->weight_bytes / MIB, four_bit ? four_bit : "", four_bit ? " and " : "",
             model->n_fp8_parameters > 0 ? "FP8 and " : "", dtype_name(model->stored_type),
             system_seconds() - start_seconds);
}

static void log_sizes(const struct core *core) {
    const struct forward *forward = &core->forward;
    int n_pages = core_count_full_pages(core, forward->cache.n_pages);
    log_info(
        "KV cache: %" PRId64 " tokens in %s (%.0f MiB%s); context %d, batch %d, %d tokens a step, "
        "about %d or more for prompts beside decoding",
        (int64_t)n_pages * PAGE_TOKENS, dtype_name(forward->device->kv_type),
        cache_layout_full_page_bytes(&forward->cache.layout) * n_pages / MIB,
        forward->device->is_host ? " at most, taken as it is used" : "", core->limits.max_context,
        core->limits.max_spans, core->limits.max_rows, core->limits.min_prefill_share);
}

static void log_lowered(const char *option, int wanted, int chosen) {
    if (chosen < wanted) {
        log_info("%s is lowered from %d to %d, to fit the memory for pages and states", option,
                 wanted, chosen);
    }
}

static void log_states(const struct core *core, const struct engine_options *options) {
    const struct forward *forward = &core->forward;
    const struct step_limits *limits = &core->limits;
    struct step_limits wanted;
    struct error error;
    if (limits->n_states == 0 ||
        !sizing_choose_limits(forward->model, options, forward->device->is_host, &wanted, &error)) {
        return;
    }
    double state_mib = (double)forward->cache.layout.state_bytes / MIB;
    log_info("recurrent states: %d of %.1f MiB (%.0f MiB); the prefix cache has those that no "
             "running sequence holds",
             limits->n_states, state_mib, limits->n_states * state_mib);
    log_lowered("--max-batch", wanted.max_spans, limits->max_spans);
    log_lowered("--max-context", wanted.max_context, limits->max_context);
}

static void log_lora(const struct lora_cache *lora) {
    if (lora->limits.n_slots > 0) {
        log_info("LoRA: room for %d adapters at once, of rank up to %d (%.0f MiB)",
                 lora->limits.n_slots, lora->limits.max_rank, lora->n_bytes / MIB);
    }
}

bool loaded_open(struct loaded *loaded, const char *folder, struct core *draft,
                 const struct engine_options *options, struct error *error) {
    double start_seconds = system_seconds();
    if (!open_parts(loaded, folder, options, error) || !open_core(loaded, draft, options, error)) {
        return false;
    }
    log_model("model", loaded->model, start_seconds);
    log_lora(&loaded->core->forward.lora);
    log_sizes(loaded->core);
    log_states(loaded->core, options);
    return true;
}

bool loaded_open_draft(struct loaded *loaded, const struct engine_options *options,
                       struct error *error) {
    double start_seconds = system_seconds();
    struct engine_options plain = *options;
    plain.quantizes = false;
    plain.has_fp8_cache = false;
    plain.allows_updates = false;
    if (!open_parts(loaded, options->draft_folder, &plain, error)) {
        return error_prefix(error, "--draft-model");
    }
    if (loaded->model->pooling.mode != POOLING_NONE) {
        return error_set(error, "--draft-model: an embedding model cannot draft");
    }
    struct engine_options own = sizing_draft_options(loaded->model, loaded->device, options);
    if (!open_core(loaded, NULL, &own, error)) {
        return error_prefix(error, "--draft-model");
    }
    log_model("draft model", loaded->model, start_seconds);
    return true;
}

void loaded_close(struct loaded *loaded) {
    if (loaded->core != NULL) {
        core_close(loaded->core);
    }
    if (loaded->device != NULL) {
        loaded->device->calls->close(loaded->device);
    }
    if (loaded->model != NULL) {
        model_close(loaded->model);
    }
    blueprint_free(loaded->blueprint);
}
