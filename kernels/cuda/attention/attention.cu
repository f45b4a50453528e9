/* Attention's memory, and the choice of its kernels. */
#include "kernels/cuda/attention/online_softmax.cuh"

attention_plan attention_plan_place(const attention_limits &limits, arena &lists, arena &partials) {
    attention_plan plan = {};
    size_t n_spans = limits.max_spans;
    size_t n_heads = n_spans * limits.heads.n_query;
    size_t group = limits.heads.n_query / limits.heads.n_kv;
    size_t max_shared_blocks = n_spans * group / MMA_BLOCK_ROWS + n_spans / 2; /* of a segment */
    plan.max_segments = segment_of(limits.max_context - 1) + 1;
    lists.place(plan.n_decode_items, 1);
    lists.place(plan.n_prefill_items, 1);
    lists.place(plan.n_decode_claims, 1);
    lists.place(plan.n_prefill_claims, 1);
    lists.place(plan.decode_items, n_spans * plan.max_segments);
    lists.place(plan.prefill_items, limits.max_rows * group / MMA_BLOCK_ROWS + n_spans +
                                        max_shared_blocks * plan.max_segments);
    lists.place(plan.arrivals, n_heads);
    lists.place(plan.shared_arrivals, n_heads);
    partials.place(plan.partial_norms, n_heads * plan.max_segments);
    partials.place(plan.partial_values, n_heads * plan.max_segments * limits.heads.size);
    partials.place(plan.wide_merged,
                   limits.heads.size > HEAD_SLICE ? MAX_WGMMA_BLOCKS * WIDE_MERGED_BYTES : 0);
    return plan;
}

void attention_run(queue &q, const attention_problem &problem) {
    if (needs_prefill_kernel(problem.batch)) {
        (q.gpu.runs_hopper_code ? attention_prefill_wgmma : attention_prefill_mma)(q, problem);
    }
    attention_decode(q, problem);
}
