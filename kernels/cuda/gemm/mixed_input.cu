/* Chooses the mixed-input GEMM's tile, blocks and stages. No choice that depends on the row count
 * changes a bit of the result. */
#include "kernels/cuda/gemm/mixed_input.cuh"

#include <algorithm>

#include "kernels/cuda/ptx/barriers.cuh"
#include "kernels/cuda/ptx/tma.cuh"

static int tallest_tile(const gpu_info &gpu) {
    return gpu.runs_hopper_code ? 128 : 64;
}

int mixed_group_tile_rows(const gpu_info &gpu, float mean_rows) {
    return mean_rows <= 5 ? 8 : mean_rows <= 24 ? 32 : mean_rows <= 56 ? 64 : tallest_tile(gpu);
}

static int count_works(const mixed_operands &input, int tile_rows, int n_warpgroups) {
    const int n_tiles =
        input.groups.tiles != nullptr ? input.groups.max_tiles : divide_up(input.n_rows, tile_rows);
    return n_tiles * divide_up(input.shape.n_slabs, n_warpgroups);
}

/* What a stage holds for each block of K. */
static int count_block_bytes(const mixed_operands &input, int tile_rows, int n_warpgroups) {
    return tile_rows * BLOCK_COLUMNS * (int)dtype_bytes(input.type) +
           n_warpgroups * SLAB_UNITS * packed_block_bytes(input.shape.format);
}

static int count_other_bytes(int tile_rows, int n_warpgroups) {
    return SWIZZLE_ALIGNMENT + n_warpgroups * SLAB_UNITS * mixed_staged_rows(tile_rows) *
                                   MIXED_STAGING_PITCH * (int)sizeof(float);
}

/* The busiest SM's cycles for each block of K. Three things bound them: a lone warp's latency,
 * widening or the tensor cores, and the way from L2. */
static float estimate_cycles(const gpu_info &gpu, const mixed_operands &input, int tile_rows,
                             int n_warpgroups, int n_splits) {
    constexpr float LONE_CYCLES = 100;
    constexpr float WIDENING_CYCLES = 170;
    constexpr float ROW_CYCLES = 4;
    constexpr float SM_BYTES_A_CYCLE = 56; /* alone, and with all the others */
    constexpr float SHARED_BYTES_A_CYCLE = 32;
    const int n_works = n_splits * count_works(input, tile_rows, n_warpgroups);
    const float bytes_a_cycle =
        std::min(SM_BYTES_A_CYCLE, SHARED_BYTES_A_CYCLE * gpu.n_sms / std::min(n_works, gpu.n_sms));
    const float computing =
        LONE_CYCLES + n_warpgroups * std::max(WIDENING_CYCLES, ROW_CYCLES * tile_rows);
    return divide_up(n_works, gpu.n_sms) *
           std::max(computing, count_block_bytes(input, tile_rows, n_warpgroups) / bytes_a_cycle) /
           n_splits;
}

/* Whether K is summed in halves, at every row count: a matrix of few slabs leaves half of the SMs
 * idle, and each of the others is bound by widening. */
static bool has_halves(const gpu_info &gpu, const mixed_operands &input) {
    constexpr int MOST_SLABS = 64;
    constexpr int LEAST_BLOCKS = 32;
    return gpu.runs_hopper_code && input.groups.tiles == nullptr &&
           input.shape.n_slabs <= MOST_SLABS && input.shape.n_blocks >= LEAST_BLOCKS;
}

static void choose_tile(const gpu_info &gpu, mixed_plan &p) {
    const mixed_operands &input = p.input;
    float least = INFINITY;
    for (int rows : MIXED_TILE_ROWS) {
        const bool suits = input.groups.tiles != nullptr
                               ? rows == input.groups.tile_rows
                               : rows <= tallest_tile(gpu) && (rows == 8 || input.n_rows > 8);
        for (int n = 1; suits && n <= mixed_max_warpgroups(rows, gpu.runs_hopper_code); n++) {
            const int least_bytes =
                2 * round_up(count_block_bytes(input, rows, n), SWIZZLE_ALIGNMENT) +
                count_other_bytes(rows, n);
            const bool splits_k =
                p.second_half > 0 && n == 1 && count_works(input, rows, n) <= gpu.n_clusters[2];
            const float cycles = estimate_cycles(gpu, input, rows, n, splits_k ? 2 : 1);
            if (cycles < least && least_bytes + SWIZZLE_ALIGNMENT <= gpu.max_shared_bytes) {
                least = cycles;
                p.tile_rows = rows;
                p.n_warpgroups = n;
                p.splits_k = splits_k;
            }
        }
    }
    p.n_across = divide_up(input.shape.n_slabs, p.n_warpgroups);
}

/* A block that starts early goes to whichever SM has room, so it takes most of the shared memory,
 * or two would share an SM while others idle. With few rows it leaves enough for a row-wise kernel.
 */
static int choose_shared_bytes(const gpu_info &gpu, int tile_rows) {
    constexpr int SPARE_BYTES = 14 * 1024;
    return gpu.max_shared_bytes -
           (gpu.runs_hopper_code && tile_rows < 64 ? SPARE_BYTES : SWIZZLE_ALIGNMENT);
}

void gemm_mixed_input(queue &q, const mixed_operands &input, const gemm_epilogue &epilogue) {
    constexpr int MOST_STAGE_BLOCKS = 8;
    constexpr int WANTED_STAGES = 4;
    const gpu_info &gpu = q.gpu;
    const bool is_grouped = input.groups.tiles != nullptr;
    mixed_plan p = {};
    p.input = input;
    p.second_half = has_halves(gpu, input) ? input.shape.n_blocks / 2 : 0;
    choose_tile(gpu, p);
    const int n_splits = p.splits_k ? 2 : 1;
    const int n_works = count_works(input, p.tile_rows, p.n_warpgroups);
    const int n_rounds = divide_up(n_works, gpu.n_sms);
    const int block_bytes = count_block_bytes(input, p.tile_rows, p.n_warpgroups);
    const int other_bytes = count_other_bytes(p.tile_rows, p.n_warpgroups) +
                            (p.splits_k ? mixed_exchange_bytes(p.tile_rows) : 0);
    const int least_bytes = 2 * round_up(block_bytes, SWIZZLE_ALIGNMENT) + other_bytes;
    const int shared_bytes = std::max(choose_shared_bytes(gpu, p.tile_rows), least_bytes);
    /* A long stage spares barriers, and enough stages keep memory busy. */
    p.stage_blocks = std::clamp((shared_bytes - other_bytes) / WANTED_STAGES / block_bytes, 1,
                                std::min(MOST_STAGE_BLOCKS, input.shape.n_blocks));
    p.stage_bytes = round_up(p.stage_blocks * block_bytes, SWIZZLE_ALIGNMENT);
    p.n_stages = std::min((shared_bytes - other_bytes) / p.stage_bytes, MIXED_MAX_STAGES);
    if (gpu.runs_hopper_code) {
        const int n_readable = is_grouped ? input.n_rows + MIXED_SLACK_ROWS
                                          : round_up<int>(input.n_rows, ROW_ALIGNMENT);
        p.input_map = ragged_panel_map(q, input.in, n_readable, input.n_inputs, p.tile_rows);
    }
    /* A grouped GEMM may have far fewer tiles than it has room for. */
    const launch_shape shape = {
        dim3(is_grouped ? std::min(n_works, gpu.n_sms) : n_splits * divide_up(n_works, n_rounds)),
        (p.n_warpgroups * SLAB_UNITS + mixed_producer_warps(gpu.runs_hopper_code)) * WARP_LANES,
        shared_bytes, n_splits};
    if (!is_grouped && input.n_rows <= p.tile_rows) {
        const int slabs_bytes =
            p.n_warpgroups * SLAB_UNITS * packed_block_bytes(input.shape.format);
        p.pace = choose_pacing(gpu, shape.grid.x, p.n_stages, p.stage_blocks * slabs_bytes);
    }
    with_16_bit_type(input.type,
                     [&](auto element) { mixed_launch<decltype(element)>(q, p, epilogue, shape); });
}

constexpr int GATHER_THREADS = 256;

/* A block owns row blockIdx.y of a tile. Where no matrix is needed, each row is a tile. */
static __global__ void gather_inputs_kernel(const __grid_constant__ mixed_operands p,
                                            uint16_t *out) {
    await_previous_kernel();
    let_next_kernel_start();
    const int index = blockIdx.x;
    gemm_tile tile = {p.matrix, nullptr, index, 1, index};
    if (p.groups.tiles != nullptr && p.shape.has_order) {
        tile = index < *p.groups.n_tiles ? p.groups.tiles[index] : gemm_tile{};
    }
    if ((int)blockIdx.y >= tile.n_rows) {
        return;
    }
    const size_t row = tile.first_row + blockIdx.y;
    const size_t source =
        p.groups.sources != nullptr ? p.groups.sources[row] : tile.first_input + blockIdx.y;
    const uint16_t *in = (const uint16_t *)p.in + source * p.n_inputs;
    out += row * p.n_inputs;
    if (!p.shape.has_order) {
        for (int i = threadIdx.x; i < p.n_inputs / CHUNK_ELEMENTS; i += GATHER_THREADS) {
            ((uint4 *)out)[i] = ((const uint4 *)in)[i];
        }
        return;
    }
    const auto *order = (const int32_t *)((const char *)tile.matrix + p.shape.order_offset());
#pragma unroll 8
    for (int column = threadIdx.x; column < p.n_inputs; column += GATHER_THREADS) {
        out[column] = in[order[column]];
    }
}

void mixed_gather_inputs(queue &q, const mixed_operands &input, void *out) {
    const gemm_groups &groups = input.groups;
    const bool by_tiles = groups.tiles != nullptr && input.shape.has_order;
    launch(
        q, gather_inputs_kernel,
        {by_tiles ? dim3(groups.max_tiles, groups.tile_rows) : dim3(input.n_rows), GATHER_THREADS},
        input, out);
}
