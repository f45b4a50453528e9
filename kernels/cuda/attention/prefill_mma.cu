/* Prefill attention with mma.sync, as in FlashAttention-2, for GPUs other than Hopper. A block owns
 * 64 query rows and walks their keys tile by tile, loading V during Q K^T and the next K during P
 * V. Bound by shared-memory reads, since each warp reads the whole tile. */
#include "kernels/cuda/attention/prefill.cuh"

constexpr int N_THREADS = COPY_THREADS;
template <int D> constexpr int TILE_BYTES = TILE_KEYS *D * 2;

template <class T, int D, bool IS_FP8>
static __global__ void __launch_bounds__(N_THREADS)
    prefill_mma_kernel(const __grid_constant__ attention_problem p) {
    extern __shared__ __align__(128) char shared[];
    take_turn();
    if ((int)blockIdx.x >= *p.plan.n_prefill_items * p.heads.n_kv) {
        return;
    }
    const query_block block(p, blockIdx.x, MMA_BLOCK_ROWS);
    const uint32_t key_tile = shared_address(shared);
    const uint32_t value_tile = key_tile + TILE_BYTES<D>;
    const int own_row = threadIdx.x / WARP_LANES * 16 + threadIdx.x % WARP_LANES / QUAD_LANES;
    const float scale = score_scale(p);

    int2 pages = block.pages_of(p, block.first_tile);
    auto fill = [&](uint32_t to, int tile, bool is_value) {
        if constexpr (IS_FP8) {
            block.load_fp8_tile<D>(p, tile, pages, is_value).template store<T>(to);
        } else {
            block.copy_tile<T, D>(p, to, tile, pages, is_value);
            copies_commit();
        }
    };
    fill(key_tile, block.first_tile, false);
    uint32_t query[D / 16][4];
    load_query(query, 0, (const T *)p.query + block.offset_of(p, own_row), p.heads.size);
    load_query(query, 1, (const T *)p.query + block.offset_of(p, own_row + 8), p.heads.size);

    merged_segments<D, N_THREADS> merged = {(float4 *)(shared + 2 * TILE_BYTES<D>)+threadIdx.x};
    row_state states[2];
    float values[D / 8][4] = {};
    for (int tile = block.first_tile; tile <= block.last_tile; tile++) {
        if (tile > block.first_tile && starts_segment(tile)) {
            merged.add(values, states);
            states[0] = states[1] = {};
        }
        copies_wait<0>();
        __syncthreads();
        fill(value_tile, tile, true);
        pages = block.pages_of(p, tile + 1);
        float scores[TILE_FRAGMENTS][4];
        multiply_keys<T, TILE_KEYS>(scores, query, key_tile, 0);

        copies_wait<0>();
        __syncthreads();
        if (tile < block.last_tile) {
            fill(key_tile, tile + 1, false);
        }
        block.mask_tile(p, scores, tile, own_row, scale);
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
            multiply_values<T, TILE_KEYS>(values, weights[step], value_tile, step, 0);
        }
    }
    merged.template finish<T>(p, block, own_row, values, states);
}

void attention_prefill_mma(queue &q, const attention_problem &problem) {
    with_attention_shape(problem, [&](auto element, auto padded_size) {
        using T = decltype(element);
        constexpr int D = padded_size;
        int shared_bytes = 2 * TILE_BYTES<D> + merged_segments<D, N_THREADS>::SHARED_BYTES;
        launch(q,
               problem.cache.is_fp8 ? prefill_mma_kernel<T, D, true>
                                    : prefill_mma_kernel<T, D, false>,
               {dim3(max_query_blocks(problem, MMA_BLOCK_ROWS)), N_THREADS, shared_bytes}, problem);
    });
}
