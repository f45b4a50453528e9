/* What the ops need before the first step: sizes that they can take, and scratch memory. */
#include <algorithm>

#include "kernels/cuda/backend.cuh"
#include "kernels/cuda/sample/sample.cuh"

static bool check_heads(struct heads heads, enum dtype kv_type, struct error *error) {
    if (heads.size > MAX_HEAD_SIZE || heads.size % HEAD_SIZE_UNIT != 0) {
        return error_set(error,
                         "head size %d is not supported on the GPU, which takes multiples of %d up "
                         "to %d; --device cpu takes any",
                         heads.size, HEAD_SIZE_UNIT, MAX_HEAD_SIZE);
    }
    if (kv_type == DTYPE_F8 && heads.size % FP8_HEAD_SIZE_UNIT != 0) {
        return error_set(
            error, "head size %d is not supported in an FP8 KV cache, which takes multiples of %d",
            heads.size, FP8_HEAD_SIZE_UNIT);
    }
    return true;
}

static bool check_sizes(const workload &w, enum dtype kv_type, struct error *error) {
    if (w.hidden % ROW_VECTOR != 0 || w.intermediate % ROW_VECTOR != 0) {
        return error_set(error,
                         "hidden size %d with intermediate size %d is not supported on the GPU, "
                         "which takes multiples of %d; --device cpu takes any",
                         w.hidden, w.intermediate, ROW_VECTOR);
    }
    return std::all_of(w.heads, w.heads + w.n_groups,
                       [&](struct heads heads) { return check_heads(heads, kv_type, error); });
}

/* Returns the bytes that the plans take from `memory` on. They share their partial results. */
static size_t place_plans(cuda_device &d, char *memory, size_t partial_bytes,
                          size_t *most_partial_bytes) {
    const workload &w = d.workload;
    arena lists = {memory, partial_bytes};
    for (int group = 0; group < w.n_groups; group++) {
        arena partials = {memory};
        d.plans[group] = attention_plan_place(
            {w.heads[group], w.max_context, w.max_rows, w.max_spans}, lists, partials);
        *most_partial_bytes = std::max(*most_partial_bytes, partials.n_bytes);
    }
    return lists.n_bytes;
}

bool cuda_reserve(device *base, const workload *workload, struct error *error) {
    cuda_device &d = cuda_of(base);
    const struct workload &w = d.workload = *workload;
    if (!check_sizes(w, d.kv_type, error)) {
        return false;
    }
    int width = w.hidden;
    for (int group = 0; group < w.n_groups; group++) {
        width = std::max(width, packed_width(w.heads[group]));
    }
    size_t partial_bytes = 0;
    const size_t list_bytes = place_plans(d, nullptr, 0, &partial_bytes);
    char *plan_memory = nullptr;
    auto take = [&](auto *&pointer, size_t n_bytes) {
        pointer = static_cast<decltype(+pointer)>(d.calls->allocate(base, n_bytes, error));
        return pointer != nullptr;
    };
    bool is_reserved =
        take(d.unfinished, dtype_bytes(d.activation_type) * w.max_rows * width) &&
        take(d.row_norms, sizeof(float2) * w.max_rows) &&
        take(d.sample_scratch, sample_scratch_bytes(d.q.gpu, w.max_logit_rows, w.vocabulary)) &&
        take(plan_memory, partial_bytes + list_bytes);
    place_plans(d, plan_memory, partial_bytes, &partial_bytes);
    return is_reserved;
}

/* Any matrix as wide as the hidden state may follow a norm, for which any pointer stands here. */
bool cuda_reserve_gemms(cuda_device &d, weight *const *weights, int n_weights,
                        struct error *error) {
    size_t n_bytes = 0;
    for (int i = 0; i < n_weights; i++) {
        gemm_problem problem = {};
        problem.type = d.activation_type;
        problem.n_rows = std::max(d.workload.max_rows, d.workload.max_logit_rows);
        problem.matrix = weights[i];
        problem.norm.scale = weights[i]->n_columns == d.workload.hidden ? weights[i] : nullptr;
        n_bytes = std::max(n_bytes, gemm_scratch_bytes(d.q.gpu, problem));
    }
    d.gemms.scratch = d.calls->allocate(&d, n_bytes, error);
    return d.gemms.scratch != nullptr;
}
