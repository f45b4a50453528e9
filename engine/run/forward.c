#include "engine/run/forward.h"

#include <math.h>
#include <string.h>
#include <sys/param.h>

static size_t layer_page_bytes(const struct forward *forward) {
    const struct heads *heads = &forward->model->heads;
    return kv_run_bytes(forward->device->kv_type, heads->size) * 2 * heads->n_kv;
}

void forward_run(const struct forward *forward, const struct batch *batch, int n_logit_rows,
                 const int32_t *logit_rows) {
    struct device *device = forward->device;
    const struct ops *ops = device->ops;
    const struct model *model = forward->model;
    size_t layer_bytes = layer_page_bytes(forward) * forward->n_pages;
    void *x = forward->x;
    const struct rope *rope = model->rope_frequencies != NULL ? &forward->rope : NULL;
    float scale = 1 / sqrtf((float)model->heads.size);

    if (rope != NULL) {
        ops->plan_rope(device, batch, rope);
    }
    ops->plan_attention(device, batch);
    ops->embed(device, batch, &model->embedding, &forward->history, x);
    for (int i = 0; i < model->n_blocks; i++) {
        const struct model_block *block = &model->blocks[i];
        struct kv_layer kv = {forward->cache + i * layer_bytes, forward->n_pages,
                              layer_page_bytes(forward)};
        struct attention_mask mask = {.window = block->window};
        ops->qkv(device, batch, &block->qkv, rope, x, &kv, forward->query);
        ops->attention(device, batch, forward->query, &kv, scale, &mask, forward->attended);
        ops->project_add(device, batch->n_rows, &block->attention_out, forward->attended, x);
        ops->mlp_up(device, batch->n_rows, &block->mlp_up, x, forward->activated);
        ops->project_add(device, batch->n_rows, &block->mlp_down, forward->activated, x);
    }
    if (n_logit_rows > 0) {
        ops->logits(device, n_logit_rows, logit_rows, &model->head, x, forward->logits);
    }
}

static bool upload_rope(struct forward *forward, int max_rows, struct error *error) {
    struct device *device = forward->device;
    const struct model *model = forward->model;
    if (model->rope_frequencies == NULL) {
        return true;
    }
    size_t n_bytes = model->heads.size / 2 * sizeof(float);
    float *staged = device->calls->allocate_pinned(device, n_bytes, error);
    float *frequencies = staged != NULL ? device->calls->allocate(device, n_bytes, error) : NULL;
    if (frequencies == NULL) {
        return false;
    }
    memcpy(staged, model->rope_frequencies, n_bytes);
    device->calls->copy(device, frequencies, staged, n_bytes);
    forward->rope = (struct rope){model->heads.size / 2, frequencies, model->rope_gain,
                                  device->calls->allocate(device, 2 * n_bytes * max_rows, error)};
    return forward->rope.table != NULL;
}

static bool allocate_rows(struct device *device, int n_rows, size_t row_bytes, void **rows,
                          struct error *error) {
    *rows = device->calls->allocate(device, roundup(n_rows, ROW_ALIGNMENT) * row_bytes, error);
    return *rows != NULL;
}

bool forward_init(struct forward *forward, struct device *device, const struct model *model,
                  const struct step_limits *limits, struct error *error) {
    *forward = (struct forward){.device = device, .model = model};
    int n_rows = limits->max_rows;
    size_t item_bytes = dtype_bytes(device->activation_type);
    size_t query_bytes = item_bytes * model->heads.n_query * model->heads.size;
    void *logits = NULL;
    void *history = NULL;
    bool ok = allocate_rows(device, n_rows, item_bytes * model->hidden, &forward->x, error) &&
              allocate_rows(device, n_rows, query_bytes, &forward->query, error) &&
              allocate_rows(device, n_rows, query_bytes, &forward->attended, error) &&
              allocate_rows(device, n_rows, item_bytes * model->intermediate, &forward->activated,
                            error) &&
              allocate_rows(device, limits->max_logit_rows,
                            sizeof(float) * logits_stride(model->vocabulary), &logits, error) &&
              allocate_rows(device, limits->max_spans, sizeof(int32_t) * limits->max_context,
                            &history, error);
    forward->logits = logits;
    forward->history = (struct history){history, limits->max_context};
    return ok && upload_rope(forward, n_rows, error);
}

size_t forward_page_bytes(const struct forward *forward) {
    return layer_page_bytes(forward) * forward->model->n_blocks;
}

bool forward_allocate_cache(struct forward *forward, int n_pages, struct error *error) {
    struct device *device = forward->device;
    forward->n_pages = n_pages;
    forward->cache = device->calls->allocate(device, forward_page_bytes(forward) * n_pages, error);
    return forward->cache != NULL;
}
