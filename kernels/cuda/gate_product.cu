/* One block a multiprocessor takes tiles of 128 rows by W outputs in turn. One thread has the copy
 * engine fill a ring with the rows and with W rows each of gate and up; two warpgroups multiply 64
 * rows each, and find a gate and its up in the same thread. Bound by reading the matrix up to about
 * 128 rows, and by the tensor cores beyond.
 *
 * Two blocks with neighbouring rows form a cluster where they can. One then fetches the gate and
 * the other the up, each for both, which spares L2 a third of its traffic. */
#include "kernels/cuda/gate_product.cuh"

#include <algorithm>

#include "kernels/cuda/row_math.cuh"
#include "kernels/cuda/team.cuh"
#include "kernels/cuda/tensor_map.cuh"
#include "kernels/cuda/wgmma.cuh"

constexpr int N_WARPGROUPS = 2;
constexpr int N_THREADS = (1 + N_WARPGROUPS) * WARPGROUP_THREADS;
constexpr int TILE_ROWS = 64 * N_WARPGROUPS;
constexpr int ROWS_BYTES = TILE_ROWS * PANEL_ROW_BYTES;
static_assert(GATE_ROW_ALIGNMENT == 2 * TILE_ROWS, "the rows of a pair of blocks");
constexpr int BAND_ROWS = 4096;
constexpr int RING_BYTES = 220 * 1024;
template <int W> constexpr int STAGE_BYTES = ROWS_BYTES + 2 * W *PANEL_ROW_BYTES;
template <int W> constexpr int N_STAGES = RING_BYTES / STAGE_BYTES<W>;

/* A team's tile has the rows of all its blocks. */
struct gate_plan {
    CUtensorMap matrix_map;
    CUtensorMap input_map;
    gate_problem problem;
    int n_down;
    int n_across;
    int band; /* this many tiles down are finished across the matrix first, and so stay in L2 */
};

#if HOPPER_CODE

template <int W> struct gate_ring {
    uint32_t stages;
    uint32_t barriers;
    unsigned count = 0;

    DEVICE uint32_t stage() const {
        return stages + count % N_STAGES<W> * STAGE_BYTES<W>;
    }

    DEVICE uint32_t full() const {
        return barriers + count % N_STAGES<W> * 2 * sizeof(uint64_t);
    }

    DEVICE uint32_t empty() const {
        return full() + sizeof(uint64_t);
    }

    DEVICE unsigned parity() const {
        return count / N_STAGES<W> % 2;
    }
};

/* Calls visit(first row, first output) for each of this block's tiles. The last one across stays
 * inside the matrix by overlapping the one before, and writes the same values again there. */
template <int W, class Visit> static DEVICE void each_tile(const gate_plan &p, Visit visit) {
    const int n_teams = gridDim.x / team::n_blocks();
    for (int tile = team::index(); tile < p.n_down * p.n_across; tile += n_teams) {
        int top = tile / (p.band * p.n_across) * p.band;
        int height = min(p.band, p.n_down - top);
        int within = tile - top * p.n_across;
        int down = (top + within % height) * team::n_blocks() + team::rank();
        visit(down * TILE_ROWS, min(within / height * W, max(0, p.problem.width - W)));
    }
}

template <int W> static DEVICE void copy_tiles(const gate_plan &p, gate_ring<W> ring) {
    const int n_panels = p.problem.n_inputs / PANEL_COLUMNS;
    const uint64_t policy = p.n_down == 1 ? evict_first() : evict_normally();
    auto copy_matrix = [&](const gate_ring<W> &at, int first_output, int panel) {
        barrier_expect(at.full(), STAGE_BYTES<W>);
        for (int half = team::rank(); half < 2; half += team::n_blocks()) {
            uint32_t to = at.stage() + ROWS_BYTES + half * W * PANEL_ROW_BYTES;
            int row = half * p.problem.width + first_output;
            if (team::n_blocks() == 1) {
                copy_box(to, p.matrix_map, row, panel, at.full(), policy);
            } else {
                copy_box_to_pair(to, p.matrix_map, row, panel, at.full(), policy);
            }
        }
    };
    const unsigned n_early = min(N_STAGES<W>, n_panels);
    each_tile<W>(p, [&](int first_row, int first_output) {
        if (ring.count == 0) {
            for (gate_ring<W> early = ring; early.count < n_early; early.count++) {
                copy_matrix(early, first_output, early.count);
            }
            prefetch_map(p.input_map);
            await_previous_kernel();
        }
        for (int panel = 0; panel < n_panels; panel++, ring.count++) {
            if (ring.count >= n_early) {
                barrier_wait(ring.empty(), ring.parity() ^ 1);
                copy_matrix(ring, first_output, panel);
            }
            copy_box(ring.stage(), p.input_map, first_row, panel, ring.full(), evict_normally());
        }
    });
}

/* Starts a stage's products. One wgmma is at most 256 wide. */
template <class T, int W>
static DEVICE void multiply_stage(float (&sums)[W / 4][4], uint32_t stage, int warpgroup) {
    const uint64_t rows = wgmma_tile<TILE_ROWS>(stage + warpgroup * 64 * PANEL_ROW_BYTES);
    const uint64_t matrix = wgmma_tile<2 * W>(stage + ROWS_BYTES);
    wgmma_begin();
#pragma unroll
    for (int chunk = 0; chunk < PANEL_CHUNKS; chunk += 2) {
        if constexpr (2 * W <= 256) {
            wgmma_shared<T, true, W / 4>(sums, rows + chunk, matrix + chunk);
        } else {
            wgmma_shared<T, true, W / 8>(sums, rows + chunk, matrix + chunk);
            wgmma_shared<T, true, W / 8>(sums + W / 8, rows + chunk,
                                         matrix + W * PANEL_CHUNKS + chunk);
        }
    }
    wgmma_commit();
}

/* Neighbouring lanes swap pairs, so that a quad writes 32 bytes in a run. */
template <class T, int W>
static DEVICE void store_gated(const gate_problem &problem, const float (&sums)[W / 4][4], int row,
                               int first_output) {
    const bool is_odd = threadIdx.x % 2 != 0;
    const int own_output = first_output + is_odd * 8 + threadIdx.x % 4 / 2 * 4;
#pragma unroll
    for (int half = 0; half < 2; half++, row += 8) {
        auto gated = [&](int j) {
            float2 gate = rounded<T>({sums[j][2 * half], sums[j][2 * half + 1]});
            float2 up = rounded<T>({sums[j + W / 8][2 * half], sums[j + W / 8][2 * half + 1]});
            return pack_pair<T>(silu_gate(gate.x, up.x), silu_gate(gate.y, up.y));
        };
        T *out = (T *)problem.out + (size_t)row * problem.width + own_output;
#pragma unroll
        for (int j = 0; j < W / 8; j += 2) {
            uint32_t low = gated(j);
            uint32_t high = gated(j + 1);
            uint32_t other = __shfl_xor_sync(ALL_LANES, is_odd ? low : high, 1);
            if (row < problem.n_rows && own_output + 8 * j < problem.width) {
                *(uint2 *)(out + 8 * j) = is_odd ? uint2{other, high} : uint2{low, other};
            }
        }
    }
}

template <class T, int W>
static DEVICE void multiply_tiles(const gate_plan &p, gate_ring<W> ring, int warpgroup) {
    const int n_panels = p.problem.n_inputs / PANEL_COLUMNS;
    const int thread = threadIdx.x % WARPGROUP_THREADS;
    const int own_row = 64 * warpgroup + thread / WARP_LANES * 16 + thread % WARP_LANES / 4;
    auto release = [&](uint32_t empty) {
        if (thread < team::n_blocks()) {
            barrier_arrive_in_block(empty, thread);
        }
    };
    await_previous_kernel();
    each_tile<W>(p, [&](int first_row, int first_output) {
        float sums[W / 4][4] = {};
        pin_registers(sums);
        uint32_t previous = 0;
        int panel = 0;
#pragma unroll 1
        do {
            barrier_wait(ring.full(), ring.parity());
            multiply_stage<T, W>(sums, ring.stage(), warpgroup);
            wgmma_wait<1>();
            if (panel > 0) {
                release(previous);
            }
            previous = ring.empty();
            ring.count++;
        } while (++panel < n_panels);
        wgmma_wait<0>();
        pin_registers(sums);
        release(previous);
        store_gated<T, W>(p.problem, sums, first_row + own_row, first_output);
    });
}

#endif

template <class T, int W>
static __global__ void __launch_bounds__(N_THREADS, 1)
    gate_kernel([[maybe_unused]] const __grid_constant__ gate_plan p) {
#if HOPPER_CODE
    __shared__ uint64_t barriers[2 * N_STAGES<W>];
    extern __shared__ __align__(128) char shared[];
    gate_ring<W> ring = {round_up<uint32_t>(shared_address(shared), SWIZZLE_ALIGNMENT),
                         shared_address(barriers)};
    if (threadIdx.x < N_STAGES<W>) {
        gate_ring<W> own = {ring.stages, ring.barriers, threadIdx.x};
        barrier_init(own.full(), 1);
        barrier_init(own.empty(), N_WARPGROUPS * team::n_blocks());
        fence_for_wgmma();
    }
    team::sync();
    let_next_kernel_start();
    const int warpgroup = __shfl_sync(ALL_LANES, (int)threadIdx.x / WARPGROUP_THREADS - 1, 0);
    /* A block ends only when the other has no more arrivals to make in it. */
    if (warpgroup < 0) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
        if (threadIdx.x == 0) {
            copy_tiles(p, ring);
        }
        __syncwarp();
        team::take_leave();
        team::await_all();
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
        multiply_tiles<T>(p, ring, warpgroup);
        team::take_leave();
        team::await_all();
    }
#endif
}

bool gate_product_suits(const card &card, const gate_problem &problem) {
    return card.runs_hopper_code && problem.n_inputs % PANEL_COLUMNS == 0;
}

template <class T, int W>
static void launch_gate(queue &q, const gate_problem &problem, int team_blocks, int n_down) {
    const int n_panels = problem.n_inputs / PANEL_COLUMNS;
    gate_plan p = {
        panel_map(q, problem.matrix, 2 * problem.width, n_panels, W, 1),
        panel_map(q, problem.in, n_down * team_blocks * TILE_ROWS, n_panels, TILE_ROWS, 1),
        problem,
        n_down,
        divide_up(problem.width, W),
        BAND_ROWS / TILE_ROWS / team_blocks};
    int n_teams = std::min(p.n_down * p.n_across, q.card.n_multiprocessors / team_blocks);
    launch(q, gate_kernel<T, W>,
           {dim3(n_teams * team_blocks), N_THREADS,
            N_STAGES<W> * STAGE_BYTES<W> + SWIZZLE_ALIGNMENT, team_blocks},
           p);
}

void gate_product(queue &q, const gate_problem &problem) {
    /* From this many tiles down, pairs repay the idle block that an odd count leaves. */
    constexpr int MANY_TILES = 16;
    const int n_tiles = divide_up(problem.n_rows, TILE_ROWS);
    const int team_blocks = n_tiles % 2 == 0 || n_tiles > MANY_TILES ? 2 : 1;
    const int n_down = divide_up(n_tiles, team_blocks);
    /* The busiest block's time: a round costs its outputs, and a little for its rows. */
    auto cost = [&](int w) {
        constexpr int ROUND_COST = 16;
        int n_teams = q.card.n_multiprocessors / team_blocks;
        return divide_up(n_down * divide_up(problem.width, w), n_teams) * (w + ROUND_COST);
    };
    const int best = std::min({cost(96), cost(128), cost(144)});
    with_16_bit_type(problem.type, [&](auto element) {
        using T = decltype(element);
        (cost(128) == best  ? launch_gate<T, 128>
         : cost(96) == best ? launch_gate<T, 96>
                            : launch_gate<T, 144>)(q, problem, team_blocks, n_down);
    });
}
