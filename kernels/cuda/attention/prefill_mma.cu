/* Prefill attention with mma.sync, as in FlashAttention-2, for GPUs other than Hopper. A block owns
 * 64 query rows and walks their keys tile by tile, loading V during Q K^T and the next K during P
 * V. Bound by shared-memory reads, since each warp reads the whole tile. The sums of a wide head
 * would not fit in registers, so each slice of its values is a block of its own, which repeats Q
 * K^T. */
#include "kernels/cuda/attention/prefill.cuh"

constexpr int N_THREADS = COPY_THREADS;
template <int D> constexpr int TILE_BYTES = TILE_KEYS *D * 2;

/* Reads one half of the query's A operands from a head in global memory. */
template <int STEPS, class T>
static DEVICE void load_query(uint32_t (&query)[STEPS][4], int half, const T *head, int size) {
#pragma unroll
    for (int j = 0; j < 2 * STEPS; j++) {
        int column = 8 * j + threadIdx.x % 4 * 2;
        query[j / 2][j % 2 * 2 + half] = column < size ? *(const uint32_t *)(head + column) : 0;
    }
}

/* scores += Q K^T for the 8 * N keys from row `first_key` of a tile. */
template <class T, int N, int STEPS>
static DEVICE void multiply_keys(float (&scores)[N][4], const uint32_t (&query)[STEPS][4],
                                 uint32_t tile, int first_key) {
    unsigned lane = threadIdx.x % WARP_LANES;
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
        uint32_t from = tile + tile_offset<TILE_KEYS>(first_key + lane % 8 + lane / 16 * 8,
                                                      2 * step + lane / 8 % 2);
#pragma unroll
        for (int j = 0; j < N; j += 2) {
            uint32_t b[4];
            load_fragments(b, from + 8 * j * PANEL_ROW_BYTES);
            mma<T>(scores[j], query[step], b[0], b[1]);
            mma<T>(scores[j + 1], query[step], b[2], b[3]);
        }
    }
}

/* values += weights V for the 16 keys of `step`, and 8 * N columns from `first_chunk`. */
template <class T, int N>
static DEVICE void multiply_values(float (&values)[N][4], const uint32_t (&weights)[4],
                                   uint32_t tile, int step, int first_chunk) {
    unsigned lane = threadIdx.x % WARP_LANES;
#pragma unroll
    for (int j = 0; j < N; j += 2) {
        uint32_t from = tile + tile_offset<TILE_KEYS>(lane % 16, first_chunk + j + lane / 16);
        uint32_t b[4];
        load_fragments_transposed(b, from + 16 * step * PANEL_ROW_BYTES);
        mma<T>(values[j], weights, b[0], b[1]);
        mma<T>(values[j + 1], weights, b[2], b[3]);
    }
}

template <class T, class Head, bool IS_FP8>
static DEVICE void compute_block(const attention_problem &p, const query_block &block,
                                 int first_column, char *shared) {
    constexpr int D = Head::D;
    const uint32_t key_tile = shared_address(shared);
    const uint32_t value_tile = key_tile + TILE_BYTES<D>;
    const int own_row = threadIdx.x / WARP_LANES * 16 + threadIdx.x % WARP_LANES / QUAD_LANES;
    const float scale = score_scale(p);
    const tile_mask mask(p, block, own_row);

    tile_pages pages = block.pages_of(p, block.first_tile);
    auto fill = [&](uint32_t to, bool is_value, int column) {
        if constexpr (IS_FP8) {
            fp8_tile_share<D>(p, pages, is_value, column).template store<T>(to);
        } else {
            copy_tile<T, D, N_THREADS>(p, to, pages, is_value, column);
            copies_commit();
        }
    };
    uint32_t query[D / 16][4];
    auto fetch_query = [&](int column) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const T *head =
                (const T *)p.query + block.line_of(p, own_row + 8 * half) * p.heads.size;
            load_query(query, half, head + column, p.heads.size - column);
        }
    };
    fill(key_tile, false, 0);
    fetch_query(0);

    merged_segments<D> merged(shared + 2 * TILE_BYTES<D>, threadIdx.x / WARP_LANES);
    row_state states[2];
    float values[D / 8][4] = {};
    for (int tile = block.first_tile; tile <= block.last_tile; tile++) {
        if (tile > block.first_tile && starts_segment(tile)) {
            merged.add(values, states);
            states[0] = states[1] = {};
        }
        copies_wait<0>();
        __syncthreads();
        fill(value_tile, true, first_column);
        float scores[TILE_FRAGMENTS][4] = {};
#pragma unroll 1
        for (int column = D;; column += D) {
            multiply_keys<T>(scores, query, key_tile, 0);
            if (Head::SLICES == 1) {
                break;
            }
            fetch_query(column % Head::SIZE);
            if (column == Head::SIZE) {
                break;
            }
            __syncthreads();
            fill(key_tile, false, column);
            copies_wait<0>();
            __syncthreads();
        }
        pages = block.pages_of(p, tile + 1);

        copies_wait<0>();
        __syncthreads();
        if (tile < block.last_tile) {
            fill(key_tile, false, 0);
        }
        mask.apply(p, scores, tile);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            float factor =
                softmax_tile(scores, half, scale_after_mask(p.mask, scale), states[half]);
            scale_values(values, half, factor);
        }
        uint32_t weights[TILE_STEPS][4];
        pack_weights<T>(scores, weights);
#pragma unroll
        for (int step = 0; step < TILE_STEPS; step++) {
            multiply_values<T>(values, weights[step], value_tile, step, 0);
        }
    }
    merged.template finish<T>(p, block, own_row, first_column, values, states);
}

template <class T, class Head, bool IS_FP8>
static __global__ void __launch_bounds__(N_THREADS)
    prefill_mma_kernel(const __grid_constant__ attention_problem p) {
    extern __shared__ __align__(128) char shared[];
    take_turn();
    const int n_works = *p.plan.n_prefill_items * p.heads.n_kv * Head::SLICES;
    for (int index = blockIdx.x; index < n_works; index += gridDim.x) {
        compute_block<T, Head, IS_FP8>(p, query_block_at(p, index / Head::SLICES, MMA_BLOCK_ROWS),
                                       index % Head::SLICES * Head::D, shared);
        __syncthreads();
    }
}

void attention_prefill_mma(queue &q, const attention_problem &problem) {
    with_attention_shape(problem, [&](auto element, auto head) {
        using T = decltype(element);
        using Head = decltype(head);
        constexpr int D = Head::D;
        int shared_bytes =
            2 * TILE_BYTES<D> + N_THREADS / WARP_LANES * merged_segments<D>::WARP_BYTES;
        launch(q,
               problem.cache.is_fp8 ? prefill_mma_kernel<T, Head, true>
                                    : prefill_mma_kernel<T, Head, false>,
               {dim3(count_prefill_blocks(q, problem, MMA_BLOCK_ROWS) * Head::SLICES), N_THREADS,
                shared_bytes},
               problem);
    });
}
