/* The table of ops: which kernels each one runs, and the scratch memory between them. */
#include <algorithm>

#include "kernels/cuda/backend.cuh"
#include "kernels/cuda/qkv.cuh"
#include "kernels/cuda/rows.cuh"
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
    size_t n_rows = round_up<size_t>(std::max(w.max_rows, w.max_logit_rows), ROW_ALIGNMENT);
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

static const void *data_of(const weight &w) {
    return w.parts[0].data;
}

static void multiply(cuda_device &d, int n_rows, const weight &matrix, const void *in, void *out,
                     bool adds) {
    products_run(d.products, d.q,
                 {n_rows, matrix.n_rows, matrix.n_columns, data_of(matrix), in, out,
                  d.activation_type, matrix.n_rows, adds});
}

static rows_shape hidden_rows(const cuda_device &d, int n_rows) {
    return {d.activation_type, n_rows, d.workload.hidden};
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
    rows_norm(d.q, hidden_rows(d, batch->n_rows), weights->norm, nullptr, x, d.normed);
    multiply(d, batch->n_rows, weights->linear.matrix, d.normed, d.product, false);
    qkv_bias(d.q, {d.activation_type, d.workload.heads, batch->n_rows, batch->rows, d.product,
                   data_of(weights->linear.bias), data_of(weights->query_norm.scale),
                   data_of(weights->key_norm.scale), weights->query_norm.epsilon,
                   d.has_rope ? d.rotations : nullptr, query, kv->data});
}

static void op_attention(device *base, const batch *batch, const void *query, const kv_layer *kv,
                         const attention_mask *mask, void *out) {
    cuda_device &d = cuda_of(base);
    attention_run(
        d.q, {d.activation_type, d.workload.heads, *batch, d.plan, query, kv->data, *mask, out});
}

/* cuBLASLt does not say in which order it would add both a bias and the residual. */
static void op_project_add(device *base, int n_rows, const linear *linear, const void *in,
                           void *x) {
    cuda_device &d = cuda_of(base);
    if (data_of(linear->bias) == nullptr) {
        multiply(d, n_rows, linear->matrix, in, x, true);
    } else {
        multiply(d, n_rows, linear->matrix, in, d.product, false);
        rows_add(d.q, hidden_rows(d, n_rows), d.product, data_of(linear->bias), x);
    }
}

static void op_mlp_up(device *base, int n_rows, const mlp_up_weights *weights, const void *x,
                      void *out) {
    cuda_device &d = cuda_of(base);
    rows_norm(d.q, hidden_rows(d, n_rows), weights->norm, nullptr, x, d.normed);
    multiply(d, n_rows, weights->linear.matrix, d.normed, d.product, false);
    rows_activate(d.q, {d.activation_type, n_rows, d.workload.intermediate}, weights->activation,
                  d.product, data_of(weights->linear.bias), out);
}

static void op_logits(device *base, int n_rows, const int32_t *rows, const struct norm *norm,
                      const weight *head, const void *x, float *logits) {
    cuda_device &d = cuda_of(base);
    if (n_rows > 0) {
        rows_norm(d.q, hidden_rows(d, n_rows), *norm, rows, x, d.normed);
        products_run(d.products, d.q,
                     {n_rows, head->n_rows, head->n_columns, data_of(*head), d.normed, logits,
                      DTYPE_F32, logits_stride(d.workload.vocabulary), false});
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
