/* A norm, a product with a weight, its bias and what follows them, on the pool's threads. */
#ifndef GANNET_KERNELS_CPU_GEMM_H
#define GANNET_KERNELS_CPU_GEMM_H

#include "kernels/cpu/cpu.h"

enum ending {
    ENDING_STORE,
    ENDING_ADD,
    ENDING_SILU_GATE,
    ENDING_GELU_TANH,
};

struct product {
    int n_rows;
    const float *in;         /* [rows, matrix->n_columns] */
    const int32_t *in_rows;  /* optional: the rows of `in` to take */
    const struct norm *norm; /* optional */
    const struct weight *matrix;
    const struct weight *bias; /* optional */
    enum ending ending;
    struct matrix out;
};

/* A product leaves alone the shared scratch memory past `shared_bytes`. */
struct scratch_size product_scratch(const struct workload *workload);
void product_run(const struct cpu *cpu, const struct product *product);

/* Rows of a plain weight, in FP32. */
void weight_read(const struct cpu *cpu, const struct weight *weight, int first_row, int n_rows,
                 float *to);

#endif
