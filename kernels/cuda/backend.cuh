/* The CUDA back end's state, shared by its device calls, its loader and its ops. */
#ifndef GANNET_KERNELS_CUDA_BACKEND_CUH
#define GANNET_KERNELS_CUDA_BACKEND_CUH

#include <vector>

#include "kernels/cuda/attention/attention.cuh"
#include "kernels/cuda/gemm/gemm.cuh"

struct cuda_device : device {
    queue q;
    int n_threads;
    bool shares_host_memory;
    cudaEvent_t events[DEVICE_EVENTS];
    std::vector<void *> allocations;
    std::vector<void *> pinned_allocations;
    std::vector<cudaGraphExec_t> graphs;

    /* From `reserve` on. */
    struct workload workload;
    void
        *unfinished; /* a GEMM's output, where a kernel must see whole heads or rows to finish it */
    float2 *row_norms;
    float *sample_scratch;
    attention_plan plans[MAX_CACHE_GROUPS];

    /* From `load` on. */
    gemm_context gemms;
};

inline cuda_device &cuda_of(device *base) {
    return *static_cast<cuda_device *>(base);
}

const struct ops *cuda_ops();

bool cuda_reserve(device *base, const workload *workload, struct error *error);
/* The scratch memory that depends on the weights' formats. */
bool cuda_reserve_gemms(cuda_device &d, weight *const *weights, int n_weights, struct error *error);
/* Leaves each weight as one part, as weight_layout.cuh and fp8.cuh lay it out. */
bool cuda_load(device *base, weight *const *weights, int n_weights, struct error *error);

#endif
