/* cuda_open for a build made without nvcc. */
#include <unistd.h>

#include "kernels/device.h"

struct device *cuda_open(int n_threads, enum dtype type, bool has_fp8_cache, bool *gpu_present,
                         struct error *error) {
    (void)n_threads;
    (void)type;
    (void)has_fp8_cache;
    *gpu_present = access("/dev/nvidiactl", F_OK) == 0;
    error_set(error, "this build has no CUDA code; on a machine with an NVIDIA driver, `make run` "
                     "fetches the compiler and builds it");
    return NULL;
}
