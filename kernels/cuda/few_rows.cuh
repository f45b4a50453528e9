/* Our own product for few rows, on Hopper, with the work before and after it fused in. It sums
 * along K in order, so it gives the bits that cuBLASLt and the separate kernels give. */
#ifndef GANNET_KERNELS_CUDA_FEW_ROWS_CUH
#define GANNET_KERNELS_CUDA_FEW_ROWS_CUH

#include "kernels/cuda/product.cuh"
#include "kernels/cuda/qkv.cuh"
#include "kernels/cuda/rows.cuh"

struct few_rows_input {
    enum dtype type;
    int n_rows;
    int n_outputs;
    int n_inputs;
    const void *matrix;
    const void *in;
    norm_weights norm;    /* applied to `in` if it has a scale; see few_rows_fuses_norm */
    const int32_t *picks; /* as in rows_norm, and only with a norm */
};

/* Whether this product is the faster one, and can take the sizes. */
bool few_rows_suits(const card &card, int n_rows, int n_outputs, int n_inputs);
/* Whether every block can afford to work out the norm for itself. */
bool few_rows_fuses_norm(int n_rows, int n_inputs);

/* As products_run. */
void few_rows_store(queue &q, const few_rows_input &input, const product_output &output);
/* The matrix is gate over up: out[n_rows, n_outputs / 2] = silu(gate) * up. */
void few_rows_gate(queue &q, const few_rows_input &input, void *out);
/* As qkv_bias on the product, for a problem that few_rows_fuses_qkv; `packed` is not used. */
bool few_rows_fuses_qkv(const qkv_problem &problem);
void few_rows_qkv(queue &q, const few_rows_input &input, const qkv_problem &problem);

#endif
