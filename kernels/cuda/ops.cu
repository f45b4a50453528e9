/* The table of ops: which kernels each one runs. */
#include "kernels/cuda/attention/plan.cuh"
#include "kernels/cuda/backend.cuh"
#include "kernels/cuda/sample/sample.cuh"

static rows_shape hidden_rows(const cuda_device &d, int n_rows) {
    return {d.activation_type, n_rows, d.workload.hidden};
}

static kv_pages pages_of(const cuda_device &d, const kv_layer &kv) {
    return {kv.data, (unsigned)kv.page_stride, d.kv_type == DTYPE_F8};
}

static bool adapts(const cuda_device &d, const linear &linear) {
    return d.runs_adapters && linear.lora.a != nullptr;
}

static gemm_problem describe(const cuda_device &d, int n_rows, const void *in, norm_weights norm,
                             const linear &linear, const gemm_epilogue &epilogue) {
    return {d.activation_type, n_rows, &linear.matrix, in, norm, nullptr, epilogue};
}

static void run_with_adapters(cuda_device &d, const gemm_problem &problem, const linear &linear) {
    if (adapts(d, linear)) {
        lora_run(d.q, problem, linear.lora, d.lora, d.gemms);
    } else {
        gemm_run(d.q, problem, d.gemms);
    }
}

static void multiply(cuda_device &d, int n_rows, const void *in, norm_weights norm,
                     const linear &linear, const gemm_epilogue &epilogue) {
    run_with_adapters(d, describe(d, n_rows, in, norm, linear, epilogue), linear);
}

static gemm_epilogue store_in(void *out, const linear &linear) {
    return {EPILOGUE_STORE, out, linear.matrix.n_rows, data_of(linear.bias)};
}

static void op_plan_attention(device *base, const batch *batch) {
    cuda_device &d = cuda_of(base);
    attention_plan_fill<span>(d.q, d.workload.heads[batch->group], d.kv_type == DTYPE_F8,
                              {batch->spans, batch->n_spans, batch->has_long_spans, batch->prefixes,
                               d.workload.windows[batch->group]},
                              d.plans[batch->group]);
}

static void op_plan_rope(device *base, const batch *batch, const rope *rope) {
    REQUIRE(rope->n_pairs % ROPE_PAIR_UNIT == 0);
    qkv_plan_rope(cuda_of(base).q, batch->n_rows, batch->rows, *rope);
}

static void op_plan_adapters(device *base, int n_rows, const int32_t *adapters) {
    cuda_device &d = cuda_of(base);
    d.runs_adapters = adapters != nullptr;
    if (d.runs_adapters) {
        lora_plan_fill(d.q, d.lora, n_rows, adapters);
    }
}

static void op_embed(device *base, const batch *batch, const embedding_weights *weights,
                     const history *history, void *x) {
    cuda_device &d = cuda_of(base);
    rows_embed(d.q, hidden_rows(d, batch->n_rows), batch->rows, data_of(weights->tokens),
               data_of(weights->positions), weights->scale, *history, x);
}

static void op_embed_layer_inputs(device *base, const batch *batch,
                                  const layer_input_weights *weights, const history *history,
                                  const void *x, void *out) {
    cuda_device &d = cuda_of(base);
    const rows_shape shape = {d.activation_type, batch->n_rows, d.workload.layer_inputs};
    gemm_run(d.q,
             {shape.type,
              shape.n_rows,
              &weights->projection,
              x,
              {},
              nullptr,
              {EPILOGUE_STORE, d.unfinished, shape.width}},
             d.gemms);
    rows_embed_slices(d.q, shape, batch->rows, *weights, *history, d.unfinished, out);
}

static void op_qkv(device *base, const batch *batch, const qkv_weights *weights, const rope *rope,
                   const void *x, const kv_layer *kv, void *query, void *gate) {
    cuda_device &d = cuda_of(base);
    const weight &matrix = weights->linear.matrix;
    qkv_problem p = {};
    p.type = d.activation_type;
    p.heads = d.workload.heads[batch->group];
    p.heads.n_kv = weights->kv_source == KV_SHARED ? 0 : p.heads.n_kv;
    p.n_rows = batch->n_rows;
    p.takes_values_from_keys = weights->kv_source == KV_VALUES_FROM_KEYS;
    p.packed = d.unfinished;
    p.is_interleaved = interleaves(matrix.pair_distance);
    p.bias = data_of(weights->linear.bias);
    p.query_scale = data_of(weights->query_norm.scale);
    p.key_scale = data_of(weights->key_norm.scale);
    p.is_zero_centered = weights->query_norm.is_zero_centered;
    p.norms_values = weights->norms_values;
    p.epsilon = weights->query_norm.epsilon;
    p.row_norms = weights->query_norm.scale.n_rows > p.heads.size ? d.row_norms : nullptr;
    if (rope != nullptr) {
        p.rope = *rope;
    }
    p.query_scaling = weights->query_scaling;
    p.query = query;
    p.gate = weights->has_gate ? gate : nullptr;
    if (p.heads.n_kv > 0) {
        p.cache = pages_of(d, *kv);
    }
    REQUIRE(matrix.pair_distance == p.heads.size / 2);
    if (gemm_fuses_qkv(p)) {
        multiply(d, p.n_rows, x, weights_of(weights->norm), weights->linear,
                 {EPILOGUE_QKV, nullptr, 0, p.bias, 1.0F, p, batch->rows});
    } else {
        multiply(d, p.n_rows, x, weights_of(weights->norm), weights->linear,
                 {EPILOGUE_STORE, d.unfinished, matrix.n_rows});
        qkv_run(d.q, p, batch->rows);
    }
}

static const float *precise_data_of(const weight &w) {
    REQUIRE(w.parts[0].type == DTYPE_F32);
    return (const float *)data_of(w);
}

static void op_attention(device *base, const batch *batch, const void *query, const kv_layer *kv,
                         float scale, const attention_mask *mask, attention_extras extras,
                         void *out) {
    cuda_device &d = cuda_of(base);
    REQUIRE(batch->prefixes == nullptr || mask->bias == nullptr);
    attention_run(d.q, {d.activation_type, d.workload.heads[batch->group], *batch,
                        d.plans[batch->group], query, pages_of(d, *kv), scale, *mask, out, true,
                        extras.sinks != nullptr ? precise_data_of(*extras.sinks) : nullptr,
                        extras.gate});
}

static void op_recurrent(device *base, const batch *batch, const recurrent_weights *weights,
                         const void *x, const state_layer *states, void *out) {
    cuda_device &d = cuda_of(base);
    const recurrent_problem p = {d.activation_type,
                                 d.workload.recurrent,
                                 weights->is_grouped,
                                 *batch,
                                 data_of(weights->convolution),
                                 precise_data_of(weights->a_log),
                                 precise_data_of(weights->dt_bias),
                                 weights_of(weights->output_norm),
                                 *states,
                                 d.recurrent,
                                 recurrent_gates_stride(d.workload.recurrent),
                                 out,
                                 !adapts(d, weights->projection) && !adapts(d, weights->gates)};
    const norm_weights norm = weights_of(weights->norm);
    gemm_problem projection = describe(d, batch->n_rows, x, norm, weights->projection,
                                       store_in(p.scratch.projected, weights->projection));
    gemm_problem gates = describe(
        d, batch->n_rows, x, norm, weights->gates,
        {EPILOGUE_STORE, p.scratch.raw_gates, p.gates_stride, data_of(weights->gates.bias)});
    gates.is_narrow = true;
    projection.settles_input = gates.has_settled_input = p.is_settled;
    run_with_adapters(d, projection, weights->projection);
    run_with_adapters(d, gates, weights->gates);
    recurrent_run(d.q, p);
}

static void op_project(device *base, int n_rows, const linear *linear, const void *in, void *out) {
    multiply(cuda_of(base), n_rows, in, {}, *linear, store_in(out, *linear));
}

static void op_project_add(device *base, int n_rows, const projection_weights *weights,
                           const void *in, void *x) {
    cuda_device &d = cuda_of(base);
    const struct linear &linear = weights->linear;
    if (data_of(weights->residual.norm.scale) == nullptr) {
        multiply(
            d, n_rows, in, {}, linear,
            {EPILOGUE_ADD, x, linear.matrix.n_rows, data_of(linear.bias), weights->residual.scale});
    } else {
        op_project(base, n_rows, &linear, in, d.unfinished);
        rows_norm_add(d.q, hidden_rows(d, n_rows), weights_of(weights->residual), d.unfinished, x);
    }
}

static void op_mlp_up(device *base, int n_rows, const mlp_up_weights *weights, const void *x,
                      void *out) {
    const weight &matrix = weights->linear.matrix;
    const bool is_gated = activation_is_gated(weights->activation);
    REQUIRE(2 * matrix.pair_distance == (is_gated ? matrix.n_rows : 0));
    gemm_epilogue epilogue = {is_gated ? EPILOGUE_GATE : EPILOGUE_GELU, out,
                              matrix.n_rows - matrix.pair_distance, data_of(weights->linear.bias)};
    epilogue.activation = weights->activation;
    multiply(cuda_of(base), n_rows, x, weights_of(weights->norm), weights->linear, epilogue);
}

static void op_experts_add(device *base, int n_rows, const row *rows,
                           const experts_weights *weights, const void *dense_in, void *x) {
    cuda_device &d = cuda_of(base);
    const bool has_dense = weights->dense_down.matrix.n_parts > 0;
    if (has_dense) {
        const linear &down = weights->dense_down;
        gemm_problem dense = describe(d, n_rows, dense_in, {}, down, store_in(d.unfinished, down));
        dense.settles_input = true; /* for the router */
        run_with_adapters(d, dense, down);
    }
    experts_run(d.q,
                {d.activation_type, n_rows, rows, *weights, has_dense ? d.unfinished : nullptr, x},
                d.experts, d.gemms);
}

static void op_multiply(device *base, int n_rows, int width, const void *factors, int stride,
                        void *x) {
    cuda_device &d = cuda_of(base);
    rows_multiply(d.q, {d.activation_type, n_rows, width}, factors, stride, x);
}

static void op_normalize(device *base, int n_rows, const int32_t *rows, const struct norm *norm,
                         const void *x, void *out, int stride) {
    cuda_device &d = cuda_of(base);
    rows_norm(d.q, hidden_rows(d, n_rows), weights_of(*norm), rows, x, out, stride);
}

static void op_gather(device *base, int n_rows, const int32_t *rows, int width, const void *in,
                      void *out) {
    cuda_device &d = cuda_of(base);
    rows_move(d.q, {d.activation_type, n_rows, width}, rows, nullptr, in, out);
}

static void op_scatter(device *base, int n_rows, const int32_t *rows, int width, const void *in,
                       void *out) {
    cuda_device &d = cuda_of(base);
    rows_move(d.q, {d.activation_type, n_rows, width}, nullptr, rows, in, out);
}

static void op_logits(device *base, int n_rows, const int32_t *rows, const head_weights *weights,
                      const void *x, float *logits) {
    cuda_device &d = cuda_of(base);
    if (n_rows == 0) {
        return;
    }
    const int stride = logits_stride(weights->matrix.n_rows);
    gemm_run(d.q,
             {d.activation_type,
              n_rows,
              &weights->matrix,
              x,
              weights_of(weights->norm),
              rows,
              {EPILOGUE_LOGITS, logits, stride, nullptr, weights->scale}},
             d.gemms);
    if (weights->cap > 0) {
        rows_cap(d.q, n_rows, stride, weights->cap, logits);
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
    static const struct ops table = {op_plan_attention,
                                     op_plan_rope,
                                     op_plan_adapters,
                                     op_embed,
                                     op_embed_layer_inputs,
                                     op_qkv,
                                     op_attention,
                                     op_recurrent,
                                     op_project,
                                     op_project_add,
                                     op_mlp_up,
                                     op_experts_add,
                                     op_multiply,
                                     op_normalize,
                                     op_gather,
                                     op_scatter,
                                     op_logits,
                                     op_copy_page,
                                     op_sample};
    return &table;
}
