/* What the ops need before the first step: scratch memory, and the list of cuBLASLt's products. */
#include <algorithm>

#include "kernels/cuda/backend.cuh"
#include "kernels/cuda/gemm/large_m.cuh"
#include "kernels/cuda/gemm/small_m.cuh"
#include "kernels/cuda/sample/sample.cuh"

static bool check_sizes(const workload &w, enum dtype kv_type, struct error *error) {
    if (w.heads.size > MAX_HEAD_SIZE || w.heads.size % HEAD_SIZE_UNIT != 0) {
        return error_set(error,
                         "head size %d is not supported on the GPU, which takes multiples of %d up "
                         "to %d; --device cpu takes any",
                         w.heads.size, HEAD_SIZE_UNIT, MAX_HEAD_SIZE);
    }
    if (kv_type == DTYPE_F8 && w.heads.size % FP8_HEAD_SIZE_UNIT != 0) {
        return error_set(
            error, "head size %d is not supported in an FP8 KV cache, which takes multiples of %d",
            w.heads.size, FP8_HEAD_SIZE_UNIT);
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
    if (!check_sizes(w, d.kv_type, error)) {
        return false;
    }
    size_t n_rows = round_up<size_t>(std::max(w.max_rows, w.max_logit_rows), TILE_ROW_ALIGNMENT);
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

bool cuda_reserve_fp8(cuda_device &d, weight *const *weights, int n_weights, struct error *error) {
    size_t row_bytes = 0;
    for (int i = 0; i < n_weights && d.has_fp8_products; i++) {
        if (weights[i]->format != WEIGHT_PLAIN) {
            row_bytes = std::max<size_t>(row_bytes, fp8_row_bytes(weights[i]->n_columns));
        }
    }
    d.scales_stride = round_up(d.workload.max_rows, TILE_ROW_ALIGNMENT);
    size_t n_bytes = d.scales_stride * row_bytes;
    d.quantized = d.calls->allocate(&d, n_bytes, error);
    d.input_scales = (float *)d.calls->allocate(&d, n_bytes / FP8_BLOCK * sizeof(float), error);
    return d.quantized != nullptr && d.input_scales != nullptr;
}

static void list_shape(const card &card, std::vector<product_shape> &shapes, product_shape shape) {
    few_rows_input input = {};
    input.n_outputs = shape.n_outputs;
    input.n_inputs = shape.n_inputs;
    for (input.n_rows = shape.min_rows; few_rows_suits(card, input); input.n_rows++) {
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
            return one->n_parts > 0 && one->format == WEIGHT_PLAIN && one->n_rows == n_rows &&
                   one->n_columns == n_columns;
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
