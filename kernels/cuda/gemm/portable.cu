/* A block sums a square tile along all of K, a panel at a time, from a ring that cp.async fills.
 * As in few_rows, the matrix is mma.sync's A operand and the tokens are B's columns. The warps
 * stand two down the matrix by four across the tokens, and each has N units of 16 matrix rows by N
 * runs of eight tokens. */
#include "kernels/cuda/gemm/portable.cuh"

#include <cuda_fp8.h>

#include "kernels/cuda/gemm/epilogues.cuh"
#include "kernels/cuda/ptx/mma.cuh"

constexpr int WARPS_ACROSS = 4;
constexpr int N_THREADS = 2 * WARPS_ACROSS * WARP_LANES;
constexpr int PASS_ROWS = N_THREADS / PANEL_CHUNKS;
template <int N> constexpr int SIDE = PASS_ROWS *N;
template <int N> constexpr int PANEL_BYTES = SIDE<N> *PANEL_ROW_BYTES;
/* A stage is a panel of the matrix and then one of the inputs. */
template <int N> constexpr int STAGE_BYTES = 2 * PANEL_BYTES<N>;
template <int N> constexpr int N_STAGES = N == 4 ? 3 : 8 / N;

/* Past the array's edges it writes zeros. */
template <int N, class T>
static DEVICE void copy_panel(uint32_t to, const T *array, int n_rows, int n_columns, int first_row,
                              int panel) {
    const int chunk = threadIdx.x % PANEL_CHUNKS;
    const int column = panel * PANEL_COLUMNS + chunk * CHUNK_ELEMENTS;
#pragma unroll
    for (int pass = 0; pass < N; pass++) {
        int row = pass * PASS_ROWS + threadIdx.x / PANEL_CHUNKS;
        bool is_real = first_row + row < n_rows && column < n_columns;
        size_t at = is_real ? (size_t)(first_row + row) * n_columns + column : 0;
        copy_chunk(to + tile_offset<SIDE<N>>(row, chunk), array + at, is_real);
    }
}

template <int N, class T>
static DEVICE void widen_panel(char *to, const product_problem &p, int first_row, int panel) {
    const int chunk = threadIdx.x % PANEL_CHUNKS;
    const int column = panel * PANEL_COLUMNS + chunk * CHUNK_ELEMENTS;
    const fp8_scales &scales = p.matrix_scales;
#pragma unroll
    for (int pass = 0; pass < N; pass++) {
        int row = pass * PASS_ROWS + threadIdx.x / PANEL_CHUNKS;
        size_t output = min(first_row + row, p.n_outputs - 1);
        float scale = scales.data[scales.stride > 0
                                      ? column / FP8_BLOCK * scales.stride + output / SCALE_RUN_ROWS
                                      : output];
        uint2 bytes =
            *(const uint2 *)((const char *)p.matrix + output * fp8_row_bytes(p.n_inputs) + column);
        __nv_fp8_e4m3 narrow[CHUNK_ELEMENTS];
        memcpy(narrow, &bytes, sizeof bytes);
        floats<CHUNK_ELEMENTS> values;
#pragma unroll
        for (int i = 0; i < CHUNK_ELEMENTS; i++) {
            values.at[i] = __fmul_rn((float)narrow[i], scale);
        }
        store_floats((T *)(to + tile_offset<SIDE<N>>(row, chunk)), values);
    }
}

/* `row` and `token` are the warp's first in the tile. */
template <class T, int N>
static DEVICE void multiply_stage(float (&sums)[N][N][4], uint32_t stage, int row, int token) {
    const int lane = threadIdx.x % WARP_LANES;
#pragma unroll
    for (int chunk = 0; chunk < PANEL_CHUNKS; chunk += 4) {
        uint32_t tokens[N][4];
#pragma unroll
        for (int j = 0; j < N; j++) {
            load_fragments(tokens[j],
                           stage + PANEL_BYTES<N> +
                               tile_offset<SIDE<N>>(token + 8 * j + lane % 8, chunk + lane / 8));
        }
#pragma unroll
        for (int step = 0; step < 2; step++) {
#pragma unroll
            for (int i = 0; i < N; i++) {
                uint32_t weights[4];
                load_fragments(weights,
                               stage + tile_offset<SIDE<N>>(row + UNIT_ROWS * i + lane % 16,
                                                            chunk + 2 * step + lane / 16));
#pragma unroll
                for (int j = 0; j < N; j++) {
                    mma<T>(sums[i][j], weights, tokens[j][2 * step], tokens[j][2 * step + 1]);
                }
            }
        }
    }
}

/* `first_row` and `first_token` are the warp's first in the product. */
template <class T, int N>
static DEVICE void store_sums(const float (&sums)[N][N][4], const product_problem &p, int first_row,
                              int first_token) {
    const int lane = threadIdx.x % WARP_LANES;
    const store_ending<T> ending = {p.out, p.n_outputs};
#pragma unroll
    for (int i = 0; i < N; i++) {
#pragma unroll
        for (int j = 0; j < 2 * N; j++) {
            int row = first_row + UNIT_ROWS * i + lane / 4;
            int token = first_token + j / 2 * 8 + lane % 4 * 2 + j % 2;
            if (row < p.n_outputs && token < p.n_rows) {
                float2 pair = {sums[i][j / 2][j % 2], sums[i][j / 2][2 + j % 2]};
                ending.store(token, row, pair, ending.fetch(token, row));
            }
        }
    }
}

template <class T, int N>
static __global__ void __launch_bounds__(N_THREADS, 2) tiled_kernel(const product_problem p) {
    extern __shared__ __align__(128) char shared[];
    const int n_panels = divide_up(p.n_inputs, PANEL_COLUMNS);
    const int first_row = blockIdx.y * SIDE<N>;
    const int first_token = blockIdx.x * SIDE<N>;
    const int warp_row = threadIdx.x / WARP_LANES / WARPS_ACROSS * N * UNIT_ROWS;
    const int warp_token = threadIdx.x / WARP_LANES % WARPS_ACROSS * N * 8;
    auto stage_of = [&](int panel) {
        return shared_address(shared) + panel % N_STAGES<N> * STAGE_BYTES<N>;
    };
    auto copy_stage = [&](int panel) {
        if (panel < n_panels) {
            copy_panel<N>(stage_of(panel) + PANEL_BYTES<N>, (const T *)p.in, p.n_rows, p.n_inputs,
                          first_token, panel);
            if (p.matrix_scales.data != nullptr) {
                widen_panel<N, T>(shared + (stage_of(panel) - shared_address(shared)), p, first_row,
                                  panel);
            } else {
                copy_panel<N>(stage_of(panel), (const T *)p.matrix, p.n_outputs, p.n_inputs,
                              first_row, panel);
            }
        }
        copies_commit();
    };

    take_turn();
    for (int panel = 0; panel < N_STAGES<N> - 1; panel++) {
        copy_stage(panel);
    }
    float sums[N][N][4] = {};
    for (int panel = 0; panel < n_panels; panel++) {
        copies_wait<N_STAGES<N> - 2>();
        __syncthreads();
        copy_stage(panel + N_STAGES<N> - 1);
        multiply_stage<T>(sums, stage_of(panel), warp_row, warp_token);
    }
    store_sums<T>(sums, p, first_row + warp_row, first_token + warp_token);
}

template <class T, int N> static void launch_tiles(queue &q, const product_problem &p) {
    launch(q, tiled_kernel<T, N>,
           {dim3(divide_up(p.n_rows, SIDE<N>), divide_up(p.n_outputs, SIDE<N>)), N_THREADS,
            N_STAGES<N> * STAGE_BYTES<N>},
           p);
}

void tiled_product(queue &q, enum dtype type, const product_problem &problem) {
    auto fills_card = [&](int side) {
        int n_tiles = divide_up(problem.n_rows, side) * divide_up(problem.n_outputs, side);
        return problem.n_rows > side / 2 && n_tiles >= q.card.n_multiprocessors;
    };
    with_16_bit_type(type, [&](auto element) {
        using T = decltype(element);
        (fills_card(SIDE<4>)   ? launch_tiles<T, 4>
         : fills_card(SIDE<2>) ? launch_tiles<T, 2>
                               : launch_tiles<T, 1>)(q, problem);
    });
}
