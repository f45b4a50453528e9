/* One walk over a model lists its numbers. It either records them, or compares them with those that
 * were recorded. Whatever the ops read of a model beside its weights must be listed here. */
#include "engine/model/blueprint.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

enum {
    NO_LAYER = -1
};

struct blueprint {
    const char *architecture;
    double *values;
    size_t count;
    size_t capacity;
};

struct walk {
    struct blueprint *recording; /* or NULL */
    const struct blueprint *expected;
    size_t next;
    struct model *model;
    /* Where it is, for the message. */
    int layer;
    const struct weight *weight;
    bool has_failed;
    struct error *error;
};

static void note(struct walk *walk, const char *what, double value) {
    struct blueprint *recording = walk->recording;
    if (recording != NULL) {
        recording->values = memory_grow(recording->values, &recording->capacity,
                                        recording->count + 1, sizeof(value));
        recording->values[recording->count++] = value;
        return;
    }
    if (walk->has_failed) {
        return;
    }
    REQUIRE(walk->next < walk->expected->count); /* every count is noted before its items */
    double served = walk->expected->values[walk->next++];
    if (served == value) {
        return;
    }
    walk->has_failed = true;
    error_set(walk->error, "%s differs from the served model's (%.9g, not %.9g)", what, value,
              served);
    if (walk->weight != NULL) {
        error_prefix(walk->error, "%s", model_name_weight(walk->model, walk->weight));
    } else if (walk->layer != NO_LAYER) {
        error_prefix(walk->error, "layer %d", walk->layer);
    }
}

/* The other norms take their epsilon and their kind from the same settings as the final one. */
static void note_ends(struct walk *walk, const struct model *model) {
    note(walk, "the number of layers", model->n_layers);
    note(walk, "the pooling mode", model->pooling.mode);
    note(walk, "the format of inputs in modality_config", model->pooling.input);
    note(walk, "the hidden size", model->hidden);
    note(walk, "the vocabulary's size", model->vocabulary);
    note(walk, "the context length", model->max_context);
    note(walk, "the norms' epsilon", model->head.norm.epsilon);
    note(walk, "whether norms are zero-centred", model->head.norm.is_zero_centered);
    note(walk, "the embedding's scale", model->embedding.scale);
    note(walk, "the per-layer embedding's scale", model->layer_inputs.token_scale);
    note(walk, "the per-layer projection's scale", model->layer_inputs.projection_scale);
    note(walk, "the per-layer inputs' scale", model->layer_inputs.scale);
    note(walk, "the logits' scale", model->head.scale);
    note(walk, "the logits' cap", model->head.cap);
    note(walk, "whether the head is tied to the embedding",
         model->head.matrix.parts[0].data == model->embedding.tokens.parts[0].data);
    note(walk, "the number of RoPE tables", model->n_ropes);
    for (const struct rope_table *rope = model->ropes; rope < model->ropes + model->n_ropes;
         rope++) {
        note(walk, "RoPE's width", rope->n_rotated);
        note(walk, "RoPE's gain", rope->gain);
        for (int i = 0; i < rope->n_rotated / 2; i++) {
            note(walk, "a frequency of RoPE", rope->frequencies[i]);
        }
    }
}

static void note_attention(struct walk *walk, const struct attention_layer *attention) {
    note(walk, "the number of query heads", attention->heads.n_query);
    note(walk, "the number of KV heads", attention->heads.n_kv);
    note(walk, "the head size", attention->heads.size);
    note(walk, "the sliding window", attention->window);
    note(walk, "the choice of RoPE table", attention->rope);
    note(walk, "attention's scale", attention->score_scale);
    note(walk, "whether attention is gated", attention->qkv.has_gate);
    note(walk, "the source of keys and values", attention->qkv.kv_source);
    note(walk, "the layer whose cache is read", attention->source_layer);
    note(walk, "whether values are normed", attention->qkv.norms_values);
    note(walk, "the query scaling's beta", attention->qkv.query_scaling.beta);
    note(walk, "the query scaling's period", attention->qkv.query_scaling.period);
    note(walk, "attention's residual scale", attention->out.residual.scale);
}

static void note_recurrent(struct walk *walk, const struct recurrent_layer *recurrent) {
    note(walk, "the number of recurrent key heads", recurrent->shape.n_key_heads);
    note(walk, "the number of recurrent value heads", recurrent->shape.n_value_heads);
    note(walk, "the recurrent key size", recurrent->shape.key_size);
    note(walk, "the recurrent value size", recurrent->shape.value_size);
    note(walk, "the convolution's width", recurrent->shape.n_taps);
    note(walk, "whether recurrent rows are grouped", recurrent->weights.is_grouped);
    note(walk, "the recurrent residual scale", recurrent->out.residual.scale);
}

static void note_mlp(struct walk *walk, const struct mlp_layer *mlp) {
    note(walk, "the MLP's width", mlp->intermediate);
    note(walk, "the MLP's activation", mlp->up.activation);
    note(walk, "the MLP's residual scale", mlp->down.residual.scale);
}

static void note_experts(struct walk *walk, const struct experts_weights *moe) {
    note(walk, "the number of experts", moe->shape.n_experts);
    note(walk, "the number of experts for a token", moe->shape.n_chosen);
    note(walk, "the experts' width", moe->shape.intermediate);
    note(walk, "the shared expert's width", moe->shape.shared_intermediate);
    note(walk, "the experts' activation", moe->activation);
    note(walk, "the router's scale", moe->router_scale);
    note(walk, "whether routing weights are renormalised", moe->renormalizes);
    note(walk, "the experts' residual scale", moe->residual.scale);
}

static void note_layer(struct walk *walk, int index) {
    const struct layer *layer = &walk->model->layers[index];
    walk->layer = index;
    note(walk, "the kind of mixer", layer->mixer);
    note(walk, "the kind of feed-forward", layer->feed_forward);
    note_attention(walk, &layer->attention);
    note_recurrent(walk, &layer->recurrent);
    note_mlp(walk, &layer->mlp);
    note_mlp(walk, &layer->input_mlp);
    note_experts(walk, &layer->moe);
    walk->layer = NO_LAYER;
}

/* How a matrix is cut into tensors, packed or transposed does not matter, as `load` undoes it. */
static void note_weights(struct walk *walk, struct weight *const *weights, int count) {
    note(walk, "the number of weights", count);
    for (int i = 0; i < count; i++) {
        const struct weight *weight = walk->weight = weights[i];
        note(walk, "the number of rows", weight->n_rows);
        note(walk, "the number of columns", weight->n_columns);
        note(walk, "the quantisation format", weight->format);
        note(walk, "the quantisation's group size", weight->group_size);
        note(walk, "the use of act-order", weight->column_groups != NULL);
        note(walk, "the use of zero points", four_bit_has_zeros(weight));
        note(walk, "the order of rows", weight->pair_distance);
    }
    walk->weight = NULL;
}

static void walk_model(struct walk *walk) {
    struct model *model = walk->model;
    int n_weights;
    struct weight **weights = model_list_weights(model, &n_weights);
    walk->layer = NO_LAYER;
    note_ends(walk, model);
    for (int i = 0; i < model->n_layers; i++) {
        note_layer(walk, i);
    }
    note_weights(walk, weights, model->n_base_weights);
    if (model->has_mtp) {
        note_layer(walk, model->n_layers);
        note_weights(walk, weights + model->n_base_weights, n_weights - model->n_base_weights);
    }
    free(weights);
}

struct blueprint *blueprint_new(struct model *model) {
    struct blueprint *blueprint = memory_new(1, sizeof(*blueprint));
    blueprint->architecture = model->architecture;
    walk_model(&(struct walk){.recording = blueprint, .model = model});
    return blueprint;
}

/* A trainer saves a multimodal model's text part under a model_type of its own. */
static size_t measure_family(const char *model_type) {
    const char *suffix = strstr(model_type, "_text");
    return suffix != NULL ? (size_t)(suffix - model_type) : strlen(model_type);
}

bool blueprint_check(const struct blueprint *blueprint, struct model *model, struct error *error) {
    size_t length = measure_family(model->architecture);
    if (length != measure_family(blueprint->architecture) ||
        memcmp(model->architecture, blueprint->architecture, length) != 0) {
        return error_set(error, "model_type is %s, and the served model's is %s",
                         model->architecture, blueprint->architecture);
    }
    struct walk walk = {.expected = blueprint, .model = model, .error = error};
    walk_model(&walk);
    return !walk.has_failed;
}

void blueprint_free(struct blueprint *blueprint) {
    if (blueprint != NULL) {
        free(blueprint->values);
        free(blueprint);
    }
}
