/* The CUDA back end's state, shared by its device calls, its loader and its ops. */
#ifndef GANNET_KERNELS_CUDA_BACKEND_CUH
#define GANNET_KERNELS_CUDA_BACKEND_CUH

#include <vector>

#include "kernels/cuda/attention/attention.cuh"
#include "kernels/cuda/gemm/cublas.cuh"

struct cuda_device : device {
    queue q;
    struct products *products;
    int n_threads;
    cudaEvent_t events[DEVICE_EVENTS];
    std::vector<void *> allocations;
    std::vector<void *> pinned_allocations;
    std::vector<cudaGraphExec_t> recordings;

    /* From `reserve` on. */
    struct workload workload;
    void *normed;  /* [rows, hidden] */
    void *product; /* [rows, the widest product's outputs] */
    float2 *rotations;
    float *sample_scratch;
    attention_plan plan;

    /* From `load` on. */
    void *quantized; /* [rows, the widest product's inputs] */
    float *input_scales;
    int scales_stride;

    const float *frequencies; /* of RoPE, as the last `plan` found */
};

inline cuda_device &cuda_of(device *base) {
    return *static_cast<cuda_device *>(base);
}

/* Only on Hopper is cuBLASLt known to round a product before it adds it, as our kernels do. */
inline bool products_add(const cuda_device &d) {
    return d.q.card.runs_hopper_code;
}

const struct ops *cuda_ops();
/* The distinct products that the ops may give to cuBLASLt with these weights. */
std::vector<product_shape> cuda_product_shapes(const cuda_device &d, weight *const *weights,
                                               int n_weights);

/* The stride of a loaded matrix's scales. */
inline int scales_stride_of(const weight &w) {
    return w.format == WEIGHT_FP8_BLOCKS ? divide_up(w.n_rows, SCALE_RUN_ROWS) : 0;
}

bool cuda_reserve(device *base, const workload *workload, struct error *error);
/* The scratch memory that only FP8 weights need. */
bool cuda_reserve_fp8(cuda_device &d, weight *const *weights, int n_weights, struct error *error);
/* Leaves each weight as one part, of the device's type or as fp8.cuh lays it out, with zero rows up
 * to ROW_ALIGNMENT, and checks cuBLASLt's products meanwhile. */
bool cuda_load(device *base, weight *const *weights, int n_weights, struct error *error);

#endif
