/* The kernels that work on activations row by row, between the GEMMs. Widths are multiples of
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
                const void *positions, float scale, struct history history, void *x);
/* out[i] = norm(x[picks[i]]), or of x[i] without picks. */
void rows_norm(queue &q, rows_shape shape, norm_weights weights, const int32_t *picks,
               const void *x, void *out);
/* out[i] = in[picks[i]] */
void rows_gather(queue &q, rows_shape shape, const int32_t *picks, const void *in, void *out);
/* x += scale * norm(in) */
void rows_norm_add(queue &q, rows_shape shape, norm_weights weights, float scale, const void *in,
                   void *x);

/* Rows of any type, `pitch` bytes apart on both sides. Sizes are multiples of 16. */
void rows_copy(queue &q, int n_rows, size_t row_bytes, size_t pitch, const void *from, void *to);

#endif
