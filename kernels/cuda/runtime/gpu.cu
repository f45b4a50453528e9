/* Finds out which of the build's images the driver has picked for the current device. */
#include "kernels/cuda/runtime/launch.cuh"

static __device__ int image_is_hopper = HOPPER_CODE;

cudaError_t gpu_probe(gpu_info *out) {
    int is_hopper = 0;
    int ordinal = 0;
    cudaError_t status = cudaMemcpyFromSymbol(&is_hopper, image_is_hopper, sizeof is_hopper);
    out->runs_hopper_code = is_hopper != 0;
    if (status == cudaSuccess) {
        status = cudaGetDevice(&ordinal);
    }
    if (status == cudaSuccess) {
        status = cudaDeviceGetAttribute(&out->n_sms, cudaDevAttrMultiProcessorCount, ordinal);
    }
    if (status == cudaSuccess) {
        status = cudaDeviceGetAttribute(&out->max_shared_bytes,
                                        cudaDevAttrMaxSharedMemoryPerBlockOptin, ordinal);
    }
    return status;
}
