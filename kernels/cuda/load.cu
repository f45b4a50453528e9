/* Moves weights to the GPU. Several threads each convert a piece into a pinned buffer of their own
 * and send it, so that reading, converting and the bus all stay busy. */
#include <algorithm>
#include <atomic>
#include <cstring>
#include <deque>
#include <map>
#include <sys/mman.h>
#include <thread>
#include <unistd.h>

#include "kernels/cuda/backend.cuh"
#include "kernels/cuda/rowwise/quantize.cuh"

constexpr size_t PIECE_BYTES = 4 << 20;
constexpr size_t WEIGHT_ALIGNMENT = 256;
constexpr int MAX_LOADERS = 12;

/* Consecutive rows of a weight as the GPU will hold it. */
struct piece {
    weight source;
    int first_row;
    rows_shape staged;
    size_t staged_pitch;
    size_t offset; /* in the arena */
    /* Where its scales go if the GPU is to round it to FP8, or else 0. */
    size_t scales_offset;
};

struct placement {
    size_t data;
    size_t scales;
};

struct upload {
    enum dtype type;
    gpu_info gpu;
    char *arena = nullptr;
    size_t n_bytes = 0;
    size_t readable_bytes = 0; /* with the slack that kernels may read past a weight */
    size_t staging_bytes = 0;
    std::vector<piece> pieces;
    std::deque<std::vector<float>> scales;    /* as fp8.cuh lays them out */
    std::map<const void *, placement> places; /* by a weight's first part */
    std::atomic<size_t> next_piece = 0;
    std::atomic<const char *> failure = nullptr;
};

static size_t take_rows(upload &u, size_t n_rows, size_t pitch) {
    size_t offset = u.n_bytes;
    u.n_bytes += round_up(n_rows * pitch, WEIGHT_ALIGNMENT);
    u.readable_bytes = std::max(u.readable_bytes, u.n_bytes + SLACK_ROWS * pitch);
    return offset;
}

static size_t pitch_of(const weight &w, enum dtype type) {
    return type == DTYPE_F8 ? fp8_row_bytes(w.n_columns) : w.n_columns * dtype_bytes(type);
}

static void add_pieces(upload &u, const weight &w, enum dtype staged_type, placement at) {
    const bool becomes_fp8 = w.format == WEIGHT_TO_FP8;
    const size_t staged_pitch = pitch_of(w, staged_type);
    const size_t pitch = becomes_fp8 ? pitch_of(w, DTYPE_F8) : staged_pitch;
    const int piece_rows = (int)round_up<size_t>(PIECE_BYTES / staged_pitch + 1, UNIT_ROWS);
    for (int first = 0; first < w.n_rows; first += piece_rows) {
        const int n_rows = std::min(piece_rows, w.n_rows - first);
        u.pieces.push_back({w,
                            first,
                            {staged_type, n_rows, w.n_columns},
                            staged_pitch,
                            at.data + first * pitch,
                            becomes_fp8 ? at.scales + first * sizeof(float) : 0});
        u.staging_bytes =
            std::max(u.staging_bytes, round_up(n_rows * staged_pitch, WEIGHT_ALIGNMENT));
    }
}

struct part_row {
    int part;
    int row;
};

/* Where a row of the loaded weight comes from. */
static part_row source_of(const weight &w, int row) {
    part_row at = {0, interleaves(w.pair_distance) ? original_row(row, w.pair_distance) : row};
    while (at.row >= w.parts[at.part].n_rows) {
        at.row -= w.parts[at.part++].n_rows;
    }
    return at;
}

static std::vector<float> spread_scales(const weight &w) {
    const int stride = scales_stride_of(w);
    const int rows_each = stride > 0 ? RUN_ROWS : 1;
    const int n_across = stride > 0 ? divide_up<int>(w.n_columns, FP8_BLOCK) : 1;
    std::vector<float> own[MAX_WEIGHT_PARTS];
    for (int i = 0; i < w.n_parts; i++) {
        const weight_scales &scales = w.parts[i].scales;
        own[i].resize((size_t)divide_up(w.parts[i].n_rows, scales.rows_each) * n_across);
        dtype_convert(own[i].data(), DTYPE_F32, scales.data, scales.type, own[i].size());
    }
    std::vector<float> spread((size_t)n_across * divide_up(w.n_rows, rows_each));
    for (int row = 0; row < w.n_rows; row += rows_each) {
        const part_row at = source_of(w, row);
        const float *from = &own[at.part][at.row / w.parts[at.part].scales.rows_each * n_across];
        for (int block = 0; block < n_across; block++) {
            spread[block * stride + row / rows_each] = from[block];
        }
    }
    return spread;
}

static size_t place_scales(upload &u, const weight &w) {
    if (w.format == WEIGHT_TO_FP8) {
        return take_rows(u, w.n_rows, sizeof(float));
    }
    const std::vector<float> &scales = u.scales.emplace_back(spread_scales(w));
    const int count = (int)scales.size();
    const size_t offset = take_rows(u, count, sizeof(float));
    add_pieces(u, {{{scales.data(), DTYPE_F32, count, {}}}, 1, count, 1, WEIGHT_PLAIN, 0},
               DTYPE_F32, {offset, 0});
    return offset;
}

/* A type that holds every part exactly. */
static enum dtype common_type(const weight &w) {
    const enum dtype first = w.parts[0].type;
    auto is_alike = [&](const weight_part &part) { return part.type == first; };
    return std::all_of(w.parts, w.parts + w.n_parts, is_alike) ? first : DTYPE_F32;
}

static void place_weight(upload &u, const weight &w) {
    if (w.n_parts == 0 || u.places.count(w.parts[0].data) > 0) {
        return;
    }
    const bool is_plain = w.format == WEIGHT_PLAIN;
    const placement at = {take_rows(u, w.n_rows, pitch_of(w, is_plain ? u.type : DTYPE_F8)),
                          is_plain ? 0 : place_scales(u, w)};
    u.places[w.parts[0].data] = at;
    add_pieces(u, w, is_plain ? u.type : common_type(w), at);
}

static size_t row_bytes_of(const weight &w, int part) {
    return w.n_columns * dtype_bytes(w.parts[part].type);
}

/* Maps a piece's pages with a call for each part, rather than a fault at a time. It is only advice.
 */
static void map_ahead([[maybe_unused]] const piece &p) {
#ifdef MADV_POPULATE_READ
    /* A gate and its up may be far apart in one part, so each side of a unit has its own range. */
    std::map<std::pair<int, int>, std::pair<int, int>> ranges;
    for (int row = 0; row < p.staged.n_rows; row += RUN_ROWS) {
        const part_row at = source_of(p.source, p.first_row + row);
        const int side = interleaves(p.source.pair_distance) ? row % UNIT_ROWS : 0;
        auto &range = ranges.try_emplace({at.part, side}, at.row, 0).first->second;
        range.second = std::min(at.row + RUN_ROWS, p.source.parts[at.part].n_rows);
    }
    for (const auto &[key, range] : ranges) {
        const size_t row_bytes = row_bytes_of(p.source, key.first);
        const char *from = (const char *)p.source.parts[key.first].data + range.first * row_bytes;
        const size_t lead = (uintptr_t)from % sysconf(_SC_PAGESIZE);
        madvise((void *)(from - lead), lead + (range.second - range.first) * row_bytes,
                MADV_POPULATE_READ);
    }
#endif
}

/* Converts as many rows at a time as follow one another on both sides. */
static void stage_piece(const piece &p, char *staging) {
    const weight &w = p.source;
    const size_t row_bytes = w.n_columns * dtype_bytes(p.staged.type);
    const int most_rows = row_bytes < p.staged_pitch     ? 1
                          : interleaves(w.pair_distance) ? RUN_ROWS
                                                         : p.staged.n_rows;
    for (int row = 0, count = 0; row < p.staged.n_rows; row += count) {
        const part_row at = source_of(w, p.first_row + row);
        const weight_part &part = w.parts[at.part];
        count = std::min({most_rows, part.n_rows - at.row, p.staged.n_rows - row});
        char *to = staging + row * p.staged_pitch;
        dtype_convert(to, p.staged.type,
                      (const char *)part.data + at.row * row_bytes_of(w, at.part), part.type,
                      (size_t)count * w.n_columns);
        memset(to + row_bytes, 0, p.staged_pitch - row_bytes);
    }
}

/* `scratch` is device memory, as large as the pinned `staging`. */
static void send_piece(const upload &u, queue &q, const piece &p, char *staging, char *scratch) {
    char *to = u.arena + p.offset;
    map_ahead(p);
    stage_piece(p, staging);
    q.check(cudaMemcpyAsync(p.scales_offset > 0 ? scratch : to, staging,
                            p.staged.n_rows * p.staged_pitch, cudaMemcpyHostToDevice, q.stream));
    if (p.scales_offset > 0) {
        quantize_weights(q, p.staged, scratch, to, (float *)(u.arena + p.scales_offset));
    }
    q.check(cudaStreamSynchronize(q.stream));
}

static void send_pieces(upload &u, char *staging, char *scratch) {
    queue q = {cudaStreamPerThread, u.gpu, nullptr};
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
    queue q = {cudaStreamPerThread, u.gpu, nullptr};
    char *staging = nullptr;
    char *scratch = nullptr;
    q.check(cudaMemsetAsync(u.arena, 0, u.readable_bytes, q.stream));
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
    weight loaded = {{{u.arena + at.data, u.type, w.n_rows, {}}},
                     1,
                     w.n_rows,
                     w.n_columns,
                     w.format,
                     w.pair_distance};
    if (w.format != WEIGHT_PLAIN) {
        const bool has_blocks = w.format == WEIGHT_FP8_BLOCKS;
        loaded.format = has_blocks ? WEIGHT_FP8_BLOCKS : WEIGHT_FP8_ROWS;
        loaded.parts[0].type = DTYPE_F8;
        loaded.parts[0].scales = {u.arena + at.scales, DTYPE_F32, has_blocks ? RUN_ROWS : 1};
    }
    return loaded;
}

bool cuda_load(device *base, weight *const *weights, int n_weights, struct error *error) {
    cuda_device &d = cuda_of(base);
    if (!cuda_reserve_gemms(d, weights, n_weights, error)) {
        return false;
    }
    upload u;
    u.type = d.activation_type;
    u.gpu = d.q.gpu;
    for (int i = 0; i < n_weights; i++) {
        place_weight(u, *weights[i]);
    }
    u.arena = (char *)d.calls->allocate(base, u.readable_bytes, error);
    if (u.arena == nullptr) {
        return error_prefix(error, "the weights do not fit");
    }
    if (const char *failure = send_all(u, d.n_threads)) {
        return error_set(error, "copying the weights to the GPU: %s", failure);
    }
    for (int i = 0; i < n_weights; i++) {
        weight &w = *weights[i];
        if (w.n_parts > 0) {
            w = as_loaded(u, w);
        }
    }
    return true;
}
