/* The table of ops: which kernels each one runs. */
#include "kernels/cuda/attention/plan.cuh"
#include "kernels/cuda/backend.cuh"
#include "kernels/cuda/sample/sample.cuh"

static const void *data_of(const weight &w) {
    return w.parts[0].data;
}

static rows_shape hidden_rows(const cuda_device &d, int n_rows) {
    return {d.activation_type, n_rows, d.workload.hidden};
}

static norm_weights weights_of(const struct norm &norm) {
    return {data_of(norm.scale), data_of(norm.shift), norm.epsilon};
}

static kv_pages pages_of(const cuda_device &d, const kv_layer &kv) {
    return {kv.data, (unsigned)kv.page_stride, d.kv_type == DTYPE_F8};
}

static void multiply(cuda_device &d, int n_rows, const void *in, norm_weights norm,
                     const weight &matrix, const gemm_epilogue &epilogue,
                     const int32_t *picks = nullptr) {
    gemm_run(d.q, {d.activation_type, n_rows, &matrix, in, norm, picks, epilogue}, d.gemms);
}

static void op_plan_attention(device *base, const batch *batch) {
    cuda_device &d = cuda_of(base);
    attention_plan_fill<span>(d.q, d.workload.heads[batch->group],
                              {batch->spans, batch->n_spans, batch->has_long_spans},
                              d.plans[batch->group]);
}

static void op_plan_rope(device *base, const batch *batch, const rope *rope) {
    REQUIRE(rope->n_pairs % ROPE_PAIR_UNIT == 0);
    qkv_plan_rope(cuda_of(base).q, batch->n_rows, batch->rows, *rope);
}

static void op_embed(device *base, const batch *batch, const embedding_weights *weights,
                     const history *history, void *x) {
    cuda_device &d = cuda_of(base);
    rows_embed(d.q, hidden_rows(d, batch->n_rows), batch->rows, data_of(weights->tokens),
               data_of(weights->positions), weights->scale, *history, x);
}

static void op_qkv(device *base, const batch *batch, const qkv_weights *weights, const rope *rope,
                   const void *x, const kv_layer *kv, void *query) {
    cuda_device &d = cuda_of(base);
    const weight &matrix = weights->linear.matrix;
    qkv_problem p = {};
    p.type = d.activation_type;
    p.heads = d.workload.heads[batch->group];
    p.n_rows = batch->n_rows;
    p.packed = d.unfinished;
    p.is_interleaved = interleaves(matrix.pair_distance);
    p.bias = data_of(weights->linear.bias);
    p.query_scale = data_of(weights->query_norm.scale);
    p.key_scale = data_of(weights->key_norm.scale);
    p.epsilon = weights->query_norm.epsilon;
    p.row_norms = weights->query_norm.scale.n_rows > p.heads.size ? d.row_norms : nullptr;
    if (rope != nullptr) {
        p.rope = *rope;
    }
    p.query_scaling = weights->query_scaling;
    p.query = query;
    p.cache = pages_of(d, *kv);
    REQUIRE(matrix.pair_distance == p.heads.size / 2);
    if (gemm_fuses_qkv(p)) {
        multiply(d, p.n_rows, x, weights_of(weights->norm), matrix,
                 {EPILOGUE_QKV, nullptr, 0, p.bias, 1.0F, p, batch->rows});
    } else {
        multiply(d, p.n_rows, x, weights_of(weights->norm), matrix,
                 {EPILOGUE_STORE, d.unfinished, matrix.n_rows});
        qkv_run(d.q, p, batch->rows);
    }
}

static void op_attention(device *base, const batch *batch, const void *query, const kv_layer *kv,
                         float scale, const attention_mask *mask, void *out) {
    cuda_device &d = cuda_of(base);
    attention_run(d.q, {d.activation_type, d.workload.heads[batch->group], *batch,
                        d.plans[batch->group], query, pages_of(d, *kv), scale, *mask, out, true});
}

static void op_project_add(device *base, int n_rows, const projection_weights *weights,
                           const void *in, void *x) {
    cuda_device &d = cuda_of(base);
    const weight &matrix = weights->linear.matrix;
    const void *bias = data_of(weights->linear.bias);
    if (data_of(weights->norm.scale) == nullptr) {
        multiply(d, n_rows, in, {}, matrix, {EPILOGUE_ADD, x, matrix.n_rows, bias, weights->scale});
    } else {
        multiply(d, n_rows, in, {}, matrix, {EPILOGUE_STORE, d.unfinished, matrix.n_rows, bias});
        rows_norm_add(d.q, hidden_rows(d, n_rows), weights_of(weights->norm), weights->scale,
                      d.unfinished, x);
    }
}

static void op_mlp_up(device *base, int n_rows, const mlp_up_weights *weights, const void *x,
                      void *out) {
    const weight &matrix = weights->linear.matrix;
    const bool is_gated = weights->activation == ACTIVATION_SILU_GATE;
    REQUIRE(2 * matrix.pair_distance == (is_gated ? matrix.n_rows : 0));
    multiply(cuda_of(base), n_rows, x, weights_of(weights->norm), matrix,
             {is_gated ? EPILOGUE_SILU_GATE : EPILOGUE_GELU, out,
              matrix.n_rows - matrix.pair_distance, data_of(weights->linear.bias)});
}

static void op_gather(device *base, int n_rows, const int32_t *rows, int width, const void *in,
                      void *out) {
    cuda_device &d = cuda_of(base);
    rows_gather(d.q, {d.activation_type, n_rows, width}, rows, in, out);
}

static void op_logits(device *base, int n_rows, const int32_t *rows, const head_weights *weights,
                      const void *x, float *logits) {
    cuda_device &d = cuda_of(base);
    if (n_rows > 0) {
        multiply(d, n_rows, x, weights_of(weights->norm), weights->matrix,
                 {EPILOGUE_LOGITS, logits, logits_stride(d.workload.vocabulary), nullptr,
                  weights->scale},
                 rows);
    }
}

static void op_copy_page(device *base, const kv_layer *first, int n_layers, int to, int from) {
    char *pages = (char *)first->data;
    const size_t stride = first->page_stride;
    rows_copy(cuda_of(base).q, n_layers, stride, first->n_pages * stride, pages + from * stride,
              pages + to * stride);
}

static void op_sample(device *base, const sample_batch *batch, const float *logits,
                      sample_result *results) {
    cuda_device &d = cuda_of(base);
    if (batch->n_rows > 0) {
        sample_run(d.q, {batch->n_rows, batch->rows, batch->biases, batch->history, batch->filters,
                         batch->masks, d.workload.vocabulary, logits, d.sample_scratch, results});
    }
}

const struct ops *cuda_ops() {
    static const struct ops table = {op_plan_attention, op_plan_rope,   op_embed,  op_qkv,
                                     op_attention,      op_project_add, op_mlp_up, op_gather,
                                     op_logits,         op_copy_page,   op_sample};
    return &table;
}
