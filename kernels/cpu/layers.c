/* The ops that read weights. */
#include <math.h>
#include <string.h>

#include "kernels/cpu/gemm.h"

/* What follows the packed product, for up to PRODUCT_ROWS rows. */
struct qkv_job {
    const struct cpu *cpu;
    const struct batch *batch;
    const struct qkv_weights *weights;
    const struct kv_layer *kv;
    int first_row;
    struct matrix packed;
    float *query_scale;
    float *key_scale;
    const float *steady_bias; /* optional: [n_kv, size], which the stored keys go without */
    float *query;
};

struct rope_job {
    const struct cpu *cpu;
    const struct row *rows;
};

static size_t packed_width(const struct heads *heads) {
    return (size_t)(heads->n_query + 2 * heads->n_kv) * heads->size;
}

struct scratch_size cpu_layers_scratch(const struct cpu *cpu) {
    const struct heads *heads = &cpu->workload.heads;
    struct scratch_size size = product_scratch(&cpu->workload);
    size_t n_floats = PRODUCT_ROWS * packed_width(heads) + (2L + heads->n_kv) * heads->size;
    size.shared_bytes += n_floats * sizeof(float);
    return size;
}

static void plan_rotations(const void *context, int row, int thread) {
    (void)thread;
    const struct rope_job *job = context;
    const struct rope *rope = &job->cpu->rope;
    int size = job->cpu->workload.heads.size;
    float *cosines = job->cpu->rotations + (size_t)row * size;
    float *sines = cosines + size / 2;
    for (int i = 0; i < size / 2; i++) {
        float angle = (float)job->rows[row].position * rope->frequencies[i];
        cosines[i] = cosf(angle) * rope->gain;
        sines[i] = sinf(angle) * rope->gain;
    }
}

void cpu_plan_rope(struct cpu *cpu, const struct batch *batch, const struct rope *rope) {
    cpu->rope = *rope;
    if (rope->frequencies) {
        struct rope_job job = {cpu, batch->rows};
        pool_run(cpu->pool, batch->n_rows, plan_rotations, &job);
    }
}

void cpu_embed(struct device *device, const struct batch *batch, const struct weight *tokens,
               const struct weight *positions, const struct history *history, void *x) {
    const struct cpu *cpu = cpu_of(device);
    int hidden = cpu->workload.hidden;
    for (int i = 0; i < batch->n_rows; i++) {
        const struct row *row = &batch->rows[i];
        float *out = (float *)x + (size_t)i * hidden;
        if (row->slot == NO_SLOT) {
            memset(out, 0, hidden * sizeof *out);
            continue;
        }
        int32_t *token = history->tokens + (size_t)row->slot * history->stride + row->position;
        if (row->token != TOKEN_FROM_HISTORY) {
            *token = row->token;
        }
        weight_read(cpu, tokens, *token, 1, out);
        if (positions && positions->n_parts > 0) {
            weight_read(cpu, positions, row->position, 1, cpu->shared);
            cpu->routines->blend(out, 1, cpu->shared, 1, hidden);
        }
    }
}

static void rotate(float *head, const float *cosines, int half) {
    const float *sines = cosines + half;
    for (int i = 0; i < half; i++) {
        float first = head[i];
        float second = head[half + i];
        head[i] = first * cosines[i] - second * sines[i];
        head[half + i] = second * cosines[i] + first * sines[i];
    }
}

/* Overwrites the keys and the values that follow them. */
static void append_to_cache(const struct qkv_job *job, const struct row *row, float *keys) {
    const struct cpu *cpu = job->cpu;
    const struct heads *heads = &cpu->workload.heads;
    enum dtype type = cpu->device.kv_type;
    size_t size = heads->size;
    int token = row->position % PAGE_TOKENS;
    if (job->steady_bias) {
        cpu->routines->blend(keys, 1, job->steady_bias, -1, heads->n_kv * heads->size);
    }
    for (int i = 0; i < 2 * heads->n_kv; i++) {
        char *run = cpu_page_head(cpu, job->kv, row->page, i >= heads->n_kv, i % heads->n_kv);
        float *head = keys + i * size;
        if (type == DTYPE_F8) {
            cpu_quantize_head(run, token, head, heads->size);
        } else {
            dtype_convert(run + token * size * dtype_bytes(type), type, head, DTYPE_F32, size);
        }
    }
}

static void finish_qkv_row(const void *context, int task, int thread) {
    (void)thread;
    const struct qkv_job *job = context;
    const struct cpu *cpu = job->cpu;
    const struct heads *heads = &cpu->workload.heads;
    size_t size = heads->size;
    size_t index = job->first_row + task;
    const struct row *row = &job->batch->rows[index];
    if (row->slot == NO_SLOT) {
        return;
    }

    float *packed = matrix_row(job->packed, task);
    for (int i = 0; i < heads->n_query + heads->n_kv; i++) {
        float *head = packed + i * size;
        bool is_query = i < heads->n_query;
        const struct norm *norm = is_query ? &job->weights->query_norm : &job->weights->key_norm;
        if (norm->scale.n_parts > 0) {
            cpu->routines->normalize(head, head, is_query ? job->query_scale : job->key_scale, NULL,
                                     norm->epsilon, heads->size);
        }
        if (cpu->rope.frequencies) {
            rotate(head, cpu->rotations + index * size, heads->size / 2);
        }
    }

    size_t query_width = heads->n_query * size;
    memcpy(job->query + index * query_width, packed, query_width * sizeof *packed);
    append_to_cache(job, row, packed + query_width);
}

/* NULL if the keys are stored whole. */
static const float *read_steady_bias(const struct cpu *cpu, const struct qkv_weights *weights,
                                     float *to) {
    const struct heads *heads = &cpu->workload.heads;
    if (cpu->device.kv_type != DTYPE_F8 || weights->linear.bias.n_parts == 0 ||
        weights->key_norm.scale.n_parts > 0) {
        return NULL;
    }
    int width = heads->n_kv * heads->size;
    weight_read(cpu, &weights->linear.bias, heads->n_query * heads->size, width, to);
    for (int i = 0; cpu->rope.frequencies && i < width; i++) {
        float frequency = cpu->rope.frequencies[i % (heads->size / 2)];
        to[i] = frequency * KV_STEADY_POSITIONS < 1 ? to[i] * cpu->rope.gain : 0;
    }
    return to;
}

void cpu_qkv(struct device *device, const struct batch *batch, const struct qkv_weights *weights,
             const void *x, const struct kv_layer *kv, void *query) {
    const struct cpu *cpu = cpu_of(device);
    const struct heads *heads = &cpu->workload.heads;
    float *scratch = (float *)((char *)cpu->shared + product_scratch(&cpu->workload).shared_bytes);
    struct qkv_job job = {
        .cpu = cpu,
        .batch = batch,
        .weights = weights,
        .kv = kv,
        .query_scale = scratch,
        .key_scale = scratch + heads->size,
        .steady_bias = read_steady_bias(cpu, weights, scratch + 2L * heads->size),
        .packed = {scratch + (2L + heads->n_kv) * heads->size, packed_width(heads)},
        .query = query,
    };
    if (weights->query_norm.scale.n_parts > 0) {
        weight_read(cpu, &weights->query_norm.scale, 0, heads->size, job.query_scale);
        weight_read(cpu, &weights->key_norm.scale, 0, heads->size, job.key_scale);
    }
    for (; job.first_row < batch->n_rows; job.first_row += PRODUCT_ROWS) {
        struct product product = {
            .n_rows = min_int(PRODUCT_ROWS, batch->n_rows - job.first_row),
            .in = (const float *)x + (size_t)job.first_row * cpu->workload.hidden,
            .norm = &weights->norm,
            .matrix = &weights->linear.matrix,
            .bias = &weights->linear.bias,
            .ending = ENDING_STORE,
            .out = job.packed,
        };
        product_run(cpu, &product);
        pool_run(cpu->pool, product.n_rows, finish_qkv_row, &job);
    }
}

void cpu_project_add(struct device *device, int n_rows, const struct linear *linear, const void *in,
                     void *x) {
    const struct cpu *cpu = cpu_of(device);
    struct product product = {
        .n_rows = n_rows,
        .in = in,
        .matrix = &linear->matrix,
        .bias = &linear->bias,
        .ending = ENDING_ADD,
        .out = {x, cpu->workload.hidden},
    };
    product_run(cpu, &product);
}

void cpu_mlp_up(struct device *device, int n_rows, const struct mlp_up_weights *weights,
                const void *x, void *out) {
    const struct cpu *cpu = cpu_of(device);
    struct product product = {
        .n_rows = n_rows,
        .in = x,
        .norm = &weights->norm,
        .matrix = &weights->linear.matrix,
        .bias = &weights->linear.bias,
        .ending = weights->activation == ACTIVATION_SILU_GATE ? ENDING_SILU_GATE : ENDING_GELU_TANH,
        .out = {out, cpu->workload.intermediate},
    };
    product_run(cpu, &product);
}

void cpu_logits(struct device *device, int n_rows, const int32_t *rows, const struct norm *norm,
                const struct weight *head, const void *x, float *logits) {
    const struct cpu *cpu = cpu_of(device);
    struct product product = {
        .n_rows = n_rows,
        .in = x,
        .in_rows = rows,
        .norm = norm,
        .matrix = head,
        .ending = ENDING_STORE,
        .out.stride = logits_stride(cpu->workload.vocabulary),
    };
    product.out.data = logits;
    product_run(cpu, &product);
}
