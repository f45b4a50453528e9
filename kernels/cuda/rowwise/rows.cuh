/* The kernels that work on activations row by row, between the products. Widths are multiples of
 * ROW_VECTOR, and every array has the one 16-bit `type`. */
#ifndef GANNET_KERNELS_CUDA_ROWWISE_ROWS_CUH
#define GANNET_KERNELS_CUDA_ROWWISE_ROWS_CUH

#include "kernels/cuda/runtime/launch.cuh"

constexpr int ROW_VECTOR = 8;

struct rows_shape {
    enum dtype type;
    int n_rows;
    int width;
};

/* LayerNorm with a shift, RMSNorm without. */
struct norm_weights {
    const void *scale;
    const void *shift;
    float epsilon;
};

/* `positions` is optional. */
void rows_embed(queue &q, rows_shape shape, const row *rows, const void *tokens,
                const void *positions, struct history history, void *x);
/* out[i] = norm(x[picks[i]]), or of x[i] without picks. */
void rows_norm(queue &q, rows_shape shape, norm_weights weights, const int32_t *picks,
               const void *x, void *out);
/* `in` is twice as wide under a gate. `bias` is optional. */
void rows_activate(queue &q, rows_shape shape, enum activation activation, const void *in,
                   const void *bias, void *out);
/* x += in + bias */
void rows_add(queue &q, rows_shape shape, const void *in, const void *bias, void *x);

#endif
