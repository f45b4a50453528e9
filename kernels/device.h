/* A back end's runtime, beside its ops: memory, one in-order stream, events and CUDA graphs. One
 * thread at a time uses a device, though not always the same one. Closing it frees all that it
 * handed out. */
#ifndef GANNET_KERNELS_DEVICE_H
#define GANNET_KERNELS_DEVICE_H

#include "base/error.h"
#include "kernels/ops.h"

/* The model's sizes and the largest step. */
struct workload {
    int hidden;
    int intermediate; /* the widest of any dense MLP */
    int vocabulary;
    int n_groups;
    struct heads heads[MAX_CACHE_GROUPS]; /* of each cache group's layers */
    int windows[MAX_CACHE_GROUPS];        /* their masks' window, or 0 to allow any */
    int max_context;
    int max_rows;
    int max_spans;
    int max_logit_rows;
    /* The rest is zeros for what the model lacks. */
    bool has_attention_gates;
    int layer_inputs;             /* the width of all layers' slices together */
    struct experts_shape experts; /* the most of each, in any layer */
    struct recurrent_shape recurrent;
    int n_adapters;
    int adapter_rank; /* a multiple of 16 */
};

enum {
    DEVICE_EVENTS = 4
};

struct device_graph;

struct device_calls {
    /* Sets aside the ops' scratch memory. Called once, before `load` and any op. Fails, naming the
     * size, for a model that this back end cannot run. */
    bool (*reserve)(struct device *device, const struct workload *workload, struct error *error);
    /* Takes weights that point at host memory, and rewrites them in place into what the ops read.
     * Absent weights are skipped. Two weights with the same first part and format, a tied head
     * for one, end up sharing memory. */
    bool (*load)(struct device *device, struct weight *const *weights, int n_weights,
                 struct error *error);
    /* Overwrites what `load` made with other weights, listed alike and of the same shapes, formats
     * and sharing. Nothing moves, so CUDA graphs hold. It waits for the copies, and `fresh` is not
     * read afterwards. A failure before `*has_begun` leaves the old weights whole. Not for a device
     * that is_host, where `load` can simply run again. */
    bool (*reload)(struct device *device, struct weight *const *fresh, int n_weights,
                   bool *has_begun, struct error *error);
    /* Sets the table of a layer whose weights are loaded. */
    bool (*prepare_experts)(struct device *device, struct experts_weights *weights,
                            struct error *error);

    /* Device memory, 256-byte aligned, with undefined contents. On the CPU it costs nothing until
     * it is written. */
    void *(*allocate)(struct device *device, size_t n_bytes, struct error *error);
    /* Host memory that `copy` moves without waiting, and that `sample` can write. */
    void *(*allocate_pinned)(struct device *device, size_t n_bytes, struct error *error);
    /* What is still free, and what there is in all. */
    void (*memory)(struct device *device, size_t *free_bytes, size_t *total_bytes);
    /* Enqueues a copy to, from or within the device. */
    void (*copy)(struct device *device, void *to, const void *from, size_t n_bytes);

    /* Marks the stream's present end with an event below DEVICE_EVENTS. */
    void (*event_mark)(struct device *device, int event);
    /* Blocks until the stream has passed the mark. Fails if anything has failed since the device
     * was opened; the device is then of no further use. */
    bool (*event_wait)(struct device *device, int event, struct error *error);

    /* Captures the ops that `enqueue` launches in a CUDA graph, running none. A back end without
     * graphs calls it again at each replay, so `context` stays valid and unchanged while the graph
     * lasts. */
    struct device_graph *(*capture)(struct device *device, void (*enqueue)(void *context),
                                    void *context);
    void (*replay)(struct device *device, struct device_graph *graph);
    /* Frees a graph. Replays that have been enqueued still run. */
    void (*discard)(struct device *device, struct device_graph *graph);

    void (*close)(struct device *device);

    /* Only on a device that is_host: frees what `load` made of these, even if it then failed. */
    void (*unload)(struct device *device, struct weight *const *weights, int n_weights);
};

struct device {
    const struct device_calls *calls;
    const struct ops *ops;
    const char *kind; /* "cpu" or "cuda" */
    char description[160];
    enum dtype activation_type;
    enum dtype kv_type;
    int rope_pair_unit; /* RoPE must have a multiple of this many pairs */
    /* The fewest keys that attention can share; 0 if it ignores a batch's prefixes. */
    int shared_unit_keys;
    size_t least_shared_bytes; /* that they must spare one layer's attention, to pay */
    /* True if the ops go on reading the host memory given to `load`. Such a device shares the
     * host's memory and runs its ops during the call that enqueues them, so there is nothing to
     * gain from padding a step or from launching ahead. */
    bool is_host;
    /* True if GEMMs with FP8 weights, experts' aside, are W8A8. Their input is quantised from
     * `activation_type`, scaled by FP8_LARGEST / its largest magnitude: per row or, under
     * WEIGHT_FP8_BLOCKS, per FP8_BLOCK columns. Otherwise they are weight-only, and widen the
     * matrix as they read it. */
    bool has_fp8_gemm;
};

/* FP32 activations; `kv_type` is any type. With DTYPE_BF16, some processors round the input of
 * GEMMs with BF16 weights. */
struct device *cpu_open(int n_threads, enum dtype kv_type, struct error *error);

/* Activations and plain weights take `type`, which has 16 bits, as does the cache unless it is FP8.
 * A failure's message gives the cause and the remedy; `*gpu_present` then says if the machine has
 * an NVIDIA GPU at all. */
struct device *cuda_open(int n_threads, enum dtype type, bool has_fp8_cache, bool *gpu_present,
                         struct error *error);

#endif
