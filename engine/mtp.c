#include "engine/mtp.h"

#include <stdlib.h>
#include <sys/param.h>

#include "base/memory.h"
#include "engine/decode/acceptance.h"
#include "engine/run/pack.h"
#include "engine/schedule/step_cost.h"

enum {
    MOST_ROWS = SPECULATION_MAX_RUNNING,
    /* The runner's events are free while no step is in flight. */
    DRAFTS_EVENT = 0,
};

struct mtp;

/* The head's pass over one row of each of up to shape.n_rows sequences. */
struct pass {
    const struct mtp *mtp;
    struct pack_shape shape;
    struct device_graph *graph;
};

struct mtp {
    struct proposer proposer;
    const struct forward *forward;
    int max_rows;
    char *input;
    /* Pinned, for each draft token of a round. */
    char *staged[MAX_DRAFT_TOKENS];
    struct sample_result *results[MAX_DRAFT_TOKENS];
    struct pass passes[MOST_ROWS + 1]; /* by row count */
};

static void estimate(struct proposer *proposer, struct draft *const *drafts, int n_drafts) {
    (void)proposer;
    for (int i = 0; i < n_drafts; i++) {
        float rate = acceptance_update(drafts[i]);
        for (int j = 0; j < MAX_DRAFT_TOKENS; j++) {
            drafts[i]->acceptance[j] = rate;
        }
    }
}

static void enqueue_pass(void *context) {
    const struct pass *pass = context;
    struct pack_arrays arrays = pack_locate(pass->mtp->input, pass->shape);
    struct batch batches[KV_MAX_GROUPS];
    pack_describe_batches(&arrays, pass->shape, batches);
    forward_draft(pass->mtp->forward, batches, &arrays.mtp);
}

/* On a GPU, row counts are rounded up to a power of two. */
static const struct pass *captured_pass(struct mtp *mtp, int n_sequences) {
    const struct forward *forward = mtp->forward;
    int n_rows = forward->device->is_host ? n_sequences : 1;
    while (n_rows < n_sequences) {
        n_rows = MIN(2 * n_rows, mtp->max_rows);
    }
    struct pass *pass = &mtp->passes[n_rows];
    if (pass->mtp == NULL) {
        *pass = (struct pass){
            .mtp = mtp,
            .shape = {.n_rows = n_rows,
                      .n_spans = n_rows,
                      .n_logit_rows = n_rows,
                      .n_groups = forward->cache.layout.groups.count,
                      .first_mtp_row = forward->first_mtp_row},
        };
        pass->graph = forward->device->calls->capture(forward->device, enqueue_pass, pass);
    }
    return pass;
}

/* The row that samples a draft's token number `index`. */
static struct step_span describe_span(const struct draft *draft, int index) {
    int position = draft->n_tokens - 1 + index;
    return (struct step_span){
        .request = draft->request,
        .slot = draft->slot,
        .position = position,
        .n_rows = 1,
        .n_logit_rows = 1,
        .tokens = index == 0 ? draft->tokens + position : NULL,
        .table = draft->table,
        .biases = draft->biases,
        .n_biases = draft->n_biases,
    };
}

/* Enqueues token number `index` of the drafts that want it. False if none does. */
static bool launch_tokens(struct mtp *mtp, struct draft *const *drafts, int n_drafts, int index) {
    const struct forward *forward = mtp->forward;
    struct device *device = forward->device;
    struct step_span spans[MOST_ROWS];
    int count = 0;
    for (int i = 0; i < n_drafts; i++) {
        if (index < drafts[i]->n_wanted) {
            REQUIRE(count < mtp->max_rows);
            spans[count++] = describe_span(drafts[i], index);
        }
    }
    if (count == 0) {
        return false;
    }
    struct step step = {.spans = spans, .n_spans = count, .n_rows = count, .n_logit_rows = count};
    const struct pass *pass = captured_pass(mtp, count);
    struct pack_extent extent = pack_step(mtp->staged[index], pass->shape, &step, NULL);
    device->calls->copy(device, mtp->input, mtp->staged[index], extent.n_bytes);
    device->calls->replay(device, pass->graph);
    struct pack_arrays arrays = pack_locate(mtp->input, pass->shape);
    struct sample_batch samples = {
        .n_rows = count,
        .rows = arrays.sample_rows,
        .biases = (const struct token_bias *)(mtp->input + extent.biases_offset),
        .history = forward->history,
        .filters = arrays.filters,
    };
    device->ops->sample(device, &samples, forward->logits, mtp->results[index]);
    return true;
}

/* A draft ends where the head's logits gave no token. */
static void take_tokens(const struct sample_result *results, struct draft *const *drafts,
                        int n_drafts, int index) {
    for (int i = 0; i < n_drafts; i++) {
        struct draft *draft = drafts[i];
        if (index >= draft->n_wanted) {
            continue;
        }
        if (index == 0) {
            acceptance_begin_round(draft);
        }
        int32_t token = results++->chosen.token;
        if (token != NO_TOKEN && draft->count == index) {
            acceptance_append(draft, token);
        }
    }
}

static bool propose(struct proposer *proposer, struct draft *const *drafts, int n_drafts,
                    struct error *error) {
    struct mtp *mtp = (struct mtp *)proposer;
    struct device *device = mtp->forward->device;
    int n_passes = 0;
    while (n_passes < MAX_DRAFT_TOKENS && launch_tokens(mtp, drafts, n_drafts, n_passes)) {
        n_passes++;
    }
    device->calls->event_mark(device, DRAFTS_EVENT);
    if (!device->calls->event_wait(device, DRAFTS_EVENT, error)) {
        return false;
    }
    for (int index = 0; index < n_passes; index++) {
        take_tokens(mtp->results[index], drafts, n_drafts, index);
    }
    return true;
}

static void close_mtp(struct proposer *proposer) {
    free(proposer);
}

static bool allocate_buffers(struct mtp *mtp, const struct step_limits *limits,
                             struct error *error) {
    struct device *device = mtp->forward->device;
    struct step_limits own = *limits;
    own.max_spans = own.max_logit_rows = mtp->max_rows;
    size_t input_bytes = pack_max_bytes(&own, &mtp->forward->cache.layout.groups);
    size_t results_bytes = mtp->max_rows * sizeof(struct sample_result);
    for (int i = 0; i < MAX_DRAFT_TOKENS; i++) {
        mtp->staged[i] = device->calls->allocate_pinned(device, input_bytes, error);
        mtp->results[i] = device->calls->allocate_pinned(device, results_bytes, error);
        if (mtp->staged[i] == NULL || mtp->results[i] == NULL) {
            return false;
        }
    }
    mtp->input = device->calls->allocate(device, input_bytes, error);
    return mtp->input != NULL;
}

struct proposer *mtp_open(const struct forward *forward, const struct step_limits *limits,
                          struct error *error) {
    static const struct proposer_calls calls = {estimate, propose, close_mtp};
    struct mtp *mtp = memory_new(1, sizeof(*mtp));
    mtp->proposer = (struct proposer){
        .calls = &calls,
        .weight_bytes = step_cost_mtp_bytes(forward->model, forward->device->is_host),
        .writes_pages = true,
    };
    mtp->forward = forward;
    mtp->max_rows = MIN(limits->max_spans, MOST_ROWS);
    if (!allocate_buffers(mtp, limits, error)) {
        free(mtp);
        return NULL;
    }
    return &mtp->proposer;
}
