/* Moves weights to the card. Several threads each convert a piece into a pinned buffer of their own
 * and send it, so that reading, converting and the bus all stay busy. */
#include <algorithm>
#include <atomic>
#include <deque>
#include <future>
#include <map>
#include <sys/mman.h>
#include <thread>
#include <unistd.h>

#include "kernels/cuda/backend.cuh"
#include "kernels/cuda/gemm/cublas_check.cuh"
#include "kernels/cuda/rowwise/quantize.cuh"

constexpr size_t PIECE_BYTES = 4 << 20;
constexpr size_t WEIGHT_ALIGNMENT = 256;
constexpr int MAX_LOADERS = 12;
/* For the kernels that the check of the products loads. */
constexpr size_t SPARE_BYTES = 512 << 20;

/* Whole rows of a part. */
struct piece {
    const char *from;
    rows_shape shape;
    enum dtype staged_type;
    size_t offset; /* in the arena */
    size_t pitch;  /* there, from one row to the next */
    /* Where its scales go if the card is to round it to FP8, or else 0. */
    size_t scales_offset;
};

struct placement {
    size_t data;
    size_t scales;
};

struct upload {
    enum dtype type;
    struct card card;
    char *arena = nullptr;
    size_t n_bytes = 0;
    size_t staging_bytes = 0;
    std::vector<piece> pieces;
    std::deque<std::vector<float>> scales;    /* as fp8.cuh lays them out */
    std::map<const void *, placement> places; /* by a weight's first part */
    std::atomic<size_t> next_piece = 0;
    std::atomic<const char *> failure = nullptr;
};

static size_t take_room(upload &u, size_t n_bytes) {
    size_t offset = u.n_bytes;
    u.n_bytes += round_up(n_bytes, WEIGHT_ALIGNMENT);
    return offset;
}

static void add_pieces(upload &u, piece whole) {
    const size_t row_bytes = whole.shape.width * dtype_bytes(whole.staged_type);
    const int piece_rows = (int)std::max<size_t>(PIECE_BYTES / row_bytes, 1);
    for (int first = 0; first < whole.shape.n_rows; first += piece_rows) {
        piece p = whole;
        p.from += (size_t)first * whole.shape.width * dtype_bytes(whole.shape.type);
        p.shape.n_rows = std::min(piece_rows, whole.shape.n_rows - first);
        p.offset += first * whole.pitch;
        p.scales_offset += whole.scales_offset > 0 ? first * sizeof(float) : 0;
        u.pieces.push_back(p);
        u.staging_bytes =
            std::max(u.staging_bytes, round_up(p.shape.n_rows * row_bytes, WEIGHT_ALIGNMENT));
    }
}

static std::vector<float> spread_scales(const weight &w) {
    const int stride = scales_stride_of(w);
    const int rows_each = stride > 0 ? SCALE_RUN_ROWS : 1;
    const int n_across = stride > 0 ? divide_up<int>(w.n_columns, FP8_BLOCK) : 1;
    std::vector<float> spread((size_t)n_across * divide_up(w.n_rows, rows_each));
    int place = 0;
    for (int i = 0; i < w.n_parts; i++) {
        const weight_part &part = w.parts[i];
        std::vector<float> own((size_t)divide_up(part.n_rows, part.scales.rows_each) * n_across);
        dtype_convert(own.data(), DTYPE_F32, part.scales.data, part.scales.type, own.size());
        for (int row = 0; row < part.n_rows; row += rows_each, place++) {
            for (int block = 0; block < n_across; block++) {
                spread[block * stride + place] =
                    own[row / part.scales.rows_each * n_across + block];
            }
        }
    }
    return spread;
}

static size_t place_scales(upload &u, const weight &w) {
    if (w.format == WEIGHT_TO_FP8) {
        return take_room(u, (w.n_rows + SCALES_SLACK) * sizeof(float));
    }
    const std::vector<float> &scales = u.scales.emplace_back(spread_scales(w));
    size_t offset = take_room(u, (scales.size() + SCALES_SLACK) * sizeof(float));
    add_pieces(u, {(const char *)scales.data(),
                   {DTYPE_F32, (int)scales.size(), 1},
                   DTYPE_F32,
                   offset,
                   sizeof(float),
                   0});
    return offset;
}

static void place_weight(upload &u, const weight &w) {
    if (w.n_parts == 0 || u.places.count(w.parts[0].data) > 0) {
        return;
    }
    const bool is_plain = w.format == WEIGHT_PLAIN;
    const size_t pitch = is_plain ? w.n_columns * dtype_bytes(u.type) : fp8_row_bytes(w.n_columns);
    const placement at = {take_room(u, round_up<size_t>(w.n_rows, ROW_ALIGNMENT) * pitch),
                          is_plain ? 0 : place_scales(u, w)};
    u.places[w.parts[0].data] = at;
    size_t row = 0;
    for (int i = 0; i < w.n_parts; row += w.parts[i++].n_rows) {
        const weight_part &part = w.parts[i];
        add_pieces(u, {(const char *)part.data,
                       {part.type, part.n_rows, w.n_columns},
                       is_plain ? u.type : part.type,
                       at.data + row * pitch,
                       pitch,
                       w.format == WEIGHT_TO_FP8 ? at.scales + row * sizeof(float) : 0});
    }
}

static size_t count_elements(const piece &p) {
    return (size_t)p.shape.n_rows * p.shape.width;
}

/* Maps a piece's pages with one call rather than a fault at a time. It is only advice. */
static void map_ahead([[maybe_unused]] const piece &p) {
#ifdef MADV_POPULATE_READ
    size_t lead = (uintptr_t)p.from % sysconf(_SC_PAGESIZE);
    madvise((void *)(p.from - lead), lead + count_elements(p) * dtype_bytes(p.shape.type),
            MADV_POPULATE_READ);
#endif
}

/* `scratch` is device memory, as large as the pinned `staging`. */
static void send_piece(const upload &u, queue &q, const piece &p, char *staging, char *scratch) {
    const size_t row_bytes = p.shape.width * dtype_bytes(p.staged_type);
    const size_t n_bytes = p.shape.n_rows * row_bytes;
    char *to = u.arena + p.offset;
    map_ahead(p);
    dtype_convert(staging, p.staged_type, p.from, p.shape.type, count_elements(p));
    if (p.scales_offset > 0) {
        q.check(cudaMemcpyAsync(scratch, staging, n_bytes, cudaMemcpyHostToDevice, q.stream));
        quantize_weights(q, p.shape, scratch, to, (float *)(u.arena + p.scales_offset));
    } else if (p.pitch == row_bytes) {
        q.check(cudaMemcpyAsync(to, staging, n_bytes, cudaMemcpyHostToDevice, q.stream));
    } else {
        q.check(cudaMemcpy2DAsync(to, p.pitch, staging, row_bytes, row_bytes, p.shape.n_rows,
                                  cudaMemcpyHostToDevice, q.stream));
    }
    q.check(cudaStreamSynchronize(q.stream));
}

static void send_pieces(upload &u, char *staging, char *scratch) {
    queue q = {cudaStreamPerThread, u.card, nullptr};
    for (size_t i = u.next_piece++; i < u.pieces.size(); i = u.next_piece++) {
        send_piece(u, q, u.pieces[i], staging, scratch);
        if (q.failure != nullptr) {
            u.failure = q.failure;
            return;
        }
    }
}

/* Returns NULL, or why it failed. */
static const char *send_all(upload &u, int n_threads) {
    size_t n_loaders =
        std::clamp<size_t>(u.n_bytes / PIECE_BYTES / 4, 1, std::clamp(n_threads, 1, MAX_LOADERS));
    queue q = {cudaStreamPerThread, u.card, nullptr};
    char *staging = nullptr;
    char *scratch = nullptr;
    q.check(cudaMemsetAsync(u.arena, 0, u.n_bytes, q.stream));
    q.check(cudaStreamSynchronize(q.stream));
    q.check(cudaMallocHost(&staging, n_loaders * u.staging_bytes));
    q.check(cudaMalloc(&scratch, n_loaders * u.staging_bytes));
    std::vector<std::thread> loaders;
    for (size_t i = 0; i < n_loaders && q.failure == nullptr; i++) {
        loaders.emplace_back(send_pieces, std::ref(u), staging + i * u.staging_bytes,
                             scratch + i * u.staging_bytes);
    }
    for (std::thread &loader : loaders) {
        loader.join();
    }
    cudaFreeHost(staging);
    cudaFree(scratch);
    return q.failure != nullptr ? q.failure : u.failure.load();
}

static weight as_loaded(const upload &u, const weight &w) {
    const placement at = u.places.at(w.parts[0].data);
    weight loaded = {
        {{u.arena + at.data, u.type, w.n_rows, {}}}, 1, w.n_rows, w.n_columns, w.format};
    if (w.format != WEIGHT_PLAIN) {
        const bool has_blocks = w.format == WEIGHT_FP8_BLOCKS;
        loaded.format = has_blocks ? WEIGHT_FP8_BLOCKS : WEIGHT_FP8_ROWS;
        loaded.parts[0].type = DTYPE_F8;
        loaded.parts[0].scales = {u.arena + at.scales, DTYPE_F32, has_blocks ? SCALE_RUN_ROWS : 1};
    }
    return loaded;
}

bool cuda_load(device *base, weight *const *weights, int n_weights, struct error *error) {
    cuda_device &d = cuda_of(base);
    if (!cuda_reserve_fp8(d, weights, n_weights, error)) {
        return false;
    }
    upload u;
    u.type = d.activation_type;
    u.card = d.q.card;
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
    if (const char *failure = send_all(u, d.n_threads)) {
        return error_set(error, "copying the weights to the GPU: %s", failure);
    }
    if (!is_checked.get()) {
        *error = check_error;
        return false;
    }
    for (int i = 0; i < n_weights; i++) {
        weight &w = *weights[i];
        if (w.n_parts > 0) {
            w = as_loaded(u, w);
        }
    }
    return true;
}
