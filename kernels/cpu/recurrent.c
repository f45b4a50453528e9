/* Gated DeltaNet on the CPU: two GEMMs, and then a task for each run and key head, which goes
 * through the run's tokens in order. The L2 cache's bandwidth limits it.
 *
 * A key head and its value heads share nothing with the others, so a state is a slice for each key
 * head: S of its value heads, the convolution's last n_taps - 1 inputs, and the journal. An entry
 * of the journal is the head's q, k and v before the convolution, and then its b and a. */
#include <math.h>
#include <string.h>

#include "kernels/cpu/gemm.h"

static const float L2_EPSILON = 1e-6F;
/* Above this, softplus(x) is x in FP32. */
static const float SOFTPLUS_LINEAR = 20;

/* Of one key head, in floats. */
struct slice_sizes {
    int n_heads; /* value heads */
    size_t values;
    size_t channels;
    size_t entry;
    size_t matrices;
    size_t past;
};

struct job {
    const struct cpu *cpu;
    struct recurrent_shape shape;
    struct slice_sizes sizes;
    const struct recurrent_weights *weights;
    const struct state_run *runs;
    const struct state_layer *states;
    struct matrix projected;
    struct matrix gates;
    struct matrix out;
};

/* A task, with its arrays in the thread's scratch memory. */
struct head {
    const struct job *job;
    int index;
    float *taps;         /* [n_taps, channels] */
    float *stored_taps;  /* [channels, n_taps] */
    float *window;       /* [n_taps, channels]: the convolution's inputs, oldest first */
    float *mixed;        /* [channels]: q, k and v after it */
    float *entry;        /* of the current row */
    float *rates;        /* [n_heads]: -exp(a_log) */
    float *dt_bias;      /* [n_heads] */
    float *output_scale; /* [value_size] */
    float *outputs;      /* [n_heads, value_size]: q S */
    float *tentative;    /* a copy of S, for tentative rows to change */
};

static struct slice_sizes slice_sizes_of(struct recurrent_shape shape) {
    struct slice_sizes sizes = {.n_heads = shape.n_value_heads / shape.n_key_heads};
    sizes.values = (size_t)sizes.n_heads * shape.value_size;
    sizes.channels = 2 * (size_t)shape.key_size + sizes.values;
    sizes.entry = sizes.channels + 2 * (size_t)sizes.n_heads;
    sizes.matrices = sizes.values * shape.key_size;
    sizes.past = (shape.n_taps - 1) * sizes.channels;
    return sizes;
}

static size_t projected_width(struct recurrent_shape shape) {
    return recurrent_channels(shape) + (size_t)shape.n_value_heads * shape.value_size;
}

struct scratch_size cpu_recurrent_scratch(const struct cpu *cpu) {
    struct recurrent_shape shape = cpu->workload.recurrent;
    struct scratch_size size = gemm_scratch(&cpu->workload);
    if (shape.n_key_heads == 0) {
        return size;
    }
    struct slice_sizes sizes = slice_sizes_of(shape);
    size_t row_width = projected_width(shape) + 2 * (size_t)shape.n_value_heads;
    size_t head_bytes = sizeof(float) * (sizes.matrices + (3 * shape.n_taps + 4) * sizes.entry);
    size.shared_bytes += sizeof(float) * cpu->workload.max_rows * row_width;
    size.per_thread_bytes = head_bytes > size.per_thread_bytes ? head_bytes : size.per_thread_bytes;
    return size;
}

static float *carve(float **room, size_t count) {
    *room += count;
    return *room - count;
}

static void copy_floats(float *to, const float *from, size_t count) {
    memcpy(to, from, count * sizeof *to);
}

static void read_taps(const struct head *head) {
    const struct job *job = head->job;
    const struct weight *convolution = &job->weights->convolution;
    int size = job->shape.key_size;
    int all_keys = job->shape.n_key_heads * size;
    int values = (int)job->sizes.values;
    size_t n_taps = job->shape.n_taps;
    struct matrix stored = {head->stored_taps, n_taps};
    weight_read(job->cpu, convolution, head->index * size, size, stored.data);
    weight_read(job->cpu, convolution, all_keys + head->index * size, size,
                matrix_row(stored, size));
    weight_read(job->cpu, convolution, 2 * all_keys + head->index * values, values,
                matrix_row(stored, 2 * size));
    for (size_t tap = 0; tap < n_taps; tap++) {
        for (size_t i = 0; i < job->sizes.channels; i++) {
            head->taps[tap * job->sizes.channels + i] = stored.data[i * n_taps + tap];
        }
    }
}

static struct head open_head(const struct job *job, int index, int thread) {
    const struct slice_sizes *sizes = &job->sizes;
    const struct recurrent_weights *weights = job->weights;
    size_t window = job->shape.n_taps * sizes->channels;
    float *room = cpu_thread_scratch(job->cpu, thread);
    struct head head = {.job = job, .index = index};
    head.tentative = carve(&room, sizes->matrices);
    head.taps = carve(&room, window);
    head.stored_taps = carve(&room, window);
    head.window = carve(&room, window);
    head.mixed = carve(&room, sizes->channels);
    head.outputs = carve(&room, sizes->values);
    head.output_scale = carve(&room, job->shape.value_size);
    head.entry = carve(&room, sizes->entry);
    head.rates = carve(&room, sizes->n_heads);
    head.dt_bias = carve(&room, sizes->n_heads);

    read_taps(&head);
    norm_read_scale(job->cpu, &weights->output_norm, head.output_scale);
    weight_read(job->cpu, &weights->dt_bias, index * sizes->n_heads, sizes->n_heads, head.dt_bias);
    weight_read(job->cpu, &weights->a_log, index * sizes->n_heads, sizes->n_heads, head.rates);
    for (int i = 0; i < sizes->n_heads; i++) {
        head.rates[i] = -expf(head.rates[i]);
    }
    return head;
}

static float *slice_of(const struct head *head, int state) {
    const struct job *job = head->job;
    size_t slice = job->sizes.matrices + job->sizes.past + MAX_DRAFT_TOKENS * job->sizes.entry;
    return (float *)((char *)job->states->data + state * job->states->stride) + head->index * slice;
}

static float *journal_entry(const struct head *head, int state, int index) {
    const struct slice_sizes *sizes = &head->job->sizes;
    return slice_of(head, state) + sizes->matrices + sizes->past + index * sizes->entry;
}

/* Gathers the head's part of a row into `entry`, and returns its z. */
static const float *read_row(const struct head *head, int row, float *entry) {
    const struct job *job = head->job;
    const struct slice_sizes *sizes = &job->sizes;
    const float *projected = matrix_row(job->projected, row);
    const float *gates = matrix_row(job->gates, row);
    size_t index = head->index;
    size_t n_heads = sizes->n_heads;
    if (job->weights->is_grouped) {
        projected += index * (sizes->channels + sizes->values);
        copy_floats(entry, projected, sizes->channels);
        copy_floats(entry + sizes->channels, gates + 2 * index * n_heads, 2 * n_heads);
        return projected + sizes->channels;
    }
    size_t size = job->shape.key_size;
    size_t all_keys = job->shape.n_key_heads * size;
    copy_floats(entry, projected + index * size, size);
    copy_floats(entry + size, projected + all_keys + index * size, size);
    copy_floats(entry + 2 * size, projected + 2 * all_keys + index * sizes->values, sizes->values);
    copy_floats(entry + sizes->channels, gates + index * n_heads, n_heads);
    copy_floats(entry + sizes->channels + n_heads,
                gates + job->shape.n_value_heads + index * n_heads, n_heads);
    return projected + recurrent_channels(job->shape) + index * sizes->values;
}

static void scale_to_length(float *values, int count, float length) {
    float squares = 0;
    for (int i = 0; i < count; i++) {
        squares += values[i] * values[i];
    }
    float factor = length / sqrtf(squares + L2_EPSILON);
    for (int i = 0; i < count; i++) {
        values[i] *= factor;
    }
}

static float softplus(float x) {
    return x > SOFTPLUS_LINEAR ? x : log1pf(expf(x));
}

/* One token of the recurrence. Leaves q S in head->outputs. */
static void advance(const struct head *head, const float *entry, float *matrices) {
    const struct job *job = head->job;
    const struct slice_sizes *sizes = &job->sizes;
    struct recurrent_shape shape = job->shape;
    copy_floats(head->window + sizes->past, entry, sizes->channels);
    job->cpu->routines->convolve_silu(head->mixed, (struct matrix){head->window, sizes->channels},
                                      (struct matrix){head->taps, sizes->channels}, shape.n_taps,
                                      (int)sizes->channels);
    memmove(head->window, head->window + sizes->channels, sizes->past * sizeof(float));

    float *query = head->mixed;
    float *key = query + shape.key_size;
    scale_to_length(query, shape.key_size, 1 / sqrtf((float)shape.key_size));
    scale_to_length(key, shape.key_size, 1);
    const float *b = entry + sizes->channels;
    const float *a = b + sizes->n_heads;
    for (size_t i = 0; i < (size_t)sizes->n_heads; i++) {
        struct delta_token token = {
            .query = query,
            .key = key,
            .value = key + shape.key_size + i * shape.value_size,
            .key_size = shape.key_size,
            .value_size = shape.value_size,
            .decay = expf(head->rates[i] * softplus(a[i] + head->dt_bias[i])),
            .beta = 1 / (1 + expf(-b[i])),
        };
        job->cpu->routines->delta_rule(matrices + i * shape.key_size * shape.value_size, &token,
                                       head->outputs + i * shape.value_size);
    }
}

/* Leaves the row's inputs in `entry`. */
static void run_row(const struct head *head, int row, float *entry, float *matrices) {
    const struct job *job = head->job;
    const struct routines *routines = job->cpu->routines;
    const float *z = read_row(head, row, entry);
    advance(head, entry, matrices);
    for (size_t at = 0; at < job->sizes.values; at += job->shape.value_size) {
        routines->normalize(head->outputs + at, head->outputs + at, head->output_scale, NULL,
                            job->weights->output_norm.epsilon, job->shape.value_size);
    }
    routines->silu_gate(matrix_row(job->out, row) + head->index * job->sizes.values, z,
                        head->outputs, (int)job->sizes.values);
}

/* Puts `from`'s S in `matrices`, and its past inputs in the window. */
static void restore(const struct head *head, int from, float *matrices) {
    const struct slice_sizes *sizes = &head->job->sizes;
    if (from == NO_STATE) {
        memset(matrices, 0, sizes->matrices * sizeof(float));
        memset(head->window, 0, sizes->past * sizeof(float));
        return;
    }
    const float *slice = slice_of(head, from);
    if (slice != matrices) {
        copy_floats(matrices, slice, sizes->matrices);
    }
    copy_floats(head->window, slice + sizes->matrices, sizes->past);
}

static void store(const struct head *head, const float *matrices, int to) {
    const struct slice_sizes *sizes = &head->job->sizes;
    float *slice = slice_of(head, to);
    if (slice != matrices) {
        copy_floats(slice, matrices, sizes->matrices);
    }
    copy_floats(slice + sizes->matrices, head->window, sizes->past);
}

/* Token `token` of the run, counting replayed ones. Leaves its inputs in `entry`. */
static void run_token(const struct head *head, const struct state_run *run, int token, float *entry,
                      float *matrices) {
    if (token >= run->n_replayed) {
        run_row(head, run->first_row + token - run->n_replayed, entry, matrices);
        return;
    }
    memmove(entry, journal_entry(head, run->from, token), head->job->sizes.entry * sizeof *entry);
    advance(head, entry, matrices);
}

static void run_head(const void *context, int task, int thread) {
    const struct job *job = context;
    const struct state_run *run = &job->runs[task / job->shape.n_key_heads];
    if (run->n_rows == 0) {
        return;
    }
    struct head head = open_head(job, task % job->shape.n_key_heads, thread);
    float *matrices = slice_of(&head, run->to);
    int n_kept = run->n_replayed + run->n_rows - run->n_tentative;
    restore(&head, run->from, matrices);
    for (int token = 0; token < n_kept; token++) {
        run_token(&head, run, token, head.entry, matrices);
        if (run->saved != NO_STATE && token + 1 == run->saved_after) {
            store(&head, matrices, run->saved);
        }
    }
    store(&head, matrices, run->to);
    if (run->n_tentative > 0) {
        copy_floats(head.tentative, matrices, job->sizes.matrices);
    }
    for (int i = 0; i < run->n_tentative; i++) {
        run_token(&head, run, n_kept + i, journal_entry(&head, run->to, i), head.tentative);
    }
}

static void project(const struct cpu *cpu, int n_rows, const struct norm *norm,
                    const struct linear *linear, const float *x, struct matrix out) {
    struct gemm gemm = {
        .n_rows = n_rows,
        .in = x,
        .norm = norm,
        .matrix = &linear->matrix,
        .bias = &linear->bias,
        .lora = lora_rows_of(cpu, linear, 0),
        .epilogue = EPILOGUE_STORE,
        .scale = 1,
        .out = out,
    };
    gemm_run(cpu, &gemm);
}

void cpu_recurrent(struct device *device, const struct batch *batch,
                   const struct recurrent_weights *weights, const void *x,
                   const struct state_layer *states, void *out) {
    const struct cpu *cpu = cpu_of(device);
    struct recurrent_shape shape = cpu->workload.recurrent;
    struct job job = {
        .cpu = cpu,
        .shape = shape,
        .sizes = slice_sizes_of(shape),
        .weights = weights,
        .runs = batch->runs,
        .states = states,
        .projected = {gemm_free_scratch(cpu), projected_width(shape)},
        .out = {out, (size_t)shape.n_value_heads * shape.value_size},
    };
    job.gates =
        (struct matrix){matrix_row(job.projected, batch->n_rows), 2 * (size_t)shape.n_value_heads};
    project(cpu, batch->n_rows, &weights->norm, &weights->projection, x, job.projected);
    project(cpu, batch->n_rows, &weights->norm, &weights->gates, x, job.gates);
    pool_run(cpu->pool, batch->n_runs * shape.n_key_heads, run_head, &job);
}
