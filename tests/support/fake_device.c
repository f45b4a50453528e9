#include "tests/support/fake_device.h"

#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/memory.h"
#include "engine/grammar/grammar.h"
#include "kernels/random.h"

enum {
    N_BLOCKS = 2,
    PAGE_CELLS = 2 * PAGE_TOKENS,
    GARBAGE = 0xA5,
    MAX_ALLOCATIONS = 32,
    HOLD_POLL_US = 200,
};

_Static_assert((int)FAKE_VOCABULARY <= (int)MASK_WORD_BITS, "a mask is one word");

/* ---- The model ---- */

static uint32_t fold(uint32_t state, uint32_t value) {
    return random_mix32(state * 31 + value + 1);
}

/* `tokens` run to the row's position, and `biases` has an entry for every token. */
static struct token_logprob choose(uint32_t state, const int32_t *tokens,
                                   const struct sample_row *row, const float *biases) {
    for (int i = 0; i <= row->position; i++) {
        if (tokens[i] == FAKE_POISON) {
            return (struct token_logprob){NO_TOKEN, 0};
        }
        state = fold(state, tokens[i] + (i >= row->n_prompt));
    }
    int32_t best = row->scored_token;
    float best_score = -INFINITY;
    for (int32_t token = 0; row->scored_token == NO_TOKEN && token < FAKE_POISON; token++) {
        float score = random_unit(state ^ row->sampling.seed, token) + biases[token];
        if (score > best_score) {
            best = token;
            best_score = score;
        }
    }
    return (struct token_logprob){best, best == NO_TOKEN ? 0 : -(float)(fold(state, best) >> 8)};
}

static uint32_t advance_state(uint32_t *seen, int32_t token) {
    uint32_t x = token;
    for (int i = 0; i < N_BLOCKS; i++) {
        seen[i] = fold(seen[i], x);
        x += seen[i];
        x += random_mix32(x);
    }
    return x;
}

static bool is_stop(const struct request *request, int32_t token) {
    bool is_listed = false;
    for (int i = 0; i < request->n_stop_tokens; i++) {
        is_listed |= request->stop_tokens[i] == token;
    }
    return is_listed;
}

/* The request's biases, with -inf for every token that it does not allow here. */
static void weigh_tokens(const struct request *request, struct matcher matcher, int n_generated,
                         float *biases) {
    for (int i = 0; i < request->n_biases; i++) {
        biases[request->biases[i].token] = request->biases[i].bias;
    }
    for (int32_t token = 0; token < FAKE_VOCABULARY; token++) {
        struct matcher moved = matcher;
        bool is_allowed = !is_stop(request, token) || n_generated >= request->min_tokens;
        if (is_allowed && matcher.grammar != NULL) {
            is_allowed =
                is_stop(request, token) ? matcher_may_end(matcher) : matcher_advance(&moved, token);
        }
        biases[token] -= is_allowed ? 0 : INFINITY;
    }
}

int fake_answer(const struct request *request, struct event *events) {
    int32_t tokens[FAKE_CONTEXT] = {0};
    memcpy(tokens, request->prompt, request->n_prompt * sizeof(int32_t));
    struct matcher matcher = {0};
    if (request->grammar != NULL) {
        matcher = matcher_start(request->grammar);
    }
    uint32_t seen[N_BLOCKS] = {0};
    int n_events = 0;
    for (int position = 0; n_events == 0 || !events[n_events - 1].finish; position++) {
        uint32_t state = advance_state(seen, tokens[position]);
        int n_generated = position + 1 - request->n_prompt;
        if (n_generated < 0 && !request->score_prompt) {
            continue;
        }
        float biases[FAKE_VOCABULARY] = {0};
        weigh_tokens(request, matcher, n_generated, biases);
        struct sample_row row = {.sampling = request->sampling,
                                 .position = position,
                                 .n_prompt = request->n_prompt,
                                 .scored_token = n_generated < 0 ? tokens[position + 1] : NO_TOKEN};
        struct token_logprob chosen = choose(state, tokens, &row, biases);
        struct event *event = &events[n_events++];
        *event =
            (struct event){.request_id = request->id, .kind = EVENT_TOKEN, .result.chosen = chosen};
        tokens[position + 1] = chosen.token;
        if (chosen.token == NO_TOKEN) {
            event->kind = EVENT_END;
            event->finish = FINISH_BAD_LOGITS;
        } else if (n_generated < 0) {
            event->kind = EVENT_PROMPT_TOKEN;
        } else if (is_stop(request, chosen.token)) {
            event->finish = FINISH_STOP_TOKEN;
        } else if (matcher.grammar != NULL && matcher_advance(&matcher, chosen.token) &&
                   matcher_is_complete(matcher)) {
            event->finish = FINISH_GRAMMAR;
        } else if (n_generated + 1 == request->max_tokens) {
            event->finish = FINISH_LENGTH;
        }
    }
    return n_events;
}

struct model *fake_model_new(void) {
    struct model model = {
        .n_blocks = N_BLOCKS,
        .hidden = 1,
        .intermediate = 1,
        .vocabulary = FAKE_VOCABULARY,
        .max_context = FAKE_CONTEXT,
        .heads = {1, 1, 1},
        .blocks = memory_new(N_BLOCKS, sizeof(struct model_block)),
    };
    return memory_copy(&model, 1, sizeof(model));
}

void fake_model_free(struct model *model) {
    free(model->blocks);
    free(model);
}

/* ---- The queue ---- */

/* An op with its arguments as they were at the call. Every activation is one uint32_t. */
struct task {
    void (*run)(const struct task *task);
    size_t count;
    const void *in;
    void *out;
    const int32_t *logit_rows;
    struct batch batch;
    struct kv_layer kv;
    struct sample_batch samples;
};

struct recording {
    struct task *tasks;
    size_t count;
    size_t capacity;
};

struct fake {
    struct device device;
    enum fake_timing timing;
    struct workload workload;
    struct fake_counts counts;
    struct recording queue;
    size_t n_done;
    size_t marks[DEVICE_EVENTS];
    int n_marks_pending;
    struct recording *recordings; /* [max_spans] */
    struct recording *target;     /* the queue, or what is being recorded */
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
    struct recording *list = fake->target;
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
    return (uint32_t *)kv->data + (size_t)page * PAGE_CELLS + position % PAGE_TOKENS;
}

static void run_embed(const struct task *task) {
    for (int i = 0; i < task->batch.n_rows; i++) {
        const struct row *row = &task->batch.rows[i];
        if (row->slot != NO_SLOT) {
            int32_t *stored = history_of(&task->samples.history, row->slot) + row->position;
            *stored = row->token == TOKEN_FROM_HISTORY ? *stored : row->token;
            REQUIRE(*stored >= 0 && *stored < FAKE_VOCABULARY);
            ((uint32_t *)task->out)[i] = *stored;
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

static void run_attention(const struct task *task) {
    for (int i = 0; i < task->batch.n_spans; i++) {
        const struct span *span = &task->batch.spans[i];
        REQUIRE(task->batch.has_long_spans || span->n_rows <= 1);
        uint32_t seen = 0;
        for (int at = 0; span->n_rows > 0 && at < span->position + span->n_rows; at++) {
            int page = task->batch.pages[span->first_page + at / PAGE_TOKENS];
            seen = fold(seen, *cell_of(&task->kv, page, at));
            if (at >= span->position) {
                ((uint32_t *)task->out)[span->first_row + at - span->position] = seen;
            }
        }
    }
}

static void run_add(const struct task *task) {
    for (size_t i = 0; i < task->count; i++) {
        ((uint32_t *)task->out)[i] += ((const uint32_t *)task->in)[i];
    }
}

static void run_mix(const struct task *task) {
    for (size_t i = 0; i < task->count; i++) {
        ((uint32_t *)task->out)[i] = random_mix32(((const uint32_t *)task->in)[i]);
    }
}

static void run_logits(const struct task *task) {
    for (size_t i = 0; i < task->count; i++) {
        ((uint32_t *)task->out)[i * logits_stride(FAKE_VOCABULARY)] =
            ((const uint32_t *)task->in)[task->logit_rows[i]];
    }
}

static void run_sample(const struct task *task) {
    for (int i = 0; i < task->samples.n_rows; i++) {
        const struct sample_row *row = &task->samples.rows[i];
        float biases[FAKE_VOCABULARY] = {0};
        for (int j = 0; j < row->n_biases; j++) {
            const struct token_bias *bias = &task->samples.biases[row->first_bias + j];
            REQUIRE(biases[bias->token] == 0);
            biases[bias->token] = bias->bias;
        }
        int mask = task->samples.filters[i].mask;
        for (int32_t token = 0; mask != NO_MASK && token < FAKE_VOCABULARY; token++) {
            biases[token] -= task->samples.masks[mask] >> token & 1 ? 0 : INFINITY;
        }
        int32_t *tokens = history_of(&task->samples.history, row->slot);
        uint32_t state = ((const uint32_t *)task->in)[i * logits_stride(FAKE_VOCABULARY)];
        struct token_logprob chosen = choose(state, tokens, row, biases);
        ((struct sample_result *)task->out)[i].chosen = chosen;
        if (row->scored_token == NO_TOKEN) {
            REQUIRE(row->position + 1 < task->samples.history.stride);
            tokens[row->position + 1] = chosen.token == NO_TOKEN ? 0 : chosen.token;
        }
    }
}

static void run_copy(const struct task *task) {
    memcpy(task->out, task->in, task->count);
}

static void plan(struct device *device, const struct batch *batch, const struct rope *rope) {
    (void)rope;
    struct fake *fake = fake_of(device);
    REQUIRE(batch->n_rows <= fake->workload.max_rows && batch->n_spans <= fake->workload.max_spans);
    fake->counts.last_n_rows = batch->n_rows;
}

static void embed(struct device *device, const struct batch *batch, const struct weight *tokens,
                  const struct weight *positions, const struct history *history, void *x) {
    (void)tokens;
    (void)positions;
    enqueue(device,
            (struct task){run_embed, .batch = *batch, .samples.history = *history, .out = x});
}

static void qkv(struct device *device, const struct batch *batch, const struct qkv_weights *weights,
                const void *x, const struct kv_layer *kv, void *query) {
    (void)weights;
    (void)query;
    enqueue(device, (struct task){run_qkv, .batch = *batch, .kv = *kv, .in = x});
}

static void attention(struct device *device, const struct batch *batch, const void *query,
                      const struct kv_layer *kv, const struct attention_mask *mask, void *out) {
    (void)query;
    (void)mask;
    enqueue(device, (struct task){run_attention, .batch = *batch, .kv = *kv, .out = out});
}

static void project_add(struct device *device, int n_rows, const struct linear *linear,
                        const void *in, void *x) {
    (void)linear;
    enqueue(device, (struct task){run_add, .count = n_rows, .in = in, .out = x});
}

static void mlp_up(struct device *device, int n_rows, const struct mlp_up_weights *weights,
                   const void *x, void *out) {
    (void)weights;
    enqueue(device, (struct task){run_mix, .count = n_rows, .in = x, .out = out});
}

static void logits(struct device *device, int n_rows, const int32_t *rows, const struct norm *norm,
                   const struct weight *head, const void *x, float *out) {
    (void)norm;
    (void)head;
    REQUIRE(n_rows > 0 && n_rows <= fake_of(device)->workload.max_logit_rows);
    enqueue(device,
            (struct task){run_logits, .count = n_rows, .logit_rows = rows, .in = x, .out = out});
}

static void sample(struct device *device, const struct sample_batch *batch, const float *in,
                   struct sample_result *results) {
    enqueue(device, (struct task){run_sample, .samples = *batch, .in = in, .out = results});
}

/* ---- The device ---- */

static bool reserve(struct device *device, const struct workload *workload, struct error *error) {
    (void)error;
    fake_of(device)->workload = *workload;
    fake_of(device)->recordings = memory_new(workload->max_spans, sizeof(struct recording));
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
    (void)device;
    *free_bytes = *total_bytes = (size_t)1 << 30;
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

static struct recording *record(struct device *device, void (*enqueue_ops)(void *context),
                                void *context) {
    struct fake *fake = fake_of(device);
    REQUIRE(fake->counts.n_recordings < fake->workload.max_spans);
    struct recording *recording = &fake->recordings[fake->counts.n_recordings++];
    fake->target = recording;
    enqueue_ops(context);
    fake->target = &fake->queue;
    return recording;
}

static void replay(struct device *device, struct recording *recording) {
    fake_of(device)->counts.n_replays++;
    fake_of(device)->counts.last_n_rows = recording->tasks[0].batch.n_rows;
    for (size_t i = 0; i < recording->count; i++) {
        enqueue(device, recording->tasks[i]);
    }
}

static void close_fake(struct device *device) {
    struct fake *fake = fake_of(device);
    for (int i = 0; i < fake->n_allocations; i++) {
        free(fake->allocations[i]);
    }
    for (int i = 0; i < fake->counts.n_recordings; i++) {
        free(fake->recordings[i].tasks);
    }
    free(fake->recordings);
    free(fake->queue.tasks);
    free(fake);
}

struct device *fake_device_open(enum fake_timing timing) {
    static const struct device_calls calls = {reserve, load,   allocate,   allocate,
                                              memory,  copy,   event_mark, event_wait,
                                              record,  replay, close_fake};
    static const struct ops ops = {plan,        embed,  qkv,    attention,
                                   project_add, mlp_up, logits, sample};
    struct fake *fake = memory_new(1, sizeof(*fake));
    fake->device = (struct device){
        .calls = &calls, .ops = &ops, .kind = "fake", .is_host = timing == FAKE_HOST};
    fake->timing = timing;
    fake->target = &fake->queue;
    return &fake->device;
}

struct fake_counts fake_device_counts(struct device *device) {
    return fake_of(device)->counts;
}

void fake_device_break(struct device *device) {
    fake_of(device)->is_broken = true;
}

void fake_device_hold(struct device *device, bool is_held) {
    fake_of(device)->is_held = is_held;
}
