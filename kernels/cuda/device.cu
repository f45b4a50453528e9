/* Opening the GPU, and its memory, events and graphs. It uses the first visible GPU. */
#include <algorithm>
#include <cstdio>
#include <unistd.h>

#include "kernels/cuda/backend.cuh"
#include "kernels/cuda/load/load.cuh"
#include "kernels/cuda/rowwise/qkv.cuh"

extern "C" {
#include "base/system.h"
}

constexpr double BYTES_PER_GIB = 1 << 30;
constexpr int LEAST_MAJOR_CAPABILITY = 8;

/* A GPU that shares the host's memory reports the page cache as taken, the checkpoint's own pages
 * included, and knows nothing of what the host needs. */
static void memory(device *base, size_t *free_bytes, size_t *total_bytes) {
    *free_bytes = 0;
    *total_bytes = 0;
    cuda_of(base).q.check(cudaMemGetInfo(free_bytes, total_bytes));
    if (cuda_of(base).shares_host_memory) {
        *free_bytes = std::min(system_spare_bytes(""), *total_bytes);
    }
}

static void *allocate(device *base, size_t n_bytes, struct error *error) {
    void *pointer = nullptr;
    cudaError_t status = cudaMalloc(&pointer, std::max<size_t>(n_bytes, 1));
    if (status != cudaSuccess) {
        size_t free_bytes;
        size_t total_bytes;
        memory(base, &free_bytes, &total_bytes);
        error_set(error, "cannot allocate %.2f GiB on the GPU, where %.2f of %.2f GiB are free: %s",
                  n_bytes / BYTES_PER_GIB, free_bytes / BYTES_PER_GIB, total_bytes / BYTES_PER_GIB,
                  cudaGetErrorString(status));
        return nullptr;
    }
    cuda_of(base).allocations.push_back(pointer);
    return pointer;
}

static void *allocate_pinned(device *base, size_t n_bytes, struct error *error) {
    void *pointer = nullptr;
    cudaError_t status = cudaMallocHost(&pointer, std::max<size_t>(n_bytes, 1));
    if (status != cudaSuccess) {
        error_set(error, "cannot pin %zu bytes of host memory: %s", n_bytes,
                  cudaGetErrorString(status));
        return nullptr;
    }
    cuda_of(base).pinned_allocations.push_back(pointer);
    return pointer;
}

static void copy(device *base, void *to, const void *from, size_t n_bytes) {
    queue &q = cuda_of(base).q;
    q.check(cudaMemcpyAsync(to, from, n_bytes, cudaMemcpyDefault, q.stream));
}

static bool send_weights(cuda_device &d, const weight_upload &upload, bool *has_begun,
                         struct error *error) {
    d.q.check(cudaStreamSynchronize(d.q.stream));
    *has_begun = false;
    const char *failure = d.q.failure != nullptr
                              ? d.q.failure
                              : upload.send(d.q.gpu, d.n_threads, d.weights, has_begun);
    d.q.fail(*has_begun ? failure : nullptr);
    return failure == nullptr || error_set(error, "copying the weights to the GPU: %s", failure);
}

static bool load(device *base, weight *const *weights, int n_weights, struct error *error) {
    cuda_device &d = cuda_of(base);
    if (!cuda_reserve_gemms(d, weights, n_weights, error)) {
        return false;
    }
    const weight_upload upload(d.activation_type, weights, n_weights);
    d.weights_bytes = upload.arena_bytes();
    d.weights = (char *)allocate(base, d.weights_bytes, error);
    if (d.weights == nullptr) {
        return error_prefix(error, "the weights do not fit");
    }
    d.q.check(cudaMemsetAsync(d.weights, 0, d.weights_bytes, d.q.stream));
    if (bool has_begun; !send_weights(d, upload, &has_begun, error)) {
        return false;
    }
    for (int i = 0; i < n_weights; i++) {
        if (weights[i]->n_parts > 0) {
            *weights[i] = upload.as_loaded(*weights[i], d.weights);
        }
    }
    return true;
}

static bool reload(device *base, weight *const *fresh, int n_weights, bool *has_begun,
                   struct error *error) {
    cuda_device &d = cuda_of(base);
    const weight_upload upload(d.activation_type, fresh, n_weights);
    REQUIRE(upload.arena_bytes() <= d.weights_bytes);
    return send_weights(d, upload, has_begun, error);
}

static bool prepare_experts(device *base, experts_weights *weights, struct error *error) {
    const std::vector<expert_record> table = experts_list(*weights);
    const size_t n_bytes = table.size() * sizeof(expert_record);
    void *uploaded = allocate(base, n_bytes, error);
    if (uploaded != nullptr) {
        /* A copy from pageable memory has read it by the time that it returns. */
        copy(base, uploaded, table.data(), n_bytes);
    }
    weights->table = uploaded;
    return uploaded != nullptr;
}

static void event_mark(device *base, int event) {
    cuda_device &d = cuda_of(base);
    d.q.check(cudaEventRecord(d.events[event], d.q.stream));
}

static bool event_wait(device *base, int event, struct error *error) {
    cuda_device &d = cuda_of(base);
    d.q.check(cudaEventSynchronize(d.events[event]));
    return d.q.failure == nullptr || error_set(error, "the GPU has failed: %s", d.q.failure);
}

static device_graph *capture(device *base, void (*enqueue)(void *context), void *context) {
    cuda_device &d = cuda_of(base);
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t runnable = nullptr;
    d.q.check(cudaStreamBeginCapture(d.q.stream, cudaStreamCaptureModeRelaxed));
    enqueue(context);
    d.q.check(cudaStreamEndCapture(d.q.stream, &graph));
    if (graph != nullptr) {
        d.q.check(cudaGraphInstantiate(&runnable, graph));
        d.q.check(cudaGraphDestroy(graph));
    }
    if (runnable != nullptr) {
        d.graphs.push_back(runnable);
    }
    return reinterpret_cast<device_graph *>(runnable);
}

static void replay(device *base, device_graph *captured) {
    queue &q = cuda_of(base).q;
    if (q.failure == nullptr) {
        q.check(cudaGraphLaunch(reinterpret_cast<cudaGraphExec_t>(captured), q.stream));
    }
}

static void discard(device *base, device_graph *captured) {
    cuda_device &d = cuda_of(base);
    const auto runnable = reinterpret_cast<cudaGraphExec_t>(captured);
    d.graphs.erase(std::find(d.graphs.begin(), d.graphs.end(), runnable));
    d.q.check(cudaGraphExecDestroy(runnable));
}

static void close_device(device *base) {
    cuda_device *d = &cuda_of(base);
    if (d->q.stream != nullptr) {
        cudaStreamSynchronize(d->q.stream);
        cudaStreamDestroy(d->q.stream);
    }
    for (cudaGraphExec_t runnable : d->graphs) {
        cudaGraphExecDestroy(runnable);
    }
    for (cudaEvent_t event : d->events) {
        if (event != nullptr) {
            cudaEventDestroy(event);
        }
    }
    for (void *pointer : d->allocations) {
        cudaFree(pointer);
    }
    for (void *pointer : d->pinned_allocations) {
        cudaFreeHost(pointer);
    }
    delete d;
}

static const device_calls *cuda_calls() {
    static const device_calls calls = {
        cuda_reserve, load,       reload,  prepare_experts, allocate, allocate_pinned, memory, copy,
        event_mark,   event_wait, capture, replay,          discard,  close_device,    nullptr};
    return &calls;
}

static bool find_gpu(cudaDeviceProp *properties, bool *gpu_present, struct error *error) {
    constexpr int VERSION_MAJOR_UNIT = 1000;
    int driver_version = 0;
    cudaDriverGetVersion(&driver_version);
    cudaError_t status = cudaGetDeviceProperties(properties, 0);
    bool has_driver = driver_version != 0 && status != cudaErrorStubLibrary;
    *gpu_present = status == cudaSuccess || access("/dev/nvidiactl", F_OK) == 0;
    if (!has_driver) {
        return error_set(error, "no NVIDIA driver (libcuda.so.1) was found; install one, and in "
                                "Docker pass --gpus all");
    }
    if (status == cudaErrorInsufficientDriver) {
        return error_set(error,
                         "the NVIDIA driver supports CUDA %d, but this build needs CUDA %d; update "
                         "the driver, or build with an older toolkit",
                         driver_version / VERSION_MAJOR_UNIT, CUDART_VERSION / VERSION_MAJOR_UNIT);
    }
    if (status != cudaSuccess) {
        return error_set(error,
                         "CUDA does not start (%s); check nvidia-smi and CUDA_VISIBLE_DEVICES",
                         cudaGetErrorString(status));
    }
    if (properties->major < LEAST_MAJOR_CAPABILITY) {
        return error_set(error, "the %s has compute capability %d.%d; use a GPU of %d.0 or later",
                         properties->name, properties->major, properties->minor,
                         LEAST_MAJOR_CAPABILITY);
    }
    return true;
}

static bool start_queue(cuda_device &d, const cudaDeviceProp &properties, struct error *error) {
    d.q.check(cudaStreamCreateWithFlags(&d.q.stream, cudaStreamNonBlocking));
    for (cudaEvent_t &event : d.events) {
        d.q.check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    }
    if (d.q.failure != nullptr) {
        return error_set(error, "the %s cannot be used (%s); check nvidia-smi for what holds it",
                         properties.name, d.q.failure);
    }
    cudaError_t status = gpu_probe(&d.q.gpu);
    if (status != cudaSuccess) {
        return error_set(error,
                         "this build has no code that the %s (sm_%d%d) runs (%s); build it again "
                         "without CUDA_ARCH, with a toolkit no newer than the driver",
                         properties.name, properties.major, properties.minor,
                         cudaGetErrorString(status));
    }
    return true;
}

device *cuda_open(int n_threads, enum dtype type, bool has_fp8_cache, bool *gpu_present,
                  struct error *error) {
    cudaDeviceProp properties = {};
    if (!find_gpu(&properties, gpu_present, error)) {
        return nullptr;
    }
    REQUIRE(type != DTYPE_F32);
    auto *d = new cuda_device();
    d->calls = cuda_calls();
    d->ops = cuda_ops();
    d->kind = "cuda";
    d->activation_type = type;
    d->kv_type = has_fp8_cache ? DTYPE_F8 : type;
    d->rope_pair_unit = ROPE_PAIR_UNIT;
    d->shared_unit_keys = MIN_SEGMENT_KEYS;
    d->least_shared_bytes = 48 << 20; /* what memory delivers in the time of one shared segment */
    d->n_threads = n_threads;
    d->shares_host_memory = properties.integrated != 0;
    if (!start_queue(*d, properties, error)) {
        close_device(d);
        return nullptr;
    }
    d->has_fp8_gemm = d->q.gpu.runs_hopper_code;
    snprintf(d->description, sizeof d->description, "%.80s, %.0f GiB, %s kernels", properties.name,
             properties.totalGlobalMem / BYTES_PER_GIB,
             d->q.gpu.runs_hopper_code ? "sm_90a" : "sm_80");
    return d;
}
