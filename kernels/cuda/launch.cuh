/* Launching kernels in order on one stream. One thread at a time uses a queue.
 *
 * On Hopper a kernel may start while the one before it still runs, so every kernel calls
 * await_previous_kernel() before it touches memory. */
#ifndef GANNET_KERNELS_CUDA_LAUNCH_CUH
#define GANNET_KERNELS_CUDA_LAUNCH_CUH

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

extern "C" {
#include "kernels/device.h"
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define HOPPER_CODE 1
#else
#define HOPPER_CODE 0
#endif

struct card {
    bool runs_hopper_code; /* false for any other card, and for a build without sm_90a */
    int n_multiprocessors;
    int max_shared_bytes; /* for one block */
};

/* Describes the current device. Fails if this build has no code that it can run. */
cudaError_t card_probe(card *out);

struct queue {
    cudaStream_t stream;
    struct card card;
    const char *failure; /* the first one, or NULL */

    void fail(const char *cause) {
        if (failure == nullptr) {
            failure = cause;
        }
    }

    void check(cudaError_t status) {
        if (status != cudaSuccess) {
            fail(cudaGetErrorString(status));
        }
    }
};

struct launch_shape {
    dim3 grid;
    int n_threads;
    int shared_bytes = 0;
    int cluster_blocks = 1; /* above 1 only where Hopper code runs */
};

template <class... Parameters, class... Arguments>
void launch(queue &q, void (*kernel)(Parameters...), launch_shape shape, Arguments... arguments) {
    constexpr int DEFAULT_SHARED_BYTES = 32 * 1024;
    constexpr int PORTABLE_CLUSTER_BLOCKS = 8;
    if (shape.shared_bytes > DEFAULT_SHARED_BYTES) {
        q.check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                     shape.shared_bytes));
    }
    if (shape.cluster_blocks > PORTABLE_CLUSTER_BLOCKS) {
        q.check(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1));
    }
    cudaLaunchAttribute attributes[2] = {};
    attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[0].val.programmaticStreamSerializationAllowed = q.card.runs_hopper_code;
    attributes[1].id = cudaLaunchAttributeClusterDimension;
    attributes[1].val.clusterDim = {(unsigned)shape.cluster_blocks, 1, 1};

    cudaLaunchConfig_t config = {};
    config.gridDim = shape.grid;
    config.blockDim = dim3(shape.n_threads);
    config.dynamicSmemBytes = shape.shared_bytes;
    config.stream = q.stream;
    config.attrs = attributes;
    config.numAttrs = shape.cluster_blocks > 1 ? 2 : 1;
    q.check(cudaLaunchKernelEx(&config, kernel, static_cast<Parameters>(arguments)...));
}

/* Also lets the next kernel start, which then waits here in its turn. */
__device__ __forceinline__ void await_previous_kernel() {
#if HOPPER_CODE
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/* Calls `body` with a value of the 16-bit type. */
template <class Body> void with_16_bit_type(enum dtype type, Body body) {
    if (type == DTYPE_F16) {
        body(__half{});
    } else {
        body(__nv_bfloat16{});
    }
}

template <class N> __host__ __device__ constexpr N divide_up(N count, N unit) {
    return (count + unit - 1) / unit;
}

template <class N> __host__ __device__ constexpr N round_up(N count, N unit) {
    return divide_up(count, unit) * unit;
}

#endif
