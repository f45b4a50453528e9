/* Walks a family's tensor names, checks each tensor against config.json, and points a weight at
 * it. Only matrices that are stored transposed are copied. */
#include "engine/model/model.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/system.h"
#include "engine/model/checkpoint/shards.h"
#include "engine/model/config.h"

enum {
    NAME_BYTES = 128,
    TRANSPOSE_TILE = 32,
    VECTOR = 0, /* as a count of columns */
};

static const char HEAD_NAME[] = "lm_head.weight";

struct model_files {
    struct shards *shards;
    void **copies;
    size_t n_copies;
    size_t copies_capacity;
};

struct loader {
    struct model *model;
    const struct model_config *config;
    const struct layout *layout;
    const char *prefix;
    char scope[NAME_BYTES]; /* the prefix, and the block that is being read */
    struct error *error;
};

/* Host memory that lasts as long as the device needs it. */
static char *new_copy(struct model_files *files, size_t n_bytes) {
    files->copies =
        memory_grow(files->copies, &files->copies_capacity, files->n_copies + 1, sizeof(void *));
    return files->copies[files->n_copies++] = memory_resize(NULL, n_bytes, 1);
}

static bool check_shape(const struct tensor *tensor, int n_rows, int n_columns,
                        struct error *error) {
    bool is_vector = n_columns == VECTOR;
    if (tensor->n_axes == (is_vector ? 1 : 2) && tensor->shape[0] == (uint64_t)n_rows &&
        (is_vector || tensor->shape[1] == (uint64_t)n_columns)) {
        return true;
    }
    struct buffer shapes = {0};
    safetensors_write_shape(tensor, &shapes);
    buffer_format(&shapes, ", but config.json implies [%d", n_rows);
    if (!is_vector) {
        buffer_format(&shapes, ", %d", n_columns);
    }
    error_set(error, "%s: tensor %s has the shape %s]", tensor->path, tensor->name, shapes.data);
    buffer_free(&shapes);
    return false;
}

static const struct tensor *require_tensor(const struct loader *loader, const char *name,
                                           int n_rows, int n_columns, bool may_be_fp8) {
    struct shards *shards = loader->model->files->shards;
    const struct tensor *tensor = shards_claim(shards, name);
    if (!tensor) {
        error_set(loader->error, "%s: tensor %s is missing", shards_path(shards), name);
        return NULL;
    }
    bool is_fp8 = tensor->has_supported_type && tensor->type == DTYPE_F8;
    bool has_type = (may_be_fp8 && is_fp8) || safetensors_check_plain(tensor, loader->error);
    return has_type && check_shape(tensor, n_rows, n_columns, loader->error) ? tensor : NULL;
}

static const struct tensor *require_in_scope(const struct loader *loader, const char *stem,
                                             const char *kind, int n_rows, int n_columns,
                                             bool may_be_fp8) {
    char *name = memory_format("%s%s.%s", loader->scope, stem, kind);
    const struct tensor *tensor = require_tensor(loader, name, n_rows, n_columns, may_be_fp8);
    free(name);
    return tensor;
}

/* Takes NULL for a tensor that was refused. */
static bool add_part(struct loader *loader, const struct tensor *tensor, struct weight *weight) {
    if (!tensor) {
        return false;
    }
    int n_rows = (int)tensor->shape[0];
    weight->parts[weight->n_parts++] =
        (struct weight_part){.data = tensor->data, .type = tensor->type, .n_rows = n_rows};
    weight->n_rows += n_rows;
    weight->n_columns = tensor->n_axes == 1 ? 1 : (int)tensor->shape[1];
    loader->model->n_parameters += (size_t)n_rows * weight->n_columns;
    loader->model->weight_bytes += tensor->n_bytes;
    return true;
}

/* A part of a block's matrix, with its scales if it has any. */
static bool add_scaled(struct loader *loader, const struct tensor *tensor, struct weight *weight) {
    static const char *const formats[] = {[WEIGHT_PLAIN] = "not FP8",
                                          [WEIGHT_FP8_ROWS] =
                                              "FP8 with scales by tensor or channel",
                                          [WEIGHT_FP8_BLOCKS] = "FP8 with scales by block"};
    enum weight_format format;
    if (!add_part(loader, tensor, weight) ||
        !quantization_find_scales(&loader->config->quantization, loader->model->files->shards,
                                  tensor, &format, &weight->parts[weight->n_parts - 1].scales,
                                  loader->error)) {
        return false;
    }
    if (weight->n_parts > 1 && format != weight->format) {
        return error_set(loader->error,
                         "%s: tensor %s is %s, but the one before it is %s; Q, K and V must share "
                         "one format, as must gate and up",
                         tensor->path, tensor->name, formats[format], formats[weight->format]);
    }
    weight->format = format;
    loader->model->n_fp8_parameters += format == WEIGHT_PLAIN ? 0 : tensor->n_bytes;
    return true;
}

static inline void transpose(char *to, const char *from, size_t n_rows, size_t n_columns,
                             size_t item_bytes) {
    for (size_t first = 0; first < n_rows; first += TRANSPOSE_TILE) {
        size_t end = first + TRANSPOSE_TILE < n_rows ? first + TRANSPOSE_TILE : n_rows;
        for (size_t column = 0; column < n_columns; column++) {
            for (size_t row = first; row < end; row++) {
                memcpy(to + (column * n_rows + row) * item_bytes,
                       from + (row * n_columns + column) * item_bytes, item_bytes);
            }
        }
    }
}

static bool add_transposed(struct loader *loader, const struct tensor *tensor,
                           struct weight *weight) {
    if (!tensor) {
        return false;
    }
    char *copy = new_copy(loader->model->files, tensor->n_bytes);
    /* A constant size turns each memcpy into one move. */
    if (tensor->type == DTYPE_F32) {
        transpose(copy, tensor->data, tensor->shape[0], tensor->shape[1], sizeof(uint32_t));
    } else {
        transpose(copy, tensor->data, tensor->shape[0], tensor->shape[1], sizeof(uint16_t));
    }
    safetensors_evict(tensor);
    struct tensor turned = *tensor;
    turned.data = copy;
    turned.shape[0] = tensor->shape[1];
    turned.shape[1] = tensor->shape[0];
    return add_part(loader, &turned, weight);
}

static bool add_vector(struct loader *loader, const char *stem, const char *kind, int length,
                       struct weight *weight) {
    return add_part(loader, require_in_scope(loader, stem, kind, length, VECTOR, false), weight);
}

static bool add_linear(struct loader *loader, const char *stem, int n_outputs, int n_inputs,
                       bool has_bias, struct linear *linear) {
    bool ok =
        loader->layout->is_transposed
            ? add_transposed(loader,
                             require_in_scope(loader, stem, "weight", n_inputs, n_outputs, false),
                             &linear->matrix)
            : add_scaled(loader,
                         require_in_scope(loader, stem, "weight", n_outputs, n_inputs, true),
                         &linear->matrix);
    return ok && (!has_bias || add_vector(loader, stem, "bias", n_outputs, &linear->bias));
}

/* A matrix over the hidden state, stored whole or as one tensor for each count of outputs. */
static bool add_packed(struct loader *loader, const char *const *stems, const int *n_outputs,
                       bool has_bias, struct linear *linear) {
    int hidden = loader->config->hidden;
    if (!stems[1]) {
        int total = n_outputs[0] + n_outputs[1] + n_outputs[2];
        return add_linear(loader, stems[0], total, hidden, has_bias, linear);
    }
    for (int i = 0; i < MAX_WEIGHT_PARTS && stems[i]; i++) {
        if (!add_linear(loader, stems[i], n_outputs[i], hidden, has_bias, linear)) {
            return false;
        }
    }
    return true;
}

static bool add_norm(struct loader *loader, const char *stem, int length, struct norm *norm) {
    norm->epsilon = loader->config->epsilon;
    return add_vector(loader, stem, "weight", length, &norm->scale) &&
           (!loader->layout->has_norm_shift ||
            add_vector(loader, stem, "bias", length, &norm->shift));
}

static bool add_attention(struct loader *loader, struct model_block *block) {
    const struct model_config *config = loader->config;
    const struct tensor_names *names = &loader->layout->tensors;
    int size = config->heads.size;
    int widths[MAX_WEIGHT_PARTS] = {config->heads.n_query * size, config->heads.n_kv * size,
                                    config->heads.n_kv * size};
    block->qkv.linear.matrix.pair_distance = size / 2;
    block->attention_out.scale = 1;
    return add_norm(loader, names->attention_norm, config->hidden, &block->qkv.norm) &&
           add_packed(loader, names->qkv, widths, config->has_qkv_bias, &block->qkv.linear) &&
           (!config->family->has_head_norms ||
            (add_norm(loader, "self_attn.q_norm", size, &block->qkv.query_norm) &&
             add_norm(loader, "self_attn.k_norm", size, &block->qkv.key_norm))) &&
           add_linear(loader, names->attention_out, config->hidden, widths[0],
                      config->has_attention_out_bias, &block->attention_out.linear);
}

static bool add_mlp(struct loader *loader, struct model_block *block) {
    const struct model_config *config = loader->config;
    const struct tensor_names *names = &loader->layout->tensors;
    block->mlp_up.activation = loader->layout->activation;
    bool is_gated = block->mlp_up.activation == ACTIVATION_SILU_GATE;
    int widths[MAX_WEIGHT_PARTS] = {config->intermediate, is_gated ? config->intermediate : 0};
    block->mlp_up.linear.matrix.pair_distance = is_gated ? config->intermediate : 0;
    block->mlp_down.scale = 1;
    return add_norm(loader, names->mlp_norm, config->hidden, &block->mlp_up.norm) &&
           add_packed(loader, names->mlp_up, widths, config->has_mlp_bias, &block->mlp_up.linear) &&
           add_linear(loader, names->mlp_down, config->hidden, config->intermediate,
                      config->has_mlp_bias, &block->mlp_down.linear);
}

static bool add_blocks(struct loader *loader) {
    struct model *model = loader->model;
    for (int i = 0; i < model->n_blocks; i++) {
        (void)snprintf(loader->scope, sizeof(loader->scope), "%s%s.%d.", loader->prefix,
                       loader->layout->tensors.blocks, i);
        model->blocks[i].window = loader->config->windows[i];
        if (!add_attention(loader, &model->blocks[i]) || !add_mlp(loader, &model->blocks[i])) {
            return false;
        }
    }
    const struct weight *plain = model->n_fp8_parameters > 0
                                     ? &model->embedding.tokens
                                     : &model->blocks[0].mlp_down.linear.matrix;
    model->stored_type = plain->parts[0].type;
    return true;
}

/* A tied checkpoint may store its head all the same. As in transformers, one that differs from the
 * embedding is used. */
static bool add_head(struct loader *loader) {
    struct model *model = loader->model;
    bool is_tied = loader->config->is_tied;
    if (!is_tied || shards_find(model->files->shards, HEAD_NAME)) {
        const struct tensor *head =
            require_tensor(loader, HEAD_NAME, model->vocabulary, model->hidden, false);
        const struct weight_part *embedding = &model->embedding.tokens.parts[0];
        if (!head || !is_tied || head->type != embedding->type ||
            (head->data != embedding->data &&
             memcmp(head->data, embedding->data, head->n_bytes) != 0)) {
            return add_part(loader, head, &model->head.matrix);
        }
        safetensors_evict(head);
    }
    model->head.matrix = model->embedding.tokens;
    return true;
}

static bool add_table(struct loader *loader, const char *stem, int n_rows, struct weight *weight) {
    return add_part(loader,
                    require_in_scope(loader, stem, "weight", n_rows, loader->config->hidden, false),
                    weight);
}

/* safetensors stores shared memory once, and some writers keep the head's name. */
static bool add_embedding(struct loader *loader) {
    struct model *model = loader->model;
    const struct shards *shards = model->files->shards;
    char *name =
        memory_format("%s%s.weight", loader->scope, loader->layout->tensors.token_embedding);
    bool is_head =
        loader->config->is_tied && !shards_find(shards, name) && shards_find(shards, HEAD_NAME);
    const struct tensor *tensor =
        require_tensor(loader, is_head ? HEAD_NAME : name, model->vocabulary, model->hidden, false);
    free(name);
    return add_part(loader, tensor, &model->embedding.tokens);
}

static bool check_all_claimed(struct loader *loader) {
    struct shards *shards = loader->model->files->shards;
    shards_skip(shards, loader->layout->skipped);
    quantization_skip(&loader->config->quantization, shards);
    const struct tensor *tensor = shards_unclaimed(shards);
    return !tensor || error_set(loader->error,
                                "%s: tensor %s has no place in the %s model that config.json "
                                "describes, and ignoring it could change the answers",
                                tensor->path, tensor->name, loader->model->architecture);
}

static bool add_weights(struct model *model, const struct model_config *config,
                        struct error *error) {
    const struct layout *layout = config->family->layout;
    const struct tensor_names *names = &layout->tensors;
    model->embedding.scale = model->head.scale = 1;
    char *bare_name = memory_format("%s.weight", names->final_norm);
    const char *prefix = shards_find(model->files->shards, bare_name) ? "" : names->prefix;
    free(bare_name);
    struct loader loader = {model, config, layout, prefix, "", error};
    (void)snprintf(loader.scope, sizeof(loader.scope), "%s", prefix);
    return add_embedding(&loader) &&
           (!names->position_embedding ||
            add_table(&loader, names->position_embedding, model->max_context,
                      &model->embedding.positions)) &&
           add_norm(&loader, names->final_norm, model->hidden, &model->head.norm) &&
           add_head(&loader) && add_blocks(&loader) && check_all_claimed(&loader);
}

static struct model *new_model(const struct model_config *config) {
    struct model *model = memory_new(1, sizeof(*model));
    *model = (struct model){
        .architecture = config->family->model_type,
        .n_blocks = config->n_blocks,
        .hidden = config->hidden,
        .intermediate = config->intermediate,
        .vocabulary = config->vocabulary,
        .max_context = config->max_context,
        .heads = config->heads,
        .n_eos_tokens = config->n_eos_tokens,
        .rope_gain = 1,
        .blocks = memory_new((size_t)config->n_blocks, sizeof(struct model_block)),
        .files = memory_new(1, sizeof(struct model_files)),
    };
    memcpy(model->eos_tokens, config->eos_tokens, sizeof(model->eos_tokens));
    if (config->has_rope) {
        model->rope_frequencies =
            memory_copy(config->rope.frequencies, (size_t)config->heads.size / 2, sizeof(float));
        model->rope_gain = config->rope.gain;
    }
    return model;
}

struct model *model_open(const char *folder, struct error *error) {
    struct model_config config;
    if (!model_config_read(folder, &config, error)) {
        return NULL;
    }
    struct model *model = new_model(&config);
    model->files->shards = shards_open(folder, error);
    if (model->files->shards) {
        bool ok = add_weights(model, &config, error);
        if (shards_check_unchanged(model->files->shards, error) && ok) {
            return model;
        }
    }
    model_close(model);
    return NULL;
}

static void quantize_matrix(struct model *model, struct weight *matrix) {
    matrix->format = WEIGHT_TO_FP8;
    for (int i = 0; i < matrix->n_parts; i++) {
        size_t count = (size_t)matrix->parts[i].n_rows * matrix->n_columns;
        model->n_fp8_parameters += count;
        model->weight_bytes -= count * (dtype_bytes(matrix->parts[i].type) - dtype_bytes(DTYPE_F8));
    }
}

void model_quantize(struct model *model) {
    if (model->n_fp8_parameters > 0) {
        return;
    }
    for (int i = 0; i < model->n_blocks; i++) {
        struct model_block *block = &model->blocks[i];
        quantize_matrix(model, &block->qkv.linear.matrix);
        quantize_matrix(model, &block->attention_out.linear.matrix);
        quantize_matrix(model, &block->mlp_up.linear.matrix);
        quantize_matrix(model, &block->mlp_down.linear.matrix);
    }
}

struct weight_list {
    struct weight **weights;
    size_t count;
    size_t capacity;
};

static void list_pair(struct weight_list *list, struct weight *first, struct weight *second) {
    list->weights =
        memory_grow(list->weights, &list->capacity, list->count + 2, sizeof(struct weight *));
    if (first->n_parts > 0) {
        list->weights[list->count++] = first;
    }
    if (second->n_parts > 0) {
        list->weights[list->count++] = second;
    }
}

struct weight **model_list_weights(struct model *model, int *n_weights) {
    struct weight_list list = {0};
    list_pair(&list, &model->embedding.tokens, &model->embedding.positions);
    for (int i = 0; i < model->n_blocks; i++) {
        struct model_block *block = &model->blocks[i];
        list_pair(&list, &block->qkv.norm.scale, &block->qkv.norm.shift);
        list_pair(&list, &block->qkv.linear.matrix, &block->qkv.linear.bias);
        list_pair(&list, &block->qkv.query_norm.scale, &block->qkv.key_norm.scale);
        list_pair(&list, &block->attention_out.linear.matrix, &block->attention_out.linear.bias);
        list_pair(&list, &block->mlp_up.norm.scale, &block->mlp_up.norm.shift);
        list_pair(&list, &block->mlp_up.linear.matrix, &block->mlp_up.linear.bias);
        list_pair(&list, &block->mlp_down.linear.matrix, &block->mlp_down.linear.bias);
    }
    list_pair(&list, &model->head.norm.scale, &model->head.norm.shift);
    list_pair(&list, &model->head.matrix, &(struct weight){0});
    *n_weights = (int)list.count;
    return list.weights;
}

static void copy_out(struct model_files *files, const void **data) {
    const struct tensor *tensor = *data ? shards_tensor_at(files->shards, *data) : NULL;
    if (tensor) {
        *data = memcpy(new_copy(files, tensor->n_bytes), tensor->data, tensor->n_bytes);
        safetensors_evict(tensor);
    }
}

static bool copy_weights(struct model *model, struct error *error) {
    const double gib = 1 << 30;
    if (model->weight_bytes > system_memory_bytes()) {
        return error_set(error,
                         "the model is too large for the CPU: its weights take %.2f GiB, and there "
                         "are %.2f GiB of memory",
                         model->weight_bytes / gib, system_memory_bytes() / gib);
    }
    bool is_tied = model->head.matrix.parts[0].data == model->embedding.tokens.parts[0].data;
    int n_weights;
    struct weight **weights = model_list_weights(model, &n_weights);
    for (int i = 0; i < n_weights; i++) {
        if (is_tied && weights[i] == &model->head.matrix) {
            model->head.matrix = model->embedding.tokens;
        }
        for (int part = 0; part < weights[i]->n_parts; part++) {
            copy_out(model->files, &weights[i]->parts[part].data);
            copy_out(model->files, &weights[i]->parts[part].scales.data);
        }
    }
    free(weights);
    return true;
}

static void free_copies(struct model_files *files) {
    while (files->n_copies > 0) {
        free(files->copies[--files->n_copies]);
    }
}

bool model_release_files(struct model *model, bool keeps_weights, struct error *error) {
    struct model_files *files = model->files;
    if (!files) {
        return true;
    }
    bool ok = (!keeps_weights || copy_weights(model, error)) &&
              shards_check_unchanged(files->shards, error);
    if (!keeps_weights) {
        free_copies(files);
    }
    shards_close(files->shards);
    files->shards = NULL;
    return ok;
}

void model_close(struct model *model) {
    if (!model) {
        return;
    }
    free_copies(model->files);
    free(model->files->copies);
    shards_close(model->files->shards);
    free(model->files);
    free(model->rope_frequencies);
    free(model->blocks);
    free(model);
}
