#include "engine/schedule/sizing.h"

#include <inttypes.h>
#include <limits.h>
#include <sys/param.h>

#include "base/log.h"
#include "base/system.h"
#include "engine/decode/speculation.h"
#include "engine/schedule/state_budget.h"

enum {
    GPU_ITEM_BYTES = 2,
    GPU_BATCH = 256,
    GPU_STEP_TOKENS = 4096,
    GPU_MIN_DEFERRING_ROWS = 8,   /* with fewer, the latency of a replay outweighs the bytes */
    GPU_MIN_PREFILL_SHARE = 1024, /* enough rows to keep the tensor cores busy */
    /* A row of logits takes 0.6 MB at a vocabulary of 152k. */
    HOST_BATCH = 64,
    HOST_STEP_TOKENS = 256,
    HOST_MIN_PREFILL_SHARE = 64,
    LEAST_LOGIT_ROWS = 64,
    LEAST_CONTEXT = 2,
    MOST_FULL_PAGES = INT_MAX / KV_MAX_GROUPS,
};

static const double GIB = 1 << 30;
static const double DEFAULT_GPU_FRACTION = 0.9;
/* Left free for CUDA graphs and for kernels that are loaded at their first use. */
static const double GPU_SLACK_BYTES = 512 << 20;
static const double HOST_POOL_BYTES = 4.0 * (1 << 30);

static const double DRAFT_POOL_SHARE = 0.05;

static enum dtype gpu_type(const struct model *model, const struct engine_options *options) {
    enum dtype own = model->overflows_float16 ? DTYPE_BF16 : model->stored_type;
    enum dtype type = options->has_dtype ? options->dtype : own;
    return type == DTYPE_F32 ? DTYPE_BF16 : type;
}

enum dtype sizing_kv_type(const struct model *model, const struct engine_options *options,
                          bool is_host) {
    if (options->has_fp8_cache) {
        return DTYPE_F8;
    }
    if (!is_host) {
        return gpu_type(model, options);
    }
    return options->has_dtype ? options->dtype : DTYPE_F32;
}

static struct device *open_gpu(const struct model *model, const struct engine_options *options,
                               int n_threads, bool *gpu_present, struct error *error) {
    return cuda_open(n_threads, gpu_type(model, options), options->has_fp8_cache, gpu_present,
                     error);
}

struct device *sizing_open_device(const struct model *model, const struct engine_options *options,
                                  struct error *error) {
    int n_threads = options->n_threads > 0 ? options->n_threads : system_cpu_count();
    const char *reason = "--device cpu asks for it";
    if (options->device != DEVICE_CPU) {
        bool gpu_present = false;
        struct device *gpu = open_gpu(model, options, n_threads, &gpu_present, error);
        if (gpu != NULL && options->has_dtype && options->dtype == DTYPE_F32) {
            gpu->calls->close(gpu);
            error_set(error, "--dtype float32 is not supported on the GPU: use bfloat16 or "
                             "float16, or --device cpu");
            return NULL;
        }
        if (gpu != NULL) {
            log_info("device cuda: %s, in %s, because %s", gpu->description,
                     dtype_name(gpu->activation_type),
                     options->device == DEVICE_CUDA ? "--device cuda asks for it"
                                                    : "a usable GPU was found");
            return gpu;
        }
        if (options->device == DEVICE_CUDA) {
            error_prefix(error, "--device cuda");
            return NULL;
        }
        if (gpu_present) {
            log_warning("this machine has an NVIDIA GPU that cannot be used: %s", error->message);
        }
        reason = gpu_present ? "the GPU cannot be used" : "no NVIDIA GPU was found";
    }
    struct device *cpu = cpu_open(n_threads, sizing_kv_type(model, options, true), error);
    if (cpu != NULL) {
        log_info("device cpu: %s, because %s", cpu->description, reason);
    }
    return cpu;
}

static int count_logit_rows(int max_spans, int max_rows) {
    return MIN(MAX(max_spans, LEAST_LOGIT_ROWS), max_rows);
}

bool sizing_choose_limits(const struct model *model, const struct engine_options *options,
                          bool is_host, struct step_limits *limits, struct error *error) {
    int max_context = options->max_context > 0 ? options->max_context : model->max_context;
    if (max_context > model->max_context) {
        return error_set(error, "--max-context %d is beyond the model's context of %d tokens",
                         max_context, model->max_context);
    }
    if (max_context < LEAST_CONTEXT) {
        return error_set(error, "a context of %d token leaves no room for an answer", max_context);
    }
    int max_rows = options->max_step_tokens;
    if (max_rows == 0) {
        /* Twice the batch, so that a prompt still gets on beside a full batch of decodes. */
        max_rows = MAX(is_host ? HOST_STEP_TOKENS : GPU_STEP_TOKENS, 2 * options->max_batch);
    }
    int max_spans = options->max_batch;
    if (max_spans == 0) {
        max_spans = MIN(is_host ? HOST_BATCH : GPU_BATCH, max_rows);
    }
    if (max_rows < max_spans) {
        return error_set(error,
                         "--max-step-tokens %d is below --max-batch %d, and every running "
                         "sequence needs a token in each step",
                         max_rows, max_spans);
    }
    int min_prefill_share = is_host ? HOST_MIN_PREFILL_SHARE : GPU_MIN_PREFILL_SHARE;
    *limits = (struct step_limits){
        .max_context = max_context,
        .max_spans = max_spans,
        .max_rows = max_rows,
        .max_logit_rows = count_logit_rows(max_spans, max_rows),
        .min_prefill_share = options->max_step_tokens == 0 ? min_prefill_share : max_rows,
        .min_deferring_rows = is_host ? 0 : GPU_MIN_DEFERRING_ROWS,
        .max_loras = options->max_loras,
        .max_lora_rank = options->max_lora_rank,
    };
    return true;
}

static size_t gpu_weight_bytes(const struct model *model) {
    size_t n_plain = model->n_parameters - model->n_fp8_parameters - model->four_bit.n_parameters;
    size_t n_draft = (size_t)model->mtp.draft_matrix.n_rows * model->mtp.draft_matrix.n_columns;
    return n_plain * GPU_ITEM_BYTES + model->n_fp8_parameters + n_draft + model->four_bit.gpu_bytes;
}

size_t sizing_weight_bytes(const struct model *model, bool is_host) {
    return is_host ? model->weight_bytes : gpu_weight_bytes(model);
}

size_t sizing_kv_token_bytes(const struct model *model, enum dtype type) {
    size_t page_bytes = 0;
    for (int i = 0; i < model_count_layers(model); i++) {
        const struct attention_layer *attention = &model->layers[i].attention;
        if (attention->qkv.kv_source != KV_SHARED) {
            page_bytes += kv_page_bytes(type, attention->heads);
        }
    }
    return page_bytes / PAGE_TOKENS;
}

size_t sizing_state_bytes(const struct model *model, bool is_host) {
    struct cache_layout layout;
    cache_layout_place_states(&layout, model, is_host ? DTYPE_F32 : DTYPE_BF16);
    return layout.state_bytes;
}

/* The longest context, up to the present one, that this many full-depth pages hold. */
static int fit_context(const struct cache_layout *layout, size_t n_full_pages,
                       const struct step_limits *limits) {
    int n_pages = (int)MIN(n_full_pages * layout->groups.count, INT_MAX);
    return groups_fit_tokens(&layout->groups, n_pages, limits->max_context, limits->max_rows);
}

void sizing_bound_context(const struct model *model, const struct engine_options *options,
                          const struct cache_layout *layout, size_t free_bytes,
                          struct step_limits *limits) {
    size_t n_bytes = free_bytes - MIN(gpu_weight_bytes(model), free_bytes);
    size_t n_full_pages = n_bytes / cache_layout_full_page_bytes(layout);
    if (layout->state_bytes > 0) {
        state_budget_fit_batch(options, layout, (double)n_bytes, limits);
        limits->max_logit_rows = count_logit_rows(limits->max_spans, limits->max_rows);
    }
    if (options->max_context == 0) {
        limits->max_context = fit_context(layout, MAX(n_full_pages, 1), limits);
    }
}

bool sizing_check_weights(const struct model *model, struct device *device, struct error *error) {
    if (device->is_host) {
        return true;
    }
    size_t free_bytes;
    size_t total_bytes;
    device->calls->memory(device, &free_bytes, &total_bytes);
    size_t n_bytes = gpu_weight_bytes(model);
    if (n_bytes > free_bytes) {
        return error_set(error,
                         "the model is too large for the GPU: its weights take %.2f GiB, and "
                         "%.2f of the GPU's %.2f GiB are free",
                         n_bytes / GIB, free_bytes / GIB, total_bytes / GIB);
    }
    return true;
}

static double gpu_fraction(const struct engine_options *options) {
    return options->gpu_memory_fraction > 0 ? options->gpu_memory_fraction : DEFAULT_GPU_FRACTION;
}

static double largest_pool_bytes(bool is_host, struct memory_account memory) {
    return is_host ? (double)memory.total : MAX((double)memory.free - GPU_SLACK_BYTES, 0);
}

static double default_pool_bytes(const struct engine_options *options, bool is_host,
                                 struct memory_account memory) {
    double total = (double)memory.total;
    double used = (double)memory.used;
    if (is_host) {
        /* Pages cost nothing until used, so even a model that nearly fills memory gets some. */
        return MIN(MAX((total - used) / 2, total / 16), HOST_POOL_BYTES);
    }
    return MIN(gpu_fraction(options) * total - used, largest_pool_bytes(is_host, memory));
}

static int stated_pages(int64_t kv_tokens, double largest_bytes, size_t page_bytes,
                        struct error *error) {
    int64_t n_pages = (kv_tokens - 1) / PAGE_TOKENS + 1;
    double n_bytes = (double)n_pages * (double)page_bytes;
    if (n_bytes > largest_bytes || n_pages > MOST_FULL_PAGES) {
        error_set(error, "--kv-tokens %" PRId64 " takes %.2f GiB, and there is room for %.2f GiB",
                  kv_tokens, n_bytes / GIB, largest_bytes / GIB);
        return 0;
    }
    return (int)n_pages;
}

static int default_pages(const struct engine_options *options, bool is_host,
                         struct memory_account memory, double n_fitting,
                         const struct step_limits *limits, struct error *error) {
    if (n_fitting < 1) {
        error_set(error,
                  "no memory is left for the KV cache: weights and buffers take %.2f GiB of "
                  "%.2f GiB, and %.2f GiB are free%s",
                  memory.used / GIB, memory.total / GIB, memory.free / GIB,
                  limits->n_states > 0 ? ", too little for the recurrent states" : "");
        if (!is_host) {
            error_prefix(error, "--gpu-memory-fraction %g", gpu_fraction(options));
        }
        return 0;
    }
    double n_usable = (double)limits->max_spans * step_count_pages(limits->max_context);
    return (int)MIN(MIN(n_fitting, n_usable), MOST_FULL_PAGES);
}

int sizing_choose_pool(const struct engine_options *options, bool is_host,
                       struct memory_account memory, const struct cache_layout *layout,
                       struct step_limits *limits, struct error *error) {
    size_t page_bytes = cache_layout_full_page_bytes(layout);
    struct cache_budget budget = {default_pool_bytes(options, is_host, memory),
                                  largest_pool_bytes(is_host, memory)};
    if (layout->state_bytes > 0 && !state_budget_take(options, layout, &budget, limits, error)) {
        return 0;
    }
    int n_pages = options->kv_tokens > 0
                      ? stated_pages(options->kv_tokens, budget.largest, page_bytes, error)
                      : default_pages(options, is_host, memory, budget.usual / (double)page_bytes,
                                      limits, error);
    int max_context = fit_context(layout, n_pages, limits);
    if (n_pages > 0 && options->max_context > max_context) {
        error_set(error,
                  "--max-context %d is beyond the KV cache's %d tokens: lower it, or raise "
                  "--kv-tokens",
                  options->max_context, max_context);
        return 0;
    }
    limits->max_context = max_context;
    return n_pages;
}

struct engine_options sizing_draft_options(const struct model *draft, struct device *device,
                                           const struct engine_options *options) {
    size_t free_bytes;
    size_t total_bytes;
    device->calls->memory(device, &free_bytes, &total_bytes);
    double n_bytes =
        DRAFT_POOL_SHARE * (double)(device->is_host ? system_memory_bytes() : total_bytes);
    double state_bytes = (double)sizing_state_bytes(draft, device->is_host);
    int max_batch = SPECULATION_MAX_RUNNING;
    if (state_bytes > 0 && options->max_batch > 0) {
        max_batch = MIN(max_batch, 2 * options->max_batch); /* a draft takes two states */
    }
    while (max_batch > 1 && state_budget_count_least(max_batch) * state_bytes > n_bytes / 2) {
        max_batch--;
    }
    n_bytes -= MIN(state_budget_count_least(max_batch) * state_bytes, n_bytes / 2);
    double n_fitting = n_bytes / (double)sizing_kv_token_bytes(draft, device->kv_type);
    double n_usable = (double)SPECULATION_MAX_RUNNING * draft->max_context;
    return (struct engine_options){
        .max_batch = max_batch,
        /* Stated, so that prefill may fill a step: nothing streams from a draft model. */
        .max_step_tokens = device->is_host ? HOST_STEP_TOKENS : GPU_STEP_TOKENS,
        .kv_tokens =
            options->kv_tokens > 0 ? options->kv_tokens : (int64_t)MAX(MIN(n_fitting, n_usable), 1),
        .caches_prefixes = options->caches_prefixes,
    };
}
