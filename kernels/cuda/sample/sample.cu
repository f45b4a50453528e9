/* The sampler, for the records of ops.h. */
#include "kernels/cuda/sample/sample_kernel.cuh"

size_t sample_scratch_bytes(const gpu_info &gpu, int n_rows, int vocabulary) {
    return sample_workspace_bytes(gpu, n_rows, vocabulary);
}

void sample_run(queue &q, const sample_problem<sample_row, token_bias, sample_result> &problem) {
    sample_launch(q, problem);
}
