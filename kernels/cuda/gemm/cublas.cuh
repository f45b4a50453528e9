/* Matrix products through cuBLASLt, which is loaded at run time so that the binary starts without
 * it. Given no workspace it cannot split K across blocks, and on an H100 it then gives a row the
 * same bits at any row count. NVIDIA does not promise that, so the algorithms are fixed at start,
 * where product_check tries them. One thread at a time. */
#ifndef GANNET_KERNELS_CUDA_GEMM_CUBLAS_CUH
#define GANNET_KERNELS_CUDA_GEMM_CUBLAS_CUH

#include <vector>

#include "kernels/cuda/rowwise/fp8.cuh"

/* The copy engine is slow past the edge of an array, so our products for many rows want room for a
 * multiple of this many rows of inputs, whatever the extra ones hold. */
constexpr int TILE_ROW_ALIGNMENT = 256;

struct products;

struct product_output {
    void *data;
    enum dtype type;
    int stride;
    bool adds; /* only for a 16-bit type */
};

/* out[n_rows, n_outputs] (+)= in[n_rows, n_inputs] * matrix[n_outputs, n_inputs]^T, summed in FP32.
 * Both n_rows and n_outputs are rounded up to ROW_ALIGNMENT, and the arrays have room for that. */
struct product_problem {
    int n_rows;
    int n_outputs;
    int n_inputs;
    const void *matrix;
    const void *in;
    product_output out;
    fp8_scales matrix_scales = {}; /* never for cuBLASLt */
};

/* The problems that share a table of algorithms. */
struct product_shape {
    const char *name;
    int n_outputs;
    int n_inputs;
    enum dtype out_type;
    int stride;
    bool may_add;
    int max_rows;
    int min_rows = 1;
};

/* Matrices and inputs have the 16-bit `type`. */
products *products_open(enum dtype type, struct error *error);
void products_close(products *products);

/* Fixes the shape's algorithm for every row count. Returns, for each distinct one, the most rows
 * that it takes. */
std::vector<int> products_choose(products *products, const product_shape &shape);
/* From now on tiled_product takes all of the shape's problems. */
void products_take_over(products *products, const product_shape &shape);

/* Runs a problem of a chosen shape. Returns NULL, or why it cannot. */
const char *products_try(products *products, queue &q, const product_problem &problem);
/* The same, but a refusal fails the queue. */
void products_run(products *products, queue &q, const product_problem &problem);

#endif
