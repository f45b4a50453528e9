/* The forward pass of every family on every back end, and the device memory that it works
 * in, which lasts until the device closes. The device's thread calls it. */
#ifndef GANNET_ENGINE_RUN_FORWARD_H
#define GANNET_ENGINE_RUN_FORWARD_H

#include "engine/model/model.h"
#include "engine/schedule/step.h"
#include "kernels/device.h"

struct forward {
    struct device *device;
    const struct model *model;
    struct rope ropes[SPEC_MAX_ROPES];
    struct history history;
    /* Sized for the widest layer. */
    void *x;         /* [max_rows, hidden] */
    void *query;     /* [max_rows, n_query * size] */
    void *attended;  /* [max_rows, n_query * size] */
    void *activated; /* [max_rows, intermediate] */
    float *logits;   /* [max_logit_rows, logits_stride] */
    char *cache;     /* each layer's n_pages in turn */
    int n_pages;
};

/* The model's weights are on the device. Allocates all but the cache. */
bool forward_init(struct forward *forward, struct device *device, const struct model *model,
                  const struct step_limits *limits, struct error *error);
/* What one page takes over all layers. */
size_t forward_page_bytes(const struct forward *forward);
bool forward_allocate_cache(struct forward *forward, int n_pages, struct error *error);

/* Enqueues the batch, and the logits of the rows that `logit_rows` (device memory) lists. */
void forward_run(const struct forward *forward, const struct batch *batch, int n_logit_rows,
                 const int32_t *logit_rows);

#endif
