/* Describes the current GPU, and finds which of the build's images the driver picked for it. */
#include <climits>

#include "kernels/cuda/runtime/launch.cuh"

static __device__ int image_is_hopper = HOPPER_CODE;

static __global__ void empty_kernel() {
}

/* A size that this GPU, or this slice of one, cannot run has none. */
static void count_clusters(gpu_info &gpu) {
    queue q = {nullptr, gpu, nullptr};
    gpu.n_clusters[1] = gpu.n_sms;
    for (int size = 2; size <= MAX_PORTABLE_CLUSTER_BLOCKS; size++) {
        const launch_config config(q, empty_kernel, {dim3(size), 1, gpu.max_shared_bytes, size});
        if (cudaOccupancyMaxActiveClusters(&gpu.n_clusters[size], empty_kernel, &config) !=
            cudaSuccess) {
            gpu.n_clusters[size] = 0;
            cudaGetLastError();
        }
    }
}

cudaError_t gpu_probe(gpu_info *out) {
    int is_hopper = 0;
    int ordinal = 0;
    cudaError_t status = cudaMemcpyFromSymbol(&is_hopper, image_is_hopper, sizeof is_hopper);
    out->runs_hopper_code = is_hopper != 0;
    if (status == cudaSuccess) {
        status = cudaGetDevice(&ordinal);
    }
    auto ask = [&](cudaDeviceAttr attribute) {
        int value = 0;
        if (status == cudaSuccess) {
            status = cudaDeviceGetAttribute(&value, attribute, ordinal);
        }
        return value;
    };
    out->n_sms = ask(cudaDevAttrMultiProcessorCount);
    out->max_shared_bytes = ask(cudaDevAttrMaxSharedMemoryPerBlockOptin);
    if (status == cudaSuccess && out->runs_hopper_code) {
        count_clusters(*out);
        /* Memory moves its bus's width on both edges of its clock. */
        const int64_t bits_per_ms =
            2LL * ask(cudaDevAttrMemoryClockRate) * ask(cudaDevAttrGlobalMemoryBusWidth);
        const int clocks_per_ms = ask(cudaDevAttrClockRate);
        out->bytes_per_clock = clocks_per_ms > 0 ? bits_per_ms / CHAR_BIT / clocks_per_ms : 0;
    }
    return status;
}
