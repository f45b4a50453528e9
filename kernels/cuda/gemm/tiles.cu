/* On Hopper a cost model ranks the tiles. Its constants are fitted to timings of every tile on an
 * H100 and an H200, which `make bench-gemm BENCH_ARGS=--tiles` prints. */
#include "kernels/cuda/gemm/tiles.cuh"

#include <algorithm>

#include "kernels/cuda/ptx/barriers.cuh"

static int count_panels(const gemm_operands &input) {
    return input.is_fp8() ? divide_up<int>(input.n_inputs, FP8_BLOCK)
                          : input.n_inputs / PANEL_COLUMNS;
}

/* Of the input, in a stage. */
static int count_staged_rows(const gemm_operands &input, int n_warpgroups) {
    return std::min(n_warpgroups * WARPGROUP_ROWS, round_up(input.n_rows, 8));
}

/* Four things bound the time of a panel, and overlap all but perfectly: the tensor cores, the
 * busiest SM's shared memory, what L2 gives all the SMs, and the weights' way from memory. */
static float estimate_microseconds(const gpu_info &gpu, const gemm_operands &input,
                                   const large_m_tile &tile) {
    constexpr float MMA_US = 1.34e-3F; /* these two for each output of a warpgroup */
    constexpr float EPILOGUE_US = 2.33e-3F;
    constexpr float MMA_OVERHEAD_OUTPUTS = 5;
    constexpr float FP8_OVERHEAD_OUTPUTS = 34;
    constexpr float SHARED_WRITE_US = 4.70e-4F; /* these four for each row of 128 bytes */
    constexpr float SHARED_READ_US = 2.24e-4F;
    constexpr float L2_US = 1.79e-5F;
    constexpr float MEMORY_US = 3.30e-5F;
    /* The blocks of a cluster wait for one another. By its size: */
    constexpr float LOCKSTEP[] = {0, 1, 1, 1.03F, 1.06F, 0, 0, 0, 1.18F};
    constexpr int FEW_STAGES = 3;
    constexpr float FEW_STAGES_FACTOR = 1.1F;
    /* If half of the SMs are free, the next kernel starts on those, and with so few panels has
     * fetched most of its weights by the time that this one ends. */
    constexpr int FEW_PANELS = 20;
    constexpr float CROWDED_US = 0.86F;

    const int cluster_blocks = tile.down * tile.across;
    const int n_tiles = divide_up(input.n_rows, tile.n_warpgroups * WARPGROUP_ROWS * tile.down) *
                        divide_up(input.n_outputs, tile.width * tile.across);
    const float n_rounds = divide_up(n_tiles, gpu.n_clusters[cluster_blocks]);
    const float rows = count_staged_rows(input, tile.n_warpgroups);
    /* In FP8 a lone warpgroup that takes a panel at a time hides none of its additions. */
    const bool adds_in_turn =
        input.is_fp8() && tile.n_warpgroups == 1 && tile.width > LARGE_M_PAIRED_WIDTH_FP8;
    const float outputs = tile.n_warpgroups * (tile.width + MMA_OVERHEAD_OUTPUTS) +
                          (input.is_fp8() ? FP8_OVERHEAD_OUTPUTS : 0) +
                          (adds_in_turn ? tile.width / 2 : 0);
    const float shared_us = (rows + tile.width) * SHARED_WRITE_US +
                            tile.n_warpgroups * (WARPGROUP_ROWS + tile.width) * SHARED_READ_US;
    float sum = 0;
    for (float bound :
         {n_rounds * outputs * MMA_US * LOCKSTEP[cluster_blocks], n_rounds * shared_us,
          n_tiles * (rows * tile.down + tile.width * tile.across) * L2_US,
          input.n_outputs * MEMORY_US}) {
        sum += bound * bound * bound * bound;
    }
    const bool is_crowded =
        count_panels(input) <= FEW_PANELS && 2 * n_tiles * cluster_blocks > gpu.n_sms;
    const bool starves = lay_out_large_m(gpu, input, tile).most_stages <= FEW_STAGES;
    return count_panels(input) * sqrtf(sqrtf(sum)) * (starves ? FEW_STAGES_FACTOR : 1) +
           n_rounds * tile.n_warpgroups * tile.width * EPILOGUE_US + (is_crowded ? CROWDED_US : 0);
}

static bool is_wide(const gemm_operands &input, int width) {
    return width > (input.is_fp8() ? LARGE_M_NARROW_WIDTH_FP8 : LARGE_M_NARROW_WIDTH);
}

/* A stage of a small tile holds several panels, so that its barriers cost less for each byte. */
static int choose_stage_panels(const gemm_operands &input, int n_warpgroups, int width) {
    constexpr int MOST_STAGE_ROWS = 384;
    const int least = input.is_fp8() && width <= LARGE_M_PAIRED_WIDTH_FP8 ? 2 : 1;
    int n_panels = is_wide(input, width) ? 1 : 4;
    while (n_panels > least &&
           (count_panels(input) % n_panels != 0 ||
            n_panels * (count_staged_rows(input, n_warpgroups) + width) > MOST_STAGE_ROWS)) {
        n_panels /= 2;
    }
    return n_panels;
}

large_m_memory lay_out_large_m(const gpu_info &gpu, const gemm_operands &input,
                               const large_m_tile &tile) {
    /* What a narrow tile leaves, if it can, so that a row-wise kernel after it can be launched and
     * waiting. The prefetches' bytes come out of that first. */
    constexpr int FREE_BYTES = 8 * 1024;
    const int tile_rows = tile.n_warpgroups * WARPGROUP_ROWS;
    const int prefetch_bytes = input.matrix_scales.stride > 0
                                   ? tile.n_warpgroups * WARPGROUP_THREADS *
                                         large_m_scale_prefetches(tile.width) * (int)sizeof(float2)
                                   : 0;
    large_m_memory m = {};
    m.staged_rows = count_staged_rows(input, tile.n_warpgroups);
    m.stage_bytes = tile.stage_panels * (m.staged_rows + tile.width) * PANEL_ROW_BYTES;
    m.staging_bytes =
        std::max(tile_rows * large_m_slice_width(tile.width) * (int)dtype_bytes(input.type),
                 (tile_rows - m.staged_rows) * PANEL_ROW_BYTES);
    m.other_bytes = m.staging_bytes + prefetch_bytes + SWIZZLE_ALIGNMENT - LARGE_M_BARRIER_BYTES;
    m.least_stages = std::max({3, tile.down, tile.across});
    const int room = gpu.max_shared_bytes - LARGE_M_BARRIER_BYTES - m.other_bytes;
    const int free_bytes = is_wide(input, tile.width) ? 0 : FREE_BYTES - prefetch_bytes;
    m.most_stages = std::min({std::max((room - free_bytes) / m.stage_bytes, m.least_stages),
                              room / m.stage_bytes, LARGE_M_MAX_STAGES});
    return m;
}

/* Three warpgroups, or three blocks down, win where pairs would pad the rows by 64 more: at 129 to
 * 192 rows, and in 16 bits at 513 to 576. */
static bool suits_threes(const gemm_operands &input) {
    const int n_tiles = divide_up(input.n_rows, WARPGROUP_ROWS);
    return n_tiles == 3 || (n_tiles == 9 && !input.is_fp8());
}

static bool can_run(const gpu_info &gpu, const gemm_operands &input, const large_m_tile &tile) {
    const int cluster_blocks = tile.down * tile.across;
    const int cluster_rows = tile.n_warpgroups * WARPGROUP_ROWS * tile.down;
    const large_m_memory memory = lay_out_large_m(gpu, input, tile);
    return memory.most_stages >= memory.least_stages &&
           (cluster_rows == WARPGROUP_ROWS || input.n_rows > cluster_rows / 2) &&
           cluster_blocks <= MAX_PORTABLE_CLUSTER_BLOCKS && gpu.n_clusters[cluster_blocks] > 0 &&
           tile.across * tile.width <= SLACK_ROWS && (tile.down != 3 || tile.across == 1) &&
           (suits_threes(input) || (tile.n_warpgroups != 3 && tile.down != 3)) &&
           (tile.n_warpgroups == 2 || !is_wide(input, tile.width));
}

template <int... WIDTHS, class Visit>
static void each_tile(const gpu_info &gpu, const gemm_operands &input, width_list<WIDTHS...>,
                      Visit visit) {
    for (int n_warpgroups : {1, 2, 3}) {
        for (int width : {WIDTHS...}) {
            const int stage_panels = choose_stage_panels(input, n_warpgroups, width);
            for (int shape = 0; shape < 12; shape++) {
                const large_m_tile tile = {n_warpgroups, width, 4 - shape / 3, 1 << shape % 3,
                                           stage_panels};
                if (can_run(gpu, input, tile)) {
                    visit(costed_tile{tile, estimate_microseconds(gpu, input, tile)});
                }
            }
        }
    }
}

std::vector<costed_tile> list_large_m_tiles(const gpu_info &gpu, const gemm_operands &input) {
    std::vector<costed_tile> tiles;
    auto add = [&](const costed_tile &tile) { tiles.push_back(tile); };
    if (input.is_fp8()) {
        each_tile(gpu, input, large_m_widths_fp8{}, add);
    } else {
        each_tile(gpu, input, large_m_widths{}, add);
    }
    return tiles;
}

large_m_tile choose_large_m_tile(const gpu_info &gpu, const gemm_operands &input) {
    const std::vector<costed_tile> tiles = list_large_m_tiles(gpu, input);
    auto is_cheaper = [](const costed_tile &a, const costed_tile &b) {
        return a.microseconds < b.microseconds;
    };
    return std::min_element(tiles.begin(), tiles.end(), is_cheaper)->tile;
}

/* The largest that the rows more than half fill, and that still gives most SMs a block. */
portable_tile choose_portable_tile(const gpu_info &gpu, const gemm_operands &input) {
    auto suits = [&](int outputs, int rows) {
        const int n_tiles = divide_up(input.n_rows, rows) * divide_up(input.n_outputs, outputs);
        return input.n_rows > rows / 2 && 4 * n_tiles >= 3 * gpu.n_sms;
    };
    if (input.format == WEIGHT_PLAIN && gpu.max_shared_bytes >= PORTABLE_LARGEST_BYTES &&
        suits(256, 128)) {
        return PORTABLE_256_BY_128;
    }
    return suits(128, 128)    ? PORTABLE_128_BY_128
           : suits(64, 64)    ? PORTABLE_64_BY_64
           : input.n_rows > 8 ? PORTABLE_32_BY_32
                              : PORTABLE_32_BY_8;
}
