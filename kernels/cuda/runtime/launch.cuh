/* Launching kernels in order on one stream. One thread at a time uses a queue.
 *
 * On Hopper a kernel may start while earlier ones still run. Until await_previous_kernel() it may
 * read only what they do not write, and write only what they neither read nor write. */
#ifndef GANNET_KERNELS_CUDA_RUNTIME_LAUNCH_CUH
#define GANNET_KERNELS_CUDA_RUNTIME_LAUNCH_CUH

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

constexpr int MAX_PORTABLE_CLUSTER_BLOCKS = 8;

struct gpu_info {
    bool runs_hopper_code; /* false for any other GPU, and for a build without sm_90a */
    int n_sms;
    int max_shared_bytes; /* for one block */
    int bytes_per_clock;  /* that memory can deliver in an SM's cycle, on Hopper; 0 if unknown */
    /* By their size: how many clusters run at once if each block needs a whole SM.
     * A cluster stays within a GPC, and GPCs differ in size from one chip to the next. */
    int n_clusters[MAX_PORTABLE_CLUSTER_BLOCKS + 1];
};

/* Describes the current device. Fails if this build has no code that it can run. */
cudaError_t gpu_probe(gpu_info *out);

struct queue {
    cudaStream_t stream;
    gpu_info gpu;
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
    /* Blocks that start early go to whichever SMs come free first, and may crowd them. */
    bool starts_early = true;
};

struct launch_config : cudaLaunchConfig_t {
    cudaLaunchAttribute attributes[2] = {};

    /* Also raises the kernel's limits to what the shape needs. */
    template <class Kernel>
    launch_config(queue &q, Kernel *kernel, launch_shape shape) : cudaLaunchConfig_t() {
        constexpr int DEFAULT_SHARED_BYTES = 32 * 1024;
        if (shape.shared_bytes > DEFAULT_SHARED_BYTES) {
            /* Always the most, since another thread may be launching the same kernel. */
            cudaFuncAttributes fixed = {};
            q.check(cudaFuncGetAttributes(&fixed, kernel));
            if (fixed.maxDynamicSharedSizeBytes < shape.shared_bytes) {
                q.check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                             q.gpu.max_shared_bytes - (int)fixed.sharedSizeBytes));
            }
        }
        if (shape.cluster_blocks > MAX_PORTABLE_CLUSTER_BLOCKS) {
            q.check(
                cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1));
        }
        attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
        attributes[0].val.programmaticStreamSerializationAllowed =
            q.gpu.runs_hopper_code && shape.starts_early;
        attributes[1].id = cudaLaunchAttributeClusterDimension;
        attributes[1].val.clusterDim = {(unsigned)shape.cluster_blocks, 1, 1};
        gridDim = shape.grid;
        blockDim = dim3(shape.n_threads);
        dynamicSmemBytes = shape.shared_bytes;
        stream = q.stream;
        attrs = attributes;
        numAttrs = shape.cluster_blocks > 1 ? 2 : 1;
    }
};

template <class... Parameters, class... Arguments>
void launch(queue &q, void (*kernel)(Parameters...), launch_shape shape, Arguments... arguments) {
    launch_config config(q, kernel, shape);
    q.check(cudaLaunchKernelEx(&config, kernel, static_cast<Parameters>(arguments)...));
}

/* The next kernel starts once every block of this one has called this, or ended. */
__device__ __forceinline__ void let_next_kernel_start() {
#if HOPPER_CODE
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/* Returns once all earlier kernels have ended and their writes show. At least one block of every
 * kernel calls it, so that this holds down the chain. */
__device__ __forceinline__ void await_previous_kernel() {
#if HOPPER_CODE
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/* Uses a value that was loaded only to warm a cache. An empty statement would not keep ptxas from
 * dropping the load. */
__device__ __forceinline__ void keep_load(int value) {
    if (value == 0x5eed5eed) {
        __nanosleep(0);
    }
}

/* Brings a kernel's parameter into the constant cache, so that its misses come before the wait for
 * the previous kernel and not after it. */
template <class Parameter>
__device__ __forceinline__ void warm_parameter(const Parameter &parameter) {
    constexpr int LINE_WORDS = 16;
    constexpr int N_WORDS = sizeof parameter / sizeof(int);
    const int *words = reinterpret_cast<const int *>(&parameter);
    int mixed = words[N_WORDS - 1];
#pragma unroll
    for (int i = 0; i < N_WORDS; i += LINE_WORDS) {
        mixed ^= words[i];
    }
    keep_load(mixed);
}

/* How a kernel that reads nothing ahead begins. */
__device__ __forceinline__ void take_turn() {
    let_next_kernel_start();
    await_previous_kernel();
}

__device__ __forceinline__ void let_next_kernel_start_if(bool condition) {
    if (condition) {
        let_next_kernel_start();
    }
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
