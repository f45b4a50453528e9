/* Our own product for few rows, on Hopper, with the work before and after it fused in. It sums
 * along K in order, so it gives the bits that cuBLASLt, or fp8_product, and the separate kernels
 * give. */
#ifndef GANNET_KERNELS_CUDA_GEMM_SMALL_M_CUH
#define GANNET_KERNELS_CUDA_GEMM_SMALL_M_CUH

#include "kernels/cuda/gemm/cublas.cuh"
#include "kernels/cuda/rowwise/qkv.cuh"
#include "kernels/cuda/rowwise/rows.cuh"

struct few_rows_input {
    enum dtype type;
    int n_rows;
    int n_outputs;
    int n_inputs;
    const void *matrix;
    const void *in;
    fp8_scales matrix_scales;
    fp8_scales input_scales; /* `in` then has room for 32 rows */
    /* The product first applies the norm to `in`, and for an FP8 matrix rounds it too. */
    bool is_fused;
    norm_weights norm;    /* optional for an FP8 matrix */
    const int32_t *picks; /* as in rows_norm; not for an FP8 matrix */
};

/* Whether this product is the faster one, and can take the sizes. */
bool few_rows_suits(const card &card, const few_rows_input &input);
/* Whether every block can afford to prepare the inputs for itself. */
bool few_rows_fuses_inputs(const few_rows_input &input);

/* As products_run. */
void few_rows_store(queue &q, const few_rows_input &input, const product_output &output);
/* The matrix is gate over up: out[n_rows, n_outputs / 2] = silu(gate) * up. */
void few_rows_gate(queue &q, const few_rows_input &input, void *out);
/* As qkv_bias on the product, for a problem that few_rows_fuses_qkv; `packed` is not used. */
bool few_rows_fuses_qkv(const qkv_problem &problem);
void few_rows_qkv(queue &q, const few_rows_input &input, const qkv_problem &problem);

#endif
