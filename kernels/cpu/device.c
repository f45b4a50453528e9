/* The CPU as a device: memory is anonymous mappings, ops run at once, and a graph's replay runs
 * them again. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "base/memory.h"
#include "base/system.h"
#include "kernels/cpu/cpu.h"

enum {
    SCRATCH_ALIGNMENT = 4096
};

struct mapping {
    void *data;
    size_t n_bytes;
    struct mapping *next;
};

struct device_graph {
    void (*enqueue)(void *context);
    void *context;
    struct device_graph *next;
};

static size_t max_size(size_t a, size_t b) {
    return a > b ? a : b;
}

static void *allocate(struct device *device, size_t n_bytes, struct error *error) {
    struct cpu *cpu = cpu_of(device);
    struct mapping mapping = {.n_bytes = max_size(n_bytes, 1), .next = cpu->mappings};
    mapping.data = mmap(NULL, mapping.n_bytes, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapping.data == MAP_FAILED) {
        error_set(error, "cannot allocate %zu bytes: %s", n_bytes, strerror(errno));
        return NULL;
    }
    cpu->mappings = memory_copy(&mapping, 1, sizeof mapping);
    return mapping.data;
}

static struct scratch_size larger_scratch(struct scratch_size a, struct scratch_size b) {
    return (struct scratch_size){max_size(a.shared_bytes, b.shared_bytes),
                                 max_size(a.per_thread_bytes, b.per_thread_bytes)};
}

static bool reserve(struct device *device, const struct workload *workload, struct error *error) {
    struct cpu *cpu = cpu_of(device);
    cpu->workload = *workload;
    struct scratch_size size = larger_scratch(cpu_layers_scratch(cpu), cpu_sample_scratch(cpu));
    size = larger_scratch(size, cpu_recurrent_scratch(cpu));
    for (int group = 0; group < workload->n_groups; group++) {
        const struct heads *heads = &workload->heads[group];
        if (device->kv_type == DTYPE_F8 && heads->size % (2 * LANES) != 0) {
            return error_set(error,
                             "an FP8 KV cache needs a head size that is a multiple of %d, not %d",
                             2 * LANES, heads->size);
        }
        size = larger_scratch(size, cpu_qkv_scratch(cpu, heads));
        size = larger_scratch(size, cpu_attention_scratch(cpu, heads));
        struct attention_plan *plan = &cpu->plans[group];
        plan->blocks = allocate(device, workload->max_rows * sizeof *plan->blocks, error);
        if (plan->blocks == NULL) {
            return false;
        }
    }
    cpu->per_thread_bytes = (size.per_thread_bytes / SCRATCH_ALIGNMENT + 1) * SCRATCH_ALIGNMENT;
    cpu->shared = allocate(device, size.shared_bytes, error);
    cpu->per_thread = allocate(device, cpu->n_threads * cpu->per_thread_bytes, error);
    cpu->experts_scratch = allocate(device, cpu_experts_scratch_bytes(cpu), error);
    cpu->shrunk = allocate(device, cpu_lora_scratch_bytes(cpu), error);
    return cpu->shared && cpu->per_thread && cpu->experts_scratch && cpu->shrunk;
}

/* The ops read weights where they lie, but for those that become FP8 and those in 4 bits. */
static bool load(struct device *device, struct weight *const *weights, int n_weights,
                 struct error *error) {
    for (int i = 0; i < n_weights; i++) {
        if (weights[i]->parts[0].is_transposed && !weight_is_4_bit(weights[i]->format) &&
            !cpu_transpose_weight(cpu_of(device), weights[i], error)) {
            return false;
        }
        if (weights[i]->format == WEIGHT_TO_FP8 &&
            !cpu_quantize_weight(cpu_of(device), weights[i], error)) {
            return false;
        }
        if (weight_is_4_bit(weights[i]->format) &&
            !cpu_repack_weight(cpu_of(device), weights[i], error)) {
            return false;
        }
    }
    return true;
}

static int compare_addresses(const void *left, const void *right) {
    uintptr_t a = *(const uintptr_t *)left;
    uintptr_t b = *(const uintptr_t *)right;
    return (a > b) - (a < b);
}

static int compare_mapping(const void *key, const void *item) {
    const struct mapping *mapping = key;
    uintptr_t start = (uintptr_t)mapping->data;
    uintptr_t address = *(const uintptr_t *)item;
    return address < start ? 1 : address < start + mapping->n_bytes ? 0 : -1;
}

/* Each mapping that `load` makes holds the data of some part of one weight. */
static void unload(struct device *device, struct weight *const *weights, int n_weights) {
    uintptr_t *parts = memory_new((size_t)n_weights * MAX_WEIGHT_PARTS, sizeof *parts);
    size_t n_parts = 0;
    for (int i = 0; i < n_weights; i++) {
        for (int part = 0; part < weights[i]->n_parts; part++) {
            parts[n_parts++] = (uintptr_t)weights[i]->parts[part].data;
        }
    }
    qsort(parts, n_parts, sizeof *parts, compare_addresses);
    for (struct mapping **link = &cpu_of(device)->mappings; *link;) {
        struct mapping *mapping = *link;
        if (bsearch(mapping, parts, n_parts, sizeof *parts, compare_mapping)) {
            *link = mapping->next;
            munmap(mapping->data, mapping->n_bytes);
            free(mapping);
        } else {
            link = &mapping->next;
        }
    }
    free(parts);
}

/* The op finds the experts in host memory. It still insists on this call, as a GPU's does. */
static bool prepare_experts(struct device *device, struct experts_weights *weights,
                            struct error *error) {
    (void)device;
    (void)error;
    weights->table = weights->experts;
    return true;
}

static void memory(struct device *device, size_t *free_bytes, size_t *total_bytes) {
    size_t used = 0;
    for (struct mapping *mapping = cpu_of(device)->mappings; mapping; mapping = mapping->next) {
        used += mapping->n_bytes;
    }
    *total_bytes = system_memory_bytes();
    *free_bytes = max_size(*total_bytes, used) - used;
}

static void copy(struct device *device, void *to, const void *from, size_t n_bytes) {
    (void)device;
    memcpy(to, from, n_bytes);
}

static void event_mark(struct device *device, int event) {
    (void)device;
    REQUIRE(event >= 0 && event < DEVICE_EVENTS);
}

static bool event_wait(struct device *device, int event, struct error *error) {
    (void)device;
    (void)error;
    REQUIRE(event >= 0 && event < DEVICE_EVENTS);
    return true;
}

static struct device_graph *capture(struct device *device, void (*enqueue)(void *context),
                                    void *context) {
    struct cpu *cpu = cpu_of(device);
    struct device_graph graph = {enqueue, context, cpu->graphs};
    cpu->graphs = memory_copy(&graph, 1, sizeof graph);
    return cpu->graphs;
}

static void replay(struct device *device, struct device_graph *graph) {
    (void)device;
    graph->enqueue(graph->context);
}

static void discard(struct device *device, struct device_graph *graph) {
    struct device_graph **link = &cpu_of(device)->graphs;
    while (*link != graph) {
        link = &(*link)->next;
    }
    *link = graph->next;
    free(graph);
}

static void close_device(struct device *device) {
    struct cpu *cpu = cpu_of(device);
    pool_close(cpu->pool);
    while (cpu->mappings) {
        struct mapping *mapping = cpu->mappings;
        cpu->mappings = mapping->next;
        munmap(mapping->data, mapping->n_bytes);
        free(mapping);
    }
    while (cpu->graphs) {
        struct device_graph *graph = cpu->graphs;
        cpu->graphs = graph->next;
        free(graph);
    }
    free(cpu);
}

static void copy_page(struct device *device, const struct kv_layer *first, int n_layers, int to,
                      int from) {
    (void)device;
    size_t stride = first->page_stride;
    for (size_t layer = 0; layer < (size_t)n_layers; layer++) {
        char *pages = (char *)first->data + layer * first->n_pages * stride;
        memcpy(pages + to * stride, pages + from * stride, stride);
    }
}

static const struct device_calls CALLS = {
    .reserve = reserve,
    .load = load,
    .prepare_experts = prepare_experts,
    .allocate = allocate,
    .allocate_pinned = allocate,
    .memory = memory,
    .copy = copy,
    .event_mark = event_mark,
    .event_wait = event_wait,
    .capture = capture,
    .replay = replay,
    .discard = discard,
    .close = close_device,
    .unload = unload,
};

static const struct ops OPS = {
    .plan_attention = cpu_plan_attention,
    .plan_rope = cpu_plan_rope,
    .plan_adapters = cpu_plan_adapters,
    .embed = cpu_embed,
    .embed_layer_inputs = cpu_embed_layer_inputs,
    .qkv = cpu_qkv,
    .attention = cpu_attention,
    .recurrent = cpu_recurrent,
    .project = cpu_project,
    .project_add = cpu_project_add,
    .mlp_up = cpu_mlp_up,
    .experts_add = cpu_experts_add,
    .multiply = cpu_multiply,
    .normalize = cpu_normalize,
    .gather = cpu_gather,
    .scatter = cpu_scatter,
    .logits = cpu_logits,
    .copy_page = copy_page,
    .sample = cpu_sample,
};

static struct device *open_device(const struct routines *routines, bool has_bf16_gemm,
                                  int n_threads, enum dtype kv_type, struct error *error) {
    REQUIRE(n_threads >= 1);
    struct pool *pool = pool_open(n_threads, error);
    if (!pool) {
        return NULL;
    }
    struct cpu *cpu = memory_new(1, sizeof *cpu);
    cpu->device = (struct device){
        .calls = &CALLS,
        .ops = &OPS,
        .kind = "cpu",
        .activation_type = DTYPE_F32,
        .kv_type = kv_type,
        .rope_pair_unit = 1,
        .is_host = true,
    };
    snprintf(cpu->device.description, sizeof cpu->device.description, "CPU (%s%s, %d thread%s)",
             routines->name, has_bf16_gemm ? " with BF16 dot products" : "", n_threads,
             n_threads == 1 ? "" : "s");
    cpu->routines = routines;
    cpu->has_bf16_gemm = has_bf16_gemm;
    cpu->pool = pool;
    cpu->n_threads = n_threads;
    return &cpu->device;
}

struct device *cpu_open_with(const struct routines *routines, int n_threads, enum dtype kv_type,
                             struct error *error) {
    return open_device(routines, false, n_threads, kv_type, error);
}

struct device *cpu_open(int n_threads, enum dtype kv_type, struct error *error) {
    const struct routines *best = routines_avx512() ? routines_avx512() : routines_avx2();
    bool has_bf16_gemm = kv_type == DTYPE_BF16 && routines_have_bf16();
    return open_device(best ? best : routines_portable(), has_bf16_gemm, n_threads, kv_type, error);
}
