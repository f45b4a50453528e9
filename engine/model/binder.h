/* Binds a spec to a checkpoint: looks up each tensor that the spec names, checks it against the
 * spec's sizes, and points a weight at it. Only matrices that are stored transposed are copied. One
 * thread at a time. */
#ifndef GANNET_ENGINE_MODEL_BINDER_H
#define GANNET_ENGINE_MODEL_BINDER_H

#include "engine/model/checkpoint/copies.h"
#include "engine/model/config.h"
#include "engine/model/layer.h"

struct bound_weight {
    struct weight *weight;
    bool is_layer_matrix; /* as opposed to a norm, a bias, a router, the embedding or the head */
};

/* The caller gives the first three fields, and frees `weights`, after a failure too. */
struct binder {
    const struct model_config *config;
    struct shards *shards;
    struct tensor_copies *copies;
    struct bound_weight *weights; /* in the order of the forward pass */
    size_t n_weights;
    size_t capacity;
    char *scope; /* what the spec's names follow: the root, and then the current layer */
    struct error *error;
};

/* `layers` has a zeroed one for each of the spec's. A tied head shares the embedding's data. Fails,
 * naming it, on a tensor that is neither used nor on the family's or the format's skip list. */
bool binder_run(struct binder *binder, struct embedding_weights *embedding, struct layer *layers,
                struct head_weights *head, struct error *error);

#endif
