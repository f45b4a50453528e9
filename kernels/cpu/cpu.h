/* What the files of the CPU back end share. Its ops run during the call, on a pool of threads. */
#ifndef GANNET_KERNELS_CPU_CPU_H
#define GANNET_KERNELS_CPU_CPU_H

#include "kernels/cpu/pool.h"
#include "kernels/cpu/routines.h"
#include "kernels/device.h"

enum {
    /* Products take a step's rows this many at a time, which bounds their scratch memory. */
    PRODUCT_ROWS = 132
};

struct mapping;
struct query_block;

struct cpu {
    struct device device;
    const struct routines *routines;
    struct pool *pool;
    int n_threads;
    struct workload workload;
    struct mapping *mappings;
    struct recording *recordings;

    /* The step's plan. */
    struct rope rope;
    float *rotations; /* [max_rows, cosines then sines, size / 2] */
    struct query_block *blocks;
    int n_blocks;

    /* Scratch memory. Ops run one after another, so they all use the same. */
    void *shared;
    char *per_thread;
    size_t per_thread_bytes;
};

/* What an op family needs of the scratch memory. */
struct scratch_size {
    size_t shared_bytes;
    size_t per_thread_bytes;
};

/* As cpu_open, which picks the best routines that the processor runs. */
struct device *cpu_open_with(const struct routines *routines, int n_threads, enum dtype kv_type,
                             struct error *error);

static inline struct cpu *cpu_of(struct device *device) {
    return (struct cpu *)device;
}

static inline void *cpu_thread_scratch(const struct cpu *cpu, int thread) {
    return cpu->per_thread + thread * cpu->per_thread_bytes;
}

/* One head's keys, or values, in one page: a run. */
static inline char *cpu_page_head(const struct cpu *cpu, const struct kv_layer *kv, int page,
                                  bool is_value, int head) {
    const struct heads *heads = &cpu->workload.heads;
    size_t index = ((size_t)page * 2 + is_value) * heads->n_kv + head;
    return (char *)kv->data + index * kv_run_bytes(cpu->device.kv_type, heads->size);
}

/* layers.c */
struct scratch_size cpu_layers_scratch(const struct cpu *cpu);
void cpu_plan_rope(struct cpu *cpu, const struct batch *batch, const struct rope *rope);
void cpu_embed(struct device *device, const struct batch *batch, const struct weight *tokens,
               const struct weight *positions, const struct history *history, void *x);
void cpu_qkv(struct device *device, const struct batch *batch, const struct qkv_weights *weights,
             const void *x, const struct kv_layer *kv, void *query);
void cpu_project_add(struct device *device, int n_rows, const struct linear *linear, const void *in,
                     void *x);
void cpu_mlp_up(struct device *device, int n_rows, const struct mlp_up_weights *weights,
                const void *x, void *out);
void cpu_logits(struct device *device, int n_rows, const int32_t *rows, const struct norm *norm,
                const struct weight *head, const void *x, float *logits);

/* quantize.c */
bool cpu_quantize_weight(struct cpu *cpu, struct weight *weight, struct error *error);
/* Stores a head in a run of the FP8 cache, and overwrites it. */
void cpu_quantize_head(char *run, int token, float *head, int size);

/* attention.c */
struct query_block {
    int span;
    int offset; /* of its first row within the span */
    int n_rows;
};

struct scratch_size cpu_attention_scratch(const struct cpu *cpu);
void cpu_plan_attention(struct cpu *cpu, const struct batch *batch);
void cpu_attention(struct device *device, const struct batch *batch, const void *query,
                   const struct kv_layer *kv, const struct attention_mask *mask, void *out);

/* sample.c */
struct scratch_size cpu_sample_scratch(const struct cpu *cpu);
void cpu_sample(struct device *device, const struct sample_batch *batch, const float *logits,
                struct sample_result *results);

#endif
