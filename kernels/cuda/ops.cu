/* The table of ops: which kernels each one runs. */
#include "kernels/cuda/backend.cuh"
#include "kernels/cuda/gemm/large_m.cuh"
#include "kernels/cuda/gemm/large_m_fp8.cuh"
#include "kernels/cuda/gemm/portable.cuh"
#include "kernels/cuda/gemm/small_m.cuh"
#include "kernels/cuda/rowwise/quantize.cuh"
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

static bool is_few(const cuda_device &d, const few_rows_input &input) {
    return few_rows_suits(d.q.card, input);
}

/* Runs the optional norm and the rounding to FP8 now, unless the product will. */
static few_rows_input prepare_input(cuda_device &d, int n_rows, norm_weights norm,
                                    const weight &matrix, const void *in,
                                    const int32_t *picks = nullptr) {
    const fp8_scales scales = {(const float *)matrix.parts[0].scales.data,
                               scales_stride_of(matrix)};
    few_rows_input input = {d.activation_type,
                            n_rows,
                            matrix.n_rows,
                            matrix.n_columns,
                            data_of(matrix),
                            in,
                            scales,
                            {},
                            false,
                            {},
                            nullptr};
    const rows_shape shape = {input.type, n_rows, input.n_inputs};
    const bool is_rounded = scales.data != nullptr && d.has_fp8_products;
    if (!is_rounded && norm.scale == nullptr) {
        return input;
    }
    if (is_few(d, input) && few_rows_fuses_inputs(input)) {
        input.is_fused = true;
        input.norm = norm;
        input.picks = picks;
    } else if (is_rounded) {
        input.in = d.quantized;
        input.input_scales = {d.input_scales, scales.stride > 0 ? d.scales_stride : 0};
        quantize_inputs(d.q, shape, norm, in, d.quantized, d.input_scales,
                        input.input_scales.stride);
    } else {
        input.in = d.normed;
        rows_norm(d.q, shape, norm, picks, in, d.normed);
    }
    return input;
}

static product_problem problem_of(const few_rows_input &input, const product_output &out) {
    return {input.n_rows, input.n_outputs,    input.n_inputs, input.matrix, input.in,
            out,          input.matrix_scales};
}

static void multiply(cuda_device &d, const few_rows_input &input, const product_output &out) {
    if (is_few(d, input)) {
        few_rows_store(d.q, input, out);
    } else if (input.input_scales.data != nullptr) {
        fp8_product(d.q, problem_of(input, out), input.input_scales, false);
    } else if (input.matrix_scales.data != nullptr) {
        tiled_product(d.q, input.type, problem_of(input, out));
    } else {
        products_run(d.products, d.q, problem_of(input, out));
    }
}

static void multiply_into_scratch(cuda_device &d, const few_rows_input &input) {
    multiply(d, input, {d.product, input.type, input.n_outputs, false});
}

static void op_plan(device *base, const batch *batch, const rope *rope) {
    cuda_device &d = cuda_of(base);
    d.frequencies = rope->frequencies;
    if (d.frequencies != nullptr) {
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
    few_rows_input input =
        prepare_input(d, batch->n_rows, weights_of(weights->norm), weights->linear.matrix, x);
    qkv_problem problem = {d.activation_type,
                           d.workload.heads,
                           batch->n_rows,
                           batch->rows,
                           d.product,
                           data_of(weights->linear.bias),
                           data_of(weights->query_norm.scale),
                           data_of(weights->key_norm.scale),
                           weights->query_norm.epsilon,
                           d.frequencies != nullptr ? d.rotations : nullptr,
                           query,
                           kv->data,
                           d.kv_type == DTYPE_F8,
                           d.frequencies};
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
                        out, true, d.kv_type == DTYPE_F8});
}

/* cuBLASLt does not say in which order it would add both a bias and the residual. */
static void op_project_add(device *base, int n_rows, const linear *linear, const void *in,
                           void *x) {
    cuda_device &d = cuda_of(base);
    few_rows_input input = prepare_input(d, n_rows, {}, linear->matrix, in);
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
    few_rows_input input =
        prepare_input(d, n_rows, weights_of(weights->norm), weights->linear.matrix, x);
    const void *bias = data_of(weights->linear.bias);
    bool is_plain_gate = weights->activation == ACTIVATION_SILU_GATE && bias == nullptr;
    gate_problem gate = {input.type, n_rows, d.workload.intermediate, input.n_inputs, input.matrix,
                         input.in,   out};
    if (is_plain_gate && is_few(d, input)) {
        few_rows_gate(d.q, input, out);
    } else if (is_plain_gate && input.input_scales.data != nullptr) {
        fp8_product(d.q, problem_of(input, {out, input.type, gate.width, false}),
                    input.input_scales, true);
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
        multiply(d, prepare_input(d, n_rows, weights_of(*norm), *head, x, rows),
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
