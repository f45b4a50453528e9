/* The table of ops: which kernels each one runs, and the scratch memory between them. */
#include <algorithm>

#include "kernels/cuda/backend.cuh"
#include "kernels/cuda/few_rows.cuh"
#include "kernels/cuda/gate_product.cuh"
#include "kernels/cuda/sample.cuh"

static bool check_sizes(const workload &w, struct error *error) {
    if (w.heads.size > MAX_HEAD_SIZE || w.heads.size % HEAD_SIZE_UNIT != 0) {
        return error_set(error,
                         "head size %d is not supported on the GPU, which takes multiples of %d up "
                         "to %d; --device cpu takes any",
                         w.heads.size, HEAD_SIZE_UNIT, MAX_HEAD_SIZE);
    }
    if (w.hidden % ROW_VECTOR != 0 || w.intermediate % ROW_VECTOR != 0) {
        return error_set(error,
                         "hidden size %d with intermediate size %d is not supported on the GPU, "
                         "which takes multiples of %d; --device cpu takes any",
                         w.hidden, w.intermediate, ROW_VECTOR);
    }
    return true;
}

bool cuda_reserve(device *base, const workload *workload, struct error *error) {
    cuda_device &d = cuda_of(base);
    const struct workload &w = d.workload = *workload;
    if (!check_sizes(w, error)) {
        return false;
    }
    size_t n_rows = round_up<size_t>(std::max(w.max_rows, w.max_logit_rows), GATE_ROW_ALIGNMENT);
    size_t column_bytes = n_rows * dtype_bytes(d.activation_type);
    int packed_width = (w.heads.n_query + 2 * w.heads.n_kv) * w.heads.size;
    attention_limits limits = {w.heads, w.max_context, w.max_rows, w.max_spans};
    void *plan_memory = nullptr;
    auto take = [&](auto *&pointer, size_t n_bytes) {
        pointer = static_cast<decltype(+pointer)>(d.calls->allocate(base, n_bytes, error));
        return pointer != nullptr;
    };
    bool is_reserved =
        take(d.normed, column_bytes * w.hidden) &&
        take(d.product, column_bytes * std::max({packed_width, 2 * w.intermediate, w.hidden})) &&
        take(d.rotations, n_rows * w.heads.size / 2 * sizeof(float2)) &&
        take(d.sample_scratch, sample_scratch_bytes(d.q.card, w.max_logit_rows, w.vocabulary)) &&
        take(plan_memory, attention_plan_place(limits, nullptr).n_bytes);
    d.plan = attention_plan_place(limits, plan_memory);
    return is_reserved;
}

/* Only on Hopper is cuBLASLt known to round a product before it adds it, as our kernels do. */
static bool products_add(const cuda_device &d) {
    return d.q.card.runs_hopper_code;
}

static void list_shape(const card &card, std::vector<product_shape> &shapes, product_shape shape) {
    while (few_rows_suits(card, shape.min_rows, shape.n_outputs, shape.n_inputs)) {
        shape.min_rows++;
    }
    for (product_shape &listed : shapes) {
        if (listed.n_outputs == shape.n_outputs && listed.n_inputs == shape.n_inputs &&
            listed.out_type == shape.out_type) {
            listed.may_add |= shape.may_add;
            return;
        }
    }
    if (shape.min_rows <= shape.max_rows) {
        shapes.push_back(shape);
    }
}

std::vector<product_shape> cuda_product_shapes(const cuda_device &d, weight *const *weights,
                                               int n_weights) {
    const workload &w = d.workload;
    const enum dtype type = d.activation_type;
    std::vector<product_shape> shapes;
    auto has_weight = [&](int n_rows, int n_columns) {
        return std::any_of(weights, weights + n_weights, [&](const weight *one) {
            return one->n_parts > 0 && one->n_rows == n_rows && one->n_columns == n_columns;
        });
    };
    auto list = [&](const char *name, int n_outputs, int n_inputs, bool may_add) {
        if (has_weight(n_outputs, n_inputs)) {
            list_shape(d.q.card, shapes,
                       {name, n_outputs, n_inputs, type, n_outputs, may_add, w.max_rows});
        }
    };
    list("QKV", (w.heads.n_query + 2 * w.heads.n_kv) * w.heads.size, w.hidden, false);
    list("attention output", w.hidden, w.heads.n_query * w.heads.size, products_add(d));
    list("MLP down", w.hidden, w.intermediate, products_add(d));
    list("MLP up", w.intermediate, w.hidden, false);
    gate_problem gate = {type, w.max_rows, w.intermediate, w.hidden, nullptr, nullptr, nullptr};
    bool has_gate_bias = has_weight(2 * w.intermediate, 1);
    if (has_gate_bias || !gate_product_suits(d.q.card, gate)) {
        list("MLP gate and up", 2 * w.intermediate, w.hidden, false);
    }
    list_shape(d.q.card, shapes,
               {"output head", w.vocabulary, w.hidden, DTYPE_F32, logits_stride(w.vocabulary),
                false, w.max_logit_rows});
    return shapes;
}

static const void *data_of(const weight &w) {
    return w.parts[0].data;
}

static rows_shape hidden_rows(const cuda_device &d, int n_rows) {
    return {d.activation_type, n_rows, d.workload.hidden};
}

static norm_weights weights_of(const struct norm &norm) {
    return {data_of(norm.scale), data_of(norm.shift), norm.epsilon};
}

static bool is_few(const cuda_device &d, const few_rows_input &input) {
    return few_rows_suits(d.q.card, input.n_rows, input.n_outputs, input.n_inputs);
}

static few_rows_input input_of(const cuda_device &d, int n_rows, const weight &matrix,
                               const void *in) {
    return {d.activation_type,
            n_rows,
            matrix.n_rows,
            matrix.n_columns,
            data_of(matrix),
            in,
            {},
            nullptr};
}

/* Runs the norm now, unless the product will. */
static few_rows_input normed_input(cuda_device &d, int n_rows, const struct norm &norm,
                                   const weight &matrix, const void *x,
                                   const int32_t *picks = nullptr) {
    few_rows_input input = input_of(d, n_rows, matrix, x);
    if (is_few(d, input) && few_rows_fuses_norm(n_rows, input.n_inputs)) {
        input.norm = weights_of(norm);
        input.picks = picks;
    } else {
        rows_norm(d.q, hidden_rows(d, n_rows), weights_of(norm), picks, x, d.normed);
        input.in = d.normed;
    }
    return input;
}

static void multiply(cuda_device &d, const few_rows_input &input, const product_output &out) {
    if (is_few(d, input)) {
        few_rows_store(d.q, input, out);
    } else {
        products_run(d.products, d.q,
                     {input.n_rows, input.n_outputs, input.n_inputs, input.matrix, input.in, out});
    }
}

static void multiply_into_scratch(cuda_device &d, const few_rows_input &input) {
    multiply(d, input, {d.product, input.type, input.n_outputs, false});
}

static void op_plan(device *base, const batch *batch, const rope *rope) {
    cuda_device &d = cuda_of(base);
    d.has_rope = rope->frequencies != nullptr;
    if (d.has_rope) {
        qkv_rotations(d.q, batch->n_rows, batch->rows, d.workload.heads.size, *rope, d.rotations);
    }
    attention_plan_fill(d.q, d.workload.heads, *batch, d.plan);
}

static void op_embed(device *base, const batch *batch, const weight *tokens,
                     const weight *positions, const history *history, void *x) {
    cuda_device &d = cuda_of(base);
    rows_embed(d.q, hidden_rows(d, batch->n_rows), batch->rows, data_of(*tokens),
               positions != nullptr ? data_of(*positions) : nullptr, *history, x);
}

static void op_qkv(device *base, const batch *batch, const qkv_weights *weights, const void *x,
                   const kv_layer *kv, void *query) {
    cuda_device &d = cuda_of(base);
    few_rows_input input = normed_input(d, batch->n_rows, weights->norm, weights->linear.matrix, x);
    qkv_problem problem = {d.activation_type,
                           d.workload.heads,
                           batch->n_rows,
                           batch->rows,
                           d.product,
                           data_of(weights->linear.bias),
                           data_of(weights->query_norm.scale),
                           data_of(weights->key_norm.scale),
                           weights->query_norm.epsilon,
                           d.has_rope ? d.rotations : nullptr,
                           query,
                           kv->data};
    if (is_few(d, input) && few_rows_fuses_qkv(problem)) {
        few_rows_qkv(d.q, input, problem);
    } else {
        multiply_into_scratch(d, input);
        qkv_bias(d.q, problem);
    }
}

static void op_attention(device *base, const batch *batch, const void *query, const kv_layer *kv,
                         const attention_mask *mask, void *out) {
    cuda_device &d = cuda_of(base);
    attention_run(d.q, {d.activation_type, d.workload.heads, *batch, d.plan, query, kv->data, *mask,
                        out, true});
}

/* cuBLASLt does not say in which order it would add both a bias and the residual. */
static void op_project_add(device *base, int n_rows, const linear *linear, const void *in,
                           void *x) {
    cuda_device &d = cuda_of(base);
    few_rows_input input = input_of(d, n_rows, linear->matrix, in);
    if (data_of(linear->bias) == nullptr && products_add(d)) {
        multiply(d, input, {x, input.type, input.n_outputs, true});
    } else {
        multiply_into_scratch(d, input);
        rows_add(d.q, hidden_rows(d, n_rows), d.product, data_of(linear->bias), x);
    }
}

static void op_mlp_up(device *base, int n_rows, const mlp_up_weights *weights, const void *x,
                      void *out) {
    cuda_device &d = cuda_of(base);
    few_rows_input input = normed_input(d, n_rows, weights->norm, weights->linear.matrix, x);
    const void *bias = data_of(weights->linear.bias);
    bool is_plain_gate = weights->activation == ACTIVATION_SILU_GATE && bias == nullptr;
    gate_problem gate = {input.type, n_rows, d.workload.intermediate, input.n_inputs, input.matrix,
                         input.in,   out};
    if (is_plain_gate && is_few(d, input)) {
        few_rows_gate(d.q, input, out);
    } else if (is_plain_gate && gate_product_suits(d.q.card, gate)) {
        gate_product(d.q, gate);
    } else {
        multiply_into_scratch(d, input);
        rows_activate(d.q, {input.type, n_rows, d.workload.intermediate}, weights->activation,
                      d.product, bias, out);
    }
}

static void op_logits(device *base, int n_rows, const int32_t *rows, const struct norm *norm,
                      const weight *head, const void *x, float *logits) {
    cuda_device &d = cuda_of(base);
    if (n_rows > 0) {
        multiply(d, normed_input(d, n_rows, *norm, *head, x, rows),
                 {logits, DTYPE_F32, logits_stride(d.workload.vocabulary), false});
    }
}

static void op_sample(device *base, const sample_batch *batch, const float *logits,
                      sample_result *results) {
    cuda_device &d = cuda_of(base);
    if (batch->n_rows > 0) {
        sample_run(d.q, {*batch, d.workload.vocabulary, logits, d.sample_scratch, results});
    }
}

const struct ops *cuda_ops() {
    static const struct ops table = {op_plan,        op_embed,  op_qkv,    op_attention,
                                     op_project_add, op_mlp_up, op_logits, op_sample};
    return &table;
}
