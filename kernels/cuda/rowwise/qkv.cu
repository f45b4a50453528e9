/* The QKV kernels, for the rows of ops.h. */
#include "kernels/cuda/rowwise/qkv_kernel.cuh"

void qkv_plan_rope(queue &q, int n_rows, const row *rows, const struct rope &rope) {
    rotations_launch(q, n_rows, rows, rope);
}

void qkv_run(queue &q, const qkv_problem &problem, const row *rows) {
    qkv_launch(q, problem, rows);
}
