#include "tests/support/fake_device.h"

#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/memory.h"
#include "kernels/random.h"
#include "tests/support/fake_recurrence.h"

enum {
    GARBAGE = 0xA5,
    MAX_ALLOCATIONS = 32,
    HOLD_POLL_US = 200,
};

/* ---- The queue ---- */

struct fake;

/* An op with its arguments as they were at the call. Every activation is one uint32_t. */
struct task {
    void (*run)(const struct task *task);
    size_t count;
    const void *in;
    void *out;
    const int32_t *logit_rows;
    struct batch batch;
    struct kv_layer kv;
    struct state_layer states;
    int window;
    int pages[2]; /* to and from */
    struct sample_batch samples;
    struct fake *fake;
};

struct device_graph {
    struct task *tasks;
    size_t count;
    size_t capacity;
};

struct fake {
    struct device device;
    enum fake_timing timing;
    struct workload workload;
    struct fake_counts counts;
    bool is_full;
    int blur_odds;
    struct device_graph queue;
    size_t n_done;
    size_t marks[DEVICE_EVENTS];
    int n_marks_pending;
    struct device_graph *graphs; /* [count_most_graphs] */
    struct device_graph *target; /* the queue, or what is being captured */
    void *allocations[MAX_ALLOCATIONS];
    int n_allocations;
    atomic_bool is_broken;
    atomic_bool is_held;
};

static struct fake *fake_of(struct device *device) {
    return (struct fake *)device;
}

static void run_until(struct fake *fake, size_t end) {
    for (; fake->n_done < end; fake->n_done++) {
        const struct task *task = &fake->queue.tasks[fake->n_done];
        task->run(task);
    }
}

static void enqueue(struct device *device, struct task task) {
    struct fake *fake = fake_of(device);
    struct device_graph *list = fake->target;
    task.fake = fake;
    list->tasks = memory_grow(list->tasks, &list->capacity, list->count + 1, sizeof(task));
    list->tasks[list->count++] = task;
    if (fake->timing != FAKE_LAZY) {
        run_until(fake, fake->queue.count);
    }
}

/* ---- The ops ---- */

static int32_t *history_of(const struct history *history, int slot) {
    return history->tokens + (size_t)slot * history->stride;
}

static uint32_t *cell_of(const struct kv_layer *kv, int page, int position) {
    REQUIRE(page >= 0 && page < kv->n_pages);
    return (uint32_t *)((char *)kv->data + page * kv->page_stride) + position % PAGE_TOKENS;
}

static void run_embed(const struct task *task) {
    for (int i = 0; i < task->batch.n_rows; i++) {
        const struct row *row = &task->batch.rows[i];
        if (row->slot != NO_SLOT) {
            REQUIRE(row->position >= 0 && row->position < task->fake->workload.max_context);
            int32_t *stored = history_of(&task->samples.history, row->slot) + row->position;
            *stored = row->token == TOKEN_FROM_HISTORY ? *stored : row->token;
            REQUIRE(*stored >= 0 && *stored < task->fake->workload.vocabulary);
            ((uint32_t *)task->out)[i] = *stored;
            task->fake->counts.n_rows++;
        }
    }
}

static void run_qkv(const struct task *task) {
    for (int i = 0; i < task->batch.n_rows; i++) {
        const struct row *row = &task->batch.rows[i];
        if (row->slot != NO_SLOT) {
            *cell_of(&task->kv, row->page, row->position) = ((const uint32_t *)task->in)[i];
        }
    }
}

/* Other spans may write only the last few positions that this one reads, and none of its own. */
static void check_writers(const struct batch *batch, const struct span *span, int first) {
    int end = span->position + span->n_rows;
    for (int i = 0; i < batch->n_rows; i++) {
        const struct row *row = &batch->rows[i];
        bool is_read = row->slot != NO_SLOT && row->position >= first && row->position < end &&
                       row->page == batch->pages[span->first_page + row->position / PAGE_TOKENS];
        if (i >= span->first_row && i < span->first_row + span->n_rows) {
            REQUIRE(is_read && row->position == span->position + i - span->first_row);
        } else if (is_read) {
            REQUIRE(row->position < span->position &&
                    row->position >= span->position - MAX_DRAFT_TOKENS);
        }
    }
}

static void check_prefixes(const struct batch *batch, int window) {
    bool *is_listed = memory_new(batch->n_spans, sizeof(bool));
    for (int i = 0; i < batch->n_spans; i++) {
        struct shared_prefix prefix = batch->prefixes[i];
        REQUIRE(prefix.span < batch->n_spans && !is_listed[prefix.span]);
        is_listed[prefix.span] = true;
        if (prefix.n_keys == 0) {
            continue;
        }
        REQUIRE(i > 0);
        const struct span *pair[] = {&batch->spans[prefix.span],
                                     &batch->spans[batch->prefixes[i - 1].span]};
        for (int j = 0; j < 2; j++) {
            REQUIRE(pair[j]->n_rows == 1 && pair[j]->position >= prefix.n_keys &&
                    fake_first_visible(pair[j]->position, window) == 0);
        }
        for (int page = 0; page * PAGE_TOKENS < prefix.n_keys; page++) {
            REQUIRE(batch->pages[pair[0]->first_page + page] ==
                    batch->pages[pair[1]->first_page + page]);
        }
    }
    free(is_listed);
}

static void run_attention(const struct task *task) {
    if (task->batch.prefixes != NULL) {
        check_prefixes(&task->batch, task->window);
    }
    for (int i = 0; i < task->batch.n_spans; i++) {
        const struct span *span = &task->batch.spans[i];
        REQUIRE(task->batch.has_long_spans || span->n_rows <= 1);
        if (span->n_rows == 0) {
            continue;
        }
        REQUIRE(task->batch.max_context == 0 ||
                span->position + span->n_rows <= task->batch.max_context);
        int at = fake_first_visible(span->position, task->window);
        check_writers(&task->batch, span, at);
        uint32_t seen = 0;
        for (int row = 0; row < span->n_rows; row++) {
            if (task->window > 0) {
                at = fake_first_visible(span->position + row, task->window);
                seen = 0;
            }
            for (; at <= span->position + row; at++) {
                int page = task->batch.pages[span->first_page + at / PAGE_TOKENS];
                seen = fake_see(seen, *cell_of(&task->kv, page, at));
            }
            ((uint32_t *)task->out)[span->first_row + row] = fake_attend(seen);
        }
    }
}

static void run_recurrent(const struct task *task) {
    fake_recur(&task->batch, task->states, task->in, task->out);
    for (int i = 0; i < task->batch.n_runs; i++) {
        const struct state_run *run = &task->batch.runs[i];
        task->fake->counts.n_state_writes += run->n_replayed + run->n_rows > run->n_tentative;
    }
}

static void run_add(const struct task *task) {
    for (size_t i = 0; i < task->count; i++) {
        ((uint32_t *)task->out)[i] += ((const uint32_t *)task->in)[i];
    }
}

static void run_mix(const struct task *task) {
    for (size_t i = 0; i < task->count; i++) {
        ((uint32_t *)task->out)[i] = fake_mlp(((const uint32_t *)task->in)[i]);
    }
}

static void run_gather(const struct task *task) {
    for (size_t i = 0; i < task->count; i++) {
        ((uint32_t *)task->out)[i] = ((const uint32_t *)task->in)[task->logit_rows[i]];
    }
}

static void run_logits(const struct task *task) {
    for (size_t i = 0; i < task->count; i++) {
        ((uint32_t *)task->out)[i * logits_stride(FAKE_VOCABULARY)] =
            ((const uint32_t *)
                 task->in)[task->logit_rows != NULL ? (size_t)task->logit_rows[i] : i];
    }
}

static struct fake_logits weigh_row(const struct task *task, int index) {
    const struct fake *fake = task->fake;
    const struct sample_row *row = &task->samples.rows[index];
    struct fake_logits logits = {
        .x = ((const uint32_t *)task->in)[index * logits_stride(FAKE_VOCABULARY)],
        .vocabulary = fake->workload.vocabulary,
    };
    for (int i = 0; i < row->n_biases; i++) {
        const struct token_bias *bias = &task->samples.biases[row->first_bias + i];
        REQUIRE(bias->token < logits.vocabulary && logits.biases[bias->token] == 0);
        logits.biases[bias->token] = bias->bias;
    }
    int mask = task->samples.filters[index].mask;
    for (int32_t token = 0; mask != NO_MASK && token < logits.vocabulary; token++) {
        logits.biases[token] -= task->samples.masks[mask] >> token & 1 ? 0 : INFINITY;
    }
    if (fake->blur_odds > 0 && random_mix32(logits.x) % fake->blur_odds == 0) {
        logits.biases[random_mix32(~logits.x) % logits.vocabulary] += 2;
    }
    return logits;
}

static void run_sample(const struct task *task) {
    for (int i = 0; i < task->samples.n_rows; i++) {
        const struct sample_row *row = &task->samples.rows[i];
        struct fake_logits logits = weigh_row(task, i);
        int32_t *tokens = history_of(&task->samples.history, row->slot);
        struct sample_result *result = (struct sample_result *)task->out + i;
        fake_sample(&logits, row, tokens, result);
        /* A GPU's rows run at once, so no sample may overwrite what the next row reads. */
        bool is_followed = i + 1 < task->samples.n_rows && row[1].slot == row->slot;
        bool verifies_draft = task->samples.filters[i].verifies_draft;
        REQUIRE(verifies_draft == (row->scored_token == NO_TOKEN && is_followed));
        if (row->scored_token == NO_TOKEN && !verifies_draft) {
            REQUIRE(row->position + 1 < task->samples.history.stride);
            tokens[row->position + 1] = result->chosen.token == NO_TOKEN ? 0 : result->chosen.token;
        }
    }
}

static void run_copy(const struct task *task) {
    memcpy(task->out, task->in, task->count);
}

static void run_copy_page(const struct task *task) {
    for (size_t i = 0; i < task->count; i++) {
        struct kv_layer kv = task->kv;
        kv.data = (char *)kv.data + i * kv.page_stride * kv.n_pages;
        memcpy(cell_of(&kv, task->pages[0], 0), cell_of(&kv, task->pages[1], 0), kv.page_stride);
    }
}

static void plan_attention(struct device *device, const struct batch *batch) {
    struct fake *fake = fake_of(device);
    REQUIRE(batch->n_rows <= fake->workload.max_rows && batch->n_spans <= fake->workload.max_spans);
    REQUIRE(batch->group < fake->workload.n_groups);
    fake->counts.last_n_rows = batch->n_rows;
    fake->counts.n_sharing_passes += batch->prefixes != NULL;
}

/* The fake model has no matrix to adapt. */
static void plan_adapters(struct device *device, int n_rows, const int32_t *adapters) {
    (void)adapters;
    REQUIRE(fake_of(device)->workload.n_adapters > 0 && n_rows > 0);
}

static void embed(struct device *device, const struct batch *batch,
                  const struct embedding_weights *weights, const struct history *history, void *x) {
    (void)weights;
    enqueue(device,
            (struct task){run_embed, .batch = *batch, .samples.history = *history, .out = x});
}

static void qkv(struct device *device, const struct batch *batch, const struct qkv_weights *weights,
                const struct rope *rope, const void *x, const struct kv_layer *kv, void *query,
                void *gate) {
    (void)gate;
    (void)rope;
    (void)weights;
    (void)query;
    enqueue(device, (struct task){run_qkv, .batch = *batch, .kv = *kv, .in = x});
}

static void attention(struct device *device, const struct batch *batch, const void *query,
                      const struct kv_layer *kv, float scale, const struct attention_mask *mask,
                      struct attention_extras extras, void *out) {
    (void)extras;
    (void)scale;
    (void)query;
    int group_window = fake_of(device)->workload.windows[batch->group];
    REQUIRE(group_window == 0 || group_window == mask->window);
    enqueue(device, (struct task){run_attention, .batch = *batch, .kv = *kv, .window = mask->window,
                                  .out = out});
}

static void recurrent(struct device *device, const struct batch *batch,
                      const struct recurrent_weights *weights, const void *x,
                      const struct state_layer *states, void *out) {
    (void)weights;
    const struct workload *workload = &fake_of(device)->workload;
    REQUIRE(workload->recurrent.n_taps > 0 && batch->n_runs <= workload->max_spans);
    enqueue(device,
            (struct task){run_recurrent, .batch = *batch, .states = *states, .in = x, .out = out});
}

static void project_add(struct device *device, int n_rows, const struct projection_weights *weights,
                        const void *in, void *x) {
    (void)weights;
    enqueue(device, (struct task){run_add, .count = n_rows, .in = in, .out = x});
}

static void mlp_up(struct device *device, int n_rows, const struct mlp_up_weights *weights,
                   const void *x, void *out) {
    (void)weights;
    enqueue(device, (struct task){run_mix, .count = n_rows, .in = x, .out = out});
}

static void gather(struct device *device, int n_rows, const int32_t *rows, int width,
                   const void *in, void *out) {
    (void)width;
    enqueue(device,
            (struct task){run_gather, .count = n_rows, .logit_rows = rows, .in = in, .out = out});
}

static void logits(struct device *device, int n_rows, const int32_t *rows,
                   const struct head_weights *weights, const void *x, float *out) {
    (void)weights;
    REQUIRE(n_rows > 0 && n_rows <= fake_of(device)->workload.max_logit_rows);
    enqueue(device,
            (struct task){run_logits, .count = n_rows, .logit_rows = rows, .in = x, .out = out});
}

static void copy_page(struct device *device, const struct kv_layer *first, int n_layers, int to,
                      int from) {
    REQUIRE(to != from);
    fake_of(device)->counts.n_page_copies++;
    enqueue(device,
            (struct task){run_copy_page, .count = n_layers, .kv = *first, .pages = {to, from}});
}

static void sample(struct device *device, const struct sample_batch *batch, const float *in,
                   struct sample_result *results) {
    REQUIRE(batch->n_rows > 0 && batch->n_rows <= fake_of(device)->workload.max_logit_rows);
    enqueue(device, (struct task){run_sample, .samples = *batch, .in = in, .out = results});
}

/* ---- The device ---- */

/* One for each row count, with and without prefixes and adapters, and those of mixed steps. */
static int count_most_graphs(const struct workload *workload) {
    enum {
        MOST_MIXED = 48
    };
    return workload->max_spans * (workload->n_adapters > 0 ? 4 : 2) + MOST_MIXED;
}

static bool reserve(struct device *device, const struct workload *workload, struct error *error) {
    (void)error;
    REQUIRE(workload->vocabulary <= MASK_WORD_BITS);
    fake_of(device)->workload = *workload;
    fake_of(device)->graphs = memory_new(count_most_graphs(workload), sizeof(struct device_graph));
    return true;
}

static bool load(struct device *device, struct weight *const *weights, int n_weights,
                 struct error *error) {
    (void)device;
    (void)weights;
    return n_weights == 0 || error_set(error, "the fake model has no weights");
}

static void *allocate(struct device *device, size_t n_bytes, struct error *error) {
    (void)error;
    struct fake *fake = fake_of(device);
    REQUIRE(fake->n_allocations < MAX_ALLOCATIONS);
    void *data = memset(memory_new(n_bytes, 1), GARBAGE, n_bytes);
    fake->allocations[fake->n_allocations++] = data;
    return data;
}

static void memory(struct device *device, size_t *free_bytes, size_t *total_bytes) {
    *total_bytes = (size_t)1 << 30;
    *free_bytes = fake_of(device)->is_full ? 0 : *total_bytes;
}

static void copy(struct device *device, void *to, const void *from, size_t n_bytes) {
    fake_of(device)->counts.n_copies++;
    fake_of(device)->counts.last_copy_bytes = n_bytes;
    enqueue(device, (struct task){run_copy, .count = n_bytes, .in = from, .out = to});
}

static void event_mark(struct device *device, int event) {
    struct fake *fake = fake_of(device);
    fake->marks[event] = fake->queue.count;
    if (++fake->n_marks_pending > fake->counts.most_marks_pending) {
        fake->counts.most_marks_pending = fake->n_marks_pending;
    }
}

static bool event_wait(struct device *device, int event, struct error *error) {
    struct fake *fake = fake_of(device);
    while (fake->is_held) {
        usleep(HOLD_POLL_US);
    }
    fake->n_marks_pending--;
    run_until(fake, fake->marks[event]);
    return !fake->is_broken || error_set(error, "the fake device is broken");
}

static struct device_graph *capture(struct device *device, void (*enqueue_ops)(void *context),
                                    void *context) {
    struct fake *fake = fake_of(device);
    struct device_graph *graph = fake->graphs;
    while (graph->count > 0) {
        REQUIRE(++graph < fake->graphs + count_most_graphs(&fake->workload));
    }
    fake->counts.n_graphs++;
    fake->target = graph;
    enqueue_ops(context);
    fake->target = &fake->queue;
    return graph;
}

static void replay(struct device *device, struct device_graph *graph) {
    REQUIRE(graph->count > 0);
    fake_of(device)->counts.n_replays++;
    fake_of(device)->counts.last_n_rows = graph->tasks[0].batch.n_rows;
    for (size_t i = 0; i < graph->count; i++) {
        enqueue(device, graph->tasks[i]);
    }
}

static void discard(struct device *device, struct device_graph *graph) {
    fake_of(device)->counts.n_graphs--;
    graph->count = 0;
}

static void close_fake(struct device *device) {
    struct fake *fake = fake_of(device);
    for (int i = 0; i < fake->n_allocations; i++) {
        free(fake->allocations[i]);
    }
    for (int i = 0; fake->graphs != NULL && i < count_most_graphs(&fake->workload); i++) {
        free(fake->graphs[i].tasks);
    }
    free(fake->graphs);
    free(fake->queue.tasks);
    free(fake);
}

struct device *fake_device_open(enum fake_timing timing) {
    static const struct device_calls calls = {
        .reserve = reserve,
        .load = load,
        .allocate = allocate,
        .allocate_pinned = allocate,
        .memory = memory,
        .copy = copy,
        .event_mark = event_mark,
        .event_wait = event_wait,
        .capture = capture,
        .replay = replay,
        .discard = discard,
        .close = close_fake,
    };
    static const struct ops ops = {
        .plan_attention = plan_attention,
        .plan_adapters = plan_adapters,
        .embed = embed,
        .qkv = qkv,
        .attention = attention,
        .recurrent = recurrent,
        .project_add = project_add,
        .mlp_up = mlp_up,
        .gather = gather,
        .logits = logits,
        .copy_page = copy_page,
        .sample = sample,
    };
    struct fake *fake = memory_new(1, sizeof(*fake));
    fake->device = (struct device){.calls = &calls,
                                   .ops = &ops,
                                   .kind = "fake",
                                   .kv_type = DTYPE_F32,
                                   .shared_unit_keys = timing == FAKE_HOST ? 0 : PAGE_TOKENS,
                                   .least_shared_bytes = 1,
                                   .is_host = timing == FAKE_HOST};
    fake->timing = timing;
    fake->target = &fake->queue;
    return &fake->device;
}

struct fake_counts fake_device_counts(struct device *device) {
    return fake_of(device)->counts;
}

void fake_device_blur(struct device *device, int odds) {
    fake_of(device)->blur_odds = odds;
}

void fake_device_fill(struct device *device) {
    fake_of(device)->is_full = true;
}

void fake_device_break(struct device *device) {
    fake_of(device)->is_broken = true;
}

void fake_device_hold(struct device *device, bool is_held) {
    fake_of(device)->is_held = is_held;
}
