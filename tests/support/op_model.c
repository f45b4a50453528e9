#include "tests/support/op_model.h"

#include <math.h>
#include <stdlib.h>

#include "base/memory.h"

/* Small embeddings and large epsilons, so that a norm that forgets its epsilon shows. */
static const float EMBEDDING_DEVIATION = 0.1F;
static const float NORM_EPSILON = 0.01F;
static const float HEAD_NORM_EPSILON = 0.25F;

struct shape {
    int part_rows[MAX_WEIGHT_PARTS];
    int n_columns;
};

static void enlist(struct op_model *model, struct weight *weight, const float *values) {
    REQUIRE(model->n_weights < MAX_MODEL_WEIGHTS);
    model->weights[model->n_weights] = weight;
    model->values[model->n_weights++] = values;
}

/* NULL for an absent weight. */
static const float *values_of(const struct op_model *model, const struct weight *weight) {
    for (int i = 0; i < model->n_weights; i++) {
        if (model->weights[i] == weight) {
            return model->values[i];
        }
    }
    return NULL;
}

static void make_weight(struct op_model *model, struct weight *weight, struct shape shape,
                        float mean, float deviation) {
    struct rig *rig = model->rig;
    bool is_mixed = model->features & MODEL_MIXED_TYPES;
    weight->n_columns = shape.n_columns;
    weight->n_rows = shape.part_rows[0] + shape.part_rows[1] + shape.part_rows[2];
    float *values = rig_host(rig, (size_t)weight->n_rows * weight->n_columns, sizeof *values);
    enlist(model, weight, values);
    for (int i = 0; i < MAX_WEIGHT_PARTS && shape.part_rows[i] > 0; i++) {
        enum dtype type = is_mixed ? (enum dtype)((model->n_weights + i) % 3) : model->disk_type;
        size_t count = (size_t)shape.part_rows[i] * shape.n_columns;
        char *data = (char *)rig_host(rig, count * dtype_bytes(type) + is_mixed, 1) + is_mixed;
        for (size_t j = 0; j < count; j++) {
            values[j] = mean + deviation * rig_normal(rig);
        }
        dtype_convert(data, type, values, DTYPE_F32, count);
        weight->parts[weight->n_parts++] =
            (struct weight_part){.data = data, .type = type, .n_rows = shape.part_rows[i]};

        enum dtype held_type = rig->device->activation_type;
        void *held = memory_resize(NULL, count, dtype_bytes(held_type));
        dtype_convert(held, held_type, data, type, count);
        dtype_convert(values, DTYPE_F32, held, held_type, count);
        free(held);
        values += count;
    }
}

static void make_norm(struct op_model *model, struct norm *norm, int size, float epsilon) {
    norm->epsilon = epsilon;
    make_weight(model, &norm->scale, (struct shape){{size}, 1}, 1, 0.2F);
    if (model->features & MODEL_GPT2) {
        make_weight(model, &norm->shift, (struct shape){{size}, 1}, 0, 0.2F);
    }
}

static void make_linear(struct op_model *model, struct linear *linear, struct shape shape,
                        unsigned bias_features) {
    make_weight(model, &linear->matrix, shape, 0, 1 / sqrtf((float)shape.n_columns));
    if (model->features & (bias_features | MODEL_GPT2 | MODEL_ALL_BIASES)) {
        shape.n_columns = 1;
        make_weight(model, &linear->bias, shape, 0, 0.5F);
    } else {
        enlist(model, &linear->bias, NULL);
    }
}

static void make_rope(struct op_model *model) {
    int half = model->workload.heads.size / 2;
    model->frequencies = rig_host(model->rig, half, sizeof(float));
    for (int i = 0; i < half; i++) {
        model->frequencies[i] = powf(10000, -(float)i / (float)half);
    }
    model->rope.frequencies = rig_upload(model->rig, model->frequencies, half * sizeof(float));
    model->rope.gain = 1.125F;
}

bool op_model_load(struct op_model *model) {
    const struct workload *sizes = &model->workload;
    int hidden = sizes->hidden;
    int query_width = sizes->heads.n_query * sizes->heads.size;
    int kv_width = sizes->heads.n_kv * sizes->heads.size;
    struct shape vocabulary = {{sizes->vocabulary}, hidden};
    struct shape packed = {{query_width, kv_width, kv_width}, hidden};
    struct shape up = {{sizes->intermediate, sizes->intermediate}, hidden};

    make_weight(model, &model->tokens, vocabulary, EMBEDDING_DEVIATION / 4, EMBEDDING_DEVIATION);
    if (model->features & MODEL_GPT2) {
        make_weight(model, &model->positions, (struct shape){{sizes->max_context}, hidden}, 0,
                    EMBEDDING_DEVIATION);
        model->mlp_up.activation = ACTIVATION_GELU_TANH;
        model->rope.gain = 1;
        packed = (struct shape){{query_width + 2 * kv_width}, hidden};
        up.part_rows[1] = 0;
    } else {
        make_rope(model);
    }
    make_norm(model, &model->qkv.norm, hidden, NORM_EPSILON);
    make_linear(model, &model->qkv.linear, packed, MODEL_QKV_BIAS);
    if (model->features & MODEL_QK_NORM) {
        make_norm(model, &model->qkv.query_norm, sizes->heads.size, HEAD_NORM_EPSILON);
        make_norm(model, &model->qkv.key_norm, sizes->heads.size, HEAD_NORM_EPSILON);
    }
    make_linear(model, &model->attention_out, (struct shape){{hidden}, query_width}, 0);
    make_norm(model, &model->mlp_up.norm, hidden, NORM_EPSILON);
    make_linear(model, &model->mlp_up.linear, up, 0);
    make_linear(model, &model->mlp_down, (struct shape){{hidden}, sizes->intermediate}, 0);
    make_norm(model, &model->final_norm, hidden, NORM_EPSILON);
    if (model->features & MODEL_TIED_HEAD) {
        model->head = model->tokens;
        enlist(model, &model->head, values_of(model, &model->tokens));
    } else {
        make_weight(model, &model->head, vocabulary, 0, 1 / sqrtf((float)hidden));
    }
    return rig_load(model->rig, model->weights, model->n_weights);
}

static void normalize(const struct op_model *model, const struct norm *norm, double *x, int size) {
    const float *scale = values_of(model, &norm->scale);
    const float *shift = values_of(model, &norm->shift);
    REQUIRE(scale);
    double mean = 0;
    double variance = 0;
    for (int i = 0; shift && i < size; i++) {
        mean += x[i] / size;
    }
    for (int i = 0; i < size; i++) {
        variance += (x[i] - mean) * (x[i] - mean) / size;
    }
    for (int i = 0; i < size; i++) {
        x[i] = (x[i] - mean) / sqrt(variance + norm->epsilon) * scale[i] + (shift ? shift[i] : 0);
    }
}

/* `norm` and `bias` are optional. */
static void multiply(const struct op_model *model, const struct norm *norm,
                     const struct weight *matrix, const struct weight *bias, const float *in,
                     double *out) {
    int n_columns = matrix->n_columns;
    double *x = memory_new(n_columns, sizeof *x);
    for (int i = 0; i < n_columns; i++) {
        x[i] = in[i];
    }
    if (norm) {
        normalize(model, norm, x, n_columns);
    }
    const float *weights = values_of(model, matrix);
    const float *biases = values_of(model, bias);
    for (int row = 0; row < matrix->n_rows; row++, weights += n_columns) {
        double sum = biases ? biases[row] : 0;
        for (int i = 0; i < n_columns; i++) {
            sum += x[i] * weights[i];
        }
        out[row] = sum;
    }
    free(x);
}

void exact_embed(const struct op_model *model, int token, int position, double *out) {
    size_t hidden = model->workload.hidden;
    const float *tokens = values_of(model, &model->tokens);
    const float *positions = values_of(model, &model->positions);
    for (size_t i = 0; i < hidden; i++) {
        out[i] = tokens[token * hidden + i];
        out[i] += positions ? positions[position * hidden + i] : 0;
    }
}

void exact_qkv(const struct op_model *model, const float *x, int position, double *out) {
    const struct qkv_weights *qkv = &model->qkv;
    struct heads heads = model->workload.heads;
    int half = heads.size / 2;
    multiply(model, &qkv->norm, &qkv->linear.matrix, &qkv->linear.bias, x, out);
    for (int head = 0; head < heads.n_query + heads.n_kv; head++, out += heads.size) {
        if (model->features & MODEL_QK_NORM) {
            normalize(model, head < heads.n_query ? &qkv->query_norm : &qkv->key_norm, out,
                      heads.size);
        }
        for (int i = 0; model->frequencies && i < half; i++) {
            double angle = (float)position * model->frequencies[i];
            double first = out[i] * model->rope.gain;
            double second = out[half + i] * model->rope.gain;
            out[i] = first * cos(angle) - second * sin(angle);
            out[half + i] = first * sin(angle) + second * cos(angle);
        }
    }
}

void exact_project_add(const struct op_model *model, const struct linear *linear, const float *in,
                       const float *x, double *out) {
    multiply(model, NULL, &linear->matrix, &linear->bias, in, out);
    for (int i = 0; i < model->workload.hidden; i++) {
        out[i] += x[i];
    }
}

void exact_mlp_up(const struct op_model *model, const float *x, double *out) {
    const struct mlp_up_weights *up = &model->mlp_up;
    int width = model->workload.intermediate;
    double *sums = memory_new(2 * width, sizeof *sums);
    multiply(model, &up->norm, &up->linear.matrix, &up->linear.bias, x, sums);
    for (int i = 0; i < width; i++) {
        double y = sums[i];
        out[i] = up->activation == ACTIVATION_SILU_GATE
                     ? y / (1 + exp(-y)) * sums[width + i]
                     : y / 2 * (1 + tanh(sqrt(2 / M_PI) * (y + 0.044715 * y * y * y)));
    }
    free(sums);
}

void exact_logits(const struct op_model *model, const float *x, double *out) {
    multiply(model, &model->final_norm, &model->head, NULL, x, out);
}
