#include "tests/support/op_model.h"

#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "tests/support/op_fp8.h"

/* Small embeddings and large epsilons, so that a norm that forgets its epsilon shows. */
static const float EMBEDDING_DEVIATION = 0.1F;
static const float NORM_EPSILON = 0.01F;
static const float HEAD_NORM_EPSILON = 0.25F;

struct shape {
    int part_rows[MAX_WEIGHT_PARTS];
    int n_columns;
};

static void enlist(struct op_model *model, struct weight *weight, float *values) {
    REQUIRE(model->n_weights < MAX_MODEL_WEIGHTS);
    model->weights[model->n_weights] = weight;
    model->values[model->n_weights++] = values;
}

float *op_model_values(const struct op_model *model, const struct weight *weight) {
    for (int i = 0; i < model->n_weights; i++) {
        if (model->weights[i] == weight) {
            return model->values[i];
        }
    }
    return NULL;
}

/* Returns room for its values. */
static float *open_weight(struct op_model *model, struct weight *weight, struct shape shape) {
    weight->n_columns = shape.n_columns;
    weight->n_rows = shape.part_rows[0] + shape.part_rows[1] + shape.part_rows[2];
    float *values =
        rig_host(model->rig, (size_t)weight->n_rows * weight->n_columns, sizeof *values);
    enlist(model, weight, values);
    return values;
}

/* Writes `values` to the disk's `data`, and replaces them with what the device makes of that. */
static void store(const struct op_model *model, const struct weight *weight, void *data,
                  enum dtype type, float *values, size_t count) {
    dtype_convert(data, type, values, DTYPE_F32, count);
    bool becomes_fp8 = weight->format == WEIGHT_TO_FP8;
    enum dtype held_type = becomes_fp8 ? type : model->rig->device->activation_type;
    void *held = memory_resize(NULL, count, dtype_bytes(held_type));
    dtype_convert(held, held_type, data, type, count);
    dtype_convert(values, DTYPE_F32, held, held_type, count);
    free(held);
    for (size_t i = 0; becomes_fp8 && i < count; i += weight->n_columns) {
        fp8_round_weight_row(model->rig, values + i, weight->n_columns);
    }
}

void op_model_set(struct op_model *model, const struct weight *weight, int index, float value) {
    float *held = op_model_values(model, weight) + index;
    const struct weight_part *part = weight->parts;
    for (; index >= part->n_rows * weight->n_columns; part++) {
        index -= part->n_rows * weight->n_columns;
    }
    *held = value;
    store(model, weight, (char *)part->data + index * dtype_bytes(part->type), part->type, held, 1);
}

/* A matrix that becomes FP8 has rows of differing sizes, and each part's second row is zero. */
static void make_weight(struct op_model *model, struct weight *weight, struct shape shape,
                        float mean, float deviation) {
    struct rig *rig = model->rig;
    bool is_mixed = model->features & MODEL_MIXED_TYPES;
    float *values = open_weight(model, weight, shape);
    for (int i = 0; i < MAX_WEIGHT_PARTS && shape.part_rows[i] > 0; i++) {
        enum dtype type = is_mixed ? (enum dtype)((model->n_weights + i) % 3) : model->disk_type;
        size_t count = (size_t)shape.part_rows[i] * shape.n_columns;
        char *data = (char *)rig_host(rig, count * dtype_bytes(type) + is_mixed, 1) + is_mixed;
        for (size_t j = 0; j < count; j++) {
            values[j] = mean + deviation * rig_normal(rig);
        }
        for (size_t j = 0; weight->format == WEIGHT_TO_FP8 && j < count; j++) {
            size_t row = j / shape.n_columns;
            values[j] *= row == 1 ? 0 : 1.2F - (float)(row % 7) / 8;
        }
        store(model, weight, data, type, values, count);
        weight->parts[weight->n_parts++] =
            (struct weight_part){.data = data, .type = type, .n_rows = shape.part_rows[i]};
        values += count;
    }
}

static void make_fp8_weight(struct op_model *model, struct weight *weight, struct shape shape) {
    unsigned features = model->features;
    float *values = open_weight(model, weight, shape);
    weight->format = features & MODEL_FP8_BLOCKS ? WEIGHT_FP8_BLOCKS : WEIGHT_FP8_ROWS;
    for (int i = 0; i < MAX_WEIGHT_PARTS && shape.part_rows[i] > 0; i++) {
        struct weight_part *part = &weight->parts[weight->n_parts++];
        bool is_by_row = features & MODEL_FP8_ROWS && !(features & MODEL_FP8_TENSORS && i == 1);
        part->n_rows = shape.part_rows[i];
        part->scales.type = (model->n_weights + i) % 2 ? DTYPE_F32 : DTYPE_BF16;
        part->scales.rows_each = is_by_row ? 1 : part->n_rows;
        if (features & MODEL_FP8_BLOCKS) {
            part->scales.rows_each = FP8_BLOCK;
        }
        fp8_make_part(model->rig, part, weight, features & MODEL_MIXED_TYPES, values);
        values += (size_t)part->n_rows * shape.n_columns;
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
    if (model->features & MODEL_ANY_FP8 & ~MODEL_TO_FP8) {
        make_fp8_weight(model, &linear->matrix, shape);
    } else {
        linear->matrix.format = model->features & MODEL_TO_FP8 ? WEIGHT_TO_FP8 : WEIGHT_PLAIN;
        make_weight(model, &linear->matrix, shape, 0, 1 / sqrtf((float)shape.n_columns));
    }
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

void op_model_make(struct op_model *model) {
    const struct workload *sizes = &model->workload;
    int hidden = sizes->hidden;
    int query_width = sizes->heads.n_query * sizes->heads.size;
    int kv_width = sizes->heads.n_kv * sizes->heads.size;
    struct shape vocabulary = {{sizes->vocabulary}, hidden};
    struct shape packed = {{query_width, kv_width, kv_width}, hidden};
    struct shape up = {{sizes->intermediate, sizes->intermediate}, hidden};

    make_weight(model, &model->tokens, vocabulary, EMBEDDING_DEVIATION / 4, EMBEDDING_DEVIATION);
    for (int i = 0; model->features & MODEL_ANY_FP8 && i < hidden; i++) {
        op_model_set(model, &model->tokens, i, 0);
    }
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
        enlist(model, &model->head, op_model_values(model, &model->tokens));
    } else {
        make_weight(model, &model->head, vocabulary, 0, 1 / sqrtf((float)hidden));
    }
}

bool op_model_load(struct op_model *model) {
    return rig_load(model->rig, model->weights, model->n_weights);
}

static void normalize(const struct op_model *model, const struct norm *norm, double *x, int size) {
    const float *scale = op_model_values(model, &norm->scale);
    const float *shift = op_model_values(model, &norm->shift);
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

/* Four sums at once, for speed. */
static double dot(const double *x, const float *weights, int count) {
    double sums[4] = {0};
    int i = 0;
    for (; i + 4 <= count; i += 4) {
        sums[0] += x[i] * weights[i];
        sums[1] += x[i + 1] * weights[i + 1];
        sums[2] += x[i + 2] * weights[i + 2];
        sums[3] += x[i + 3] * weights[i + 3];
    }
    for (; i < count; i++) {
        sums[0] += x[i] * weights[i];
    }
    return sums[0] + sums[1] + sums[2] + sums[3];
}

/* `norm` and `bias` are optional. Returns the doubt about the input. */
static double multiply(const struct op_model *model, const struct norm *norm,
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
    double doubt = 0;
    if (matrix->format != WEIGHT_PLAIN && model->rig->device->has_fp8_products) {
        int group = model->features & MODEL_FP8_BLOCKS ? FP8_BLOCK : n_columns;
        doubt = fp8_round_input(model->rig, x, n_columns, group);
    }
    const float *weights = op_model_values(model, matrix);
    const float *biases = op_model_values(model, bias);
    for (int row = 0; row < matrix->n_rows; row++, weights += n_columns) {
        out[row] = dot(x, weights, n_columns) + (biases ? biases[row] : 0);
    }
    free(x);
    return doubt;
}

void exact_embed(const struct op_model *model, int token, int position, double *out) {
    size_t hidden = model->workload.hidden;
    const float *tokens = op_model_values(model, &model->tokens);
    const float *positions = op_model_values(model, &model->positions);
    for (size_t i = 0; i < hidden; i++) {
        out[i] = tokens[token * hidden + i];
        out[i] += positions ? positions[position * hidden + i] : 0;
    }
}

static void remove_steady_bias(const struct op_model *model, double *keys) {
    struct heads heads = model->workload.heads;
    const float *biases = op_model_values(model, &model->qkv.linear.bias);
    if (model->rig->device->kv_type != DTYPE_F8 || !biases || model->features & MODEL_QK_NORM) {
        return;
    }
    for (int i = 0; i < heads.n_kv * heads.size; i++) {
        float frequency = model->frequencies ? model->frequencies[i % (heads.size / 2)] : 0;
        double bias = (double)biases[heads.n_query * heads.size + i] * model->rope.gain;
        keys[i] -= frequency * KV_STEADY_POSITIONS < 1 ? bias : 0;
    }
}

double exact_qkv(const struct op_model *model, const float *x, int position, double *out) {
    const struct qkv_weights *qkv = &model->qkv;
    struct heads heads = model->workload.heads;
    int half = heads.size / 2;
    double *keys = out + (size_t)heads.n_query * heads.size;
    double doubt = multiply(model, &qkv->norm, &qkv->linear.matrix, &qkv->linear.bias, x, out);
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
    remove_steady_bias(model, keys);
    return doubt;
}

double exact_project_add(const struct op_model *model, const struct linear *linear, const float *in,
                         const float *x, double *out) {
    double doubt = multiply(model, NULL, &linear->matrix, &linear->bias, in, out);
    for (int i = 0; i < model->workload.hidden; i++) {
        out[i] += x[i];
    }
    return doubt;
}

double exact_mlp_up(const struct op_model *model, const float *x, double *out) {
    const struct mlp_up_weights *up = &model->mlp_up;
    int width = model->workload.intermediate;
    double *sums = memory_new(2 * width, sizeof *sums);
    double doubt = multiply(model, &up->norm, &up->linear.matrix, &up->linear.bias, x, sums);
    for (int i = 0; i < width; i++) {
        double y = sums[i];
        out[i] = up->activation == ACTIVATION_SILU_GATE
                     ? y / (1 + exp(-y)) * sums[width + i]
                     : y / 2 * (1 + tanh(sqrt(2 / M_PI) * (y + 0.044715 * y * y * y)));
    }
    free(sums);
    return doubt;
}

void exact_logits(const struct op_model *model, const float *x, double *out) {
    multiply(model, &model->final_norm, &model->head, NULL, x, out);
}
