/* Moves weights to the card. Several threads each convert a piece into a pinned buffer of their own
 * and send it, so that reading, converting and the bus all stay busy. */
#include <algorithm>
#include <atomic>
#include <future>
#include <map>
#include <sys/mman.h>
#include <thread>
#include <unistd.h>

#include "kernels/cuda/backend.cuh"
#include "kernels/cuda/product_check.cuh"

constexpr size_t PIECE_ELEMENTS = 2 << 20;
constexpr size_t WEIGHT_ALIGNMENT = 256;
constexpr int MAX_LOADERS = 12;
/* For the kernels that the check of the products loads. */
constexpr size_t SPARE_BYTES = 512 << 20;

struct piece {
    const char *from;
    enum dtype type;
    size_t n_elements;
    size_t offset; /* in the arena */
};

struct upload {
    enum dtype type;
    char *arena = nullptr;
    size_t n_bytes = 0;
    std::vector<piece> pieces;
    std::map<const void *, size_t> offsets; /* by a weight's first part */
    std::atomic<size_t> next_piece = 0;
    std::atomic<cudaError_t> failure = cudaSuccess;
};

static void place_weight(upload &u, const weight &w) {
    if (w.n_parts == 0 || !u.offsets.try_emplace(w.parts[0].data, u.n_bytes).second) {
        return;
    }
    size_t offset = u.n_bytes;
    for (int i = 0; i < w.n_parts; i++) {
        const weight_part &part = w.parts[i];
        size_t n_elements = (size_t)part.n_rows * w.n_columns;
        for (size_t done = 0; done < n_elements; done += PIECE_ELEMENTS) {
            size_t count = std::min(PIECE_ELEMENTS, n_elements - done);
            u.pieces.push_back({(const char *)part.data + done * dtype_bytes(part.type), part.type,
                                count, offset});
            offset += count * dtype_bytes(u.type);
        }
    }
    size_t n_rows = round_up<size_t>(w.n_rows, ROW_ALIGNMENT);
    u.n_bytes += round_up(n_rows * w.n_columns * dtype_bytes(u.type), WEIGHT_ALIGNMENT);
}

/* Maps a piece's pages with one call rather than a fault at a time. It is only advice. */
static void map_ahead([[maybe_unused]] const piece &p) {
#ifdef MADV_POPULATE_READ
    size_t lead = (uintptr_t)p.from % sysconf(_SC_PAGESIZE);
    madvise((void *)(p.from - lead), lead + p.n_elements * dtype_bytes(p.type), MADV_POPULATE_READ);
#endif
}

static void send_pieces(upload &u, char *staging) {
    for (size_t i = u.next_piece++; i < u.pieces.size(); i = u.next_piece++) {
        const piece &p = u.pieces[i];
        map_ahead(p);
        dtype_convert(staging, u.type, p.from, p.type, p.n_elements);
        cudaError_t status =
            cudaMemcpyAsync(u.arena + p.offset, staging, p.n_elements * dtype_bytes(u.type),
                            cudaMemcpyHostToDevice, cudaStreamPerThread);
        if (status == cudaSuccess) {
            status = cudaStreamSynchronize(cudaStreamPerThread);
        }
        if (status != cudaSuccess) {
            u.failure = status;
            return;
        }
    }
}

static cudaError_t send_all(upload &u, int n_threads) {
    size_t staging_bytes = PIECE_ELEMENTS * dtype_bytes(u.type);
    size_t n_loaders =
        std::clamp<size_t>(u.n_bytes / staging_bytes / 4, 1, std::clamp(n_threads, 1, MAX_LOADERS));
    char *staging = nullptr;
    cudaError_t status = cudaMemsetAsync(u.arena, 0, u.n_bytes, cudaStreamPerThread);
    if (status == cudaSuccess) {
        status = cudaStreamSynchronize(cudaStreamPerThread);
    }
    if (status == cudaSuccess) {
        status = cudaMallocHost(&staging, n_loaders * staging_bytes);
    }
    if (status != cudaSuccess) {
        return status;
    }
    std::vector<std::thread> loaders;
    for (size_t i = 0; i < n_loaders; i++) {
        loaders.emplace_back(send_pieces, std::ref(u), staging + i * staging_bytes);
    }
    for (std::thread &loader : loaders) {
        loader.join();
    }
    cudaFreeHost(staging);
    return u.failure;
}

bool cuda_load(device *base, weight *const *weights, int n_weights, struct error *error) {
    cuda_device &d = cuda_of(base);
    upload u;
    u.type = d.activation_type;
    for (int i = 0; i < n_weights; i++) {
        place_weight(u, *weights[i]);
    }
    const std::vector<product_shape> shapes = cuda_product_shapes(d, weights, n_weights);
    size_t free_bytes;
    size_t total_bytes;
    d.calls->memory(base, &free_bytes, &total_bytes);
    struct error check_error;
    std::future<bool> is_checked = std::async(std::launch::async, product_check, d.products, d.q,
                                              u.type, shapes, &check_error);
    if (free_bytes < u.n_bytes + product_check_bytes(shapes) + SPARE_BYTES) {
        is_checked.wait();
    }
    u.arena = (char *)d.calls->allocate(base, u.n_bytes, error);
    if (u.arena == nullptr) {
        return error_prefix(error, "the weights do not fit");
    }
    cudaError_t status = send_all(u, d.n_threads);
    if (status != cudaSuccess) {
        return error_set(error, "copying the weights to the GPU: %s", cudaGetErrorString(status));
    }
    if (!is_checked.get()) {
        *error = check_error;
        return false;
    }
    for (int i = 0; i < n_weights; i++) {
        weight &w = *weights[i];
        if (w.n_parts > 0) {
            w = {{{u.arena + u.offsets[w.parts[0].data], u.type, w.n_rows}},
                 1,
                 w.n_rows,
                 w.n_columns};
        }
    }
    return true;
}
