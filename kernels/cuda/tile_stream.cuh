/* What the wgmma products for many rows share. One block a multiprocessor takes tiles of 128 rows
 * by two halves of W matrix rows in turn. One thread has the copy engine fill a ring with them, and
 * two warpgroups multiply 64 rows each. Under a gate the halves are gate and up, which thus meet in
 * one thread. Bound by reading the matrix up to about 128 rows, and by the tensor cores beyond.
 *
 * Two blocks with neighbouring rows form a cluster where they can. Each then fetches one half for
 * both, which spares L2 a third of its traffic. */
#ifndef GANNET_KERNELS_CUDA_TILE_STREAM_CUH
#define GANNET_KERNELS_CUDA_TILE_STREAM_CUH

#include <algorithm>

#include "kernels/cuda/gate_product.cuh"
#include "kernels/cuda/product.cuh"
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

struct tile_problem {
    int n_rows;
    int n_outputs; /* the matrix's rows */
    int n_panels;
    const void *matrix;
    const void *in;
    bool is_gated;
};

/* A team's tile has the rows of all its blocks. */
struct tile_plan {
    CUtensorMap matrix_map;
    CUtensorMap input_map;
    int n_panels;
    int n_down;
    int n_across;
    int band;     /* this many tiles down are finished across the matrix first, and so stay in L2 */
    int step;     /* matrix rows from one tile's first half to the next's */
    int distance; /* and to its own second half */
    /* Under a gate, the last tile across stays inside the matrix by overlapping the one before, and
     * writes the same values again there. */
    int last_start;
};

#if HOPPER_CODE

/* A thread has this row and the one 8 below. */
struct tile_place {
    int warpgroup;
    int row;
    int first_output;
};

template <int W> struct tile_ring {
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

    DEVICE uint64_t rows(int warpgroup) const {
        return wgmma_tile<TILE_ROWS>(stage() + warpgroup * 64 * PANEL_ROW_BYTES);
    }

    DEVICE uint64_t matrix() const {
        return wgmma_tile<2 * W>(stage() + ROWS_BYTES);
    }

    DEVICE unsigned parity() const {
        return count / N_STAGES<W> % 2;
    }
};

/* Calls visit(first row, first output) for each of this block's tiles. */
template <class Visit> static DEVICE void each_tile(const tile_plan &p, Visit visit) {
    const int n_teams = gridDim.x / team::n_blocks();
    for (int tile = team::index(); tile < p.n_down * p.n_across; tile += n_teams) {
        int top = tile / (p.band * p.n_across) * p.band;
        int height = min(p.band, p.n_down - top);
        int within = tile - top * p.n_across;
        int down = (top + within % height) * team::n_blocks() + team::rank();
        visit(down * TILE_ROWS, min(within / height * p.step, p.last_start));
    }
}

template <int W> static DEVICE void copy_tiles(const tile_plan &p, tile_ring<W> ring) {
    const int n_panels = p.n_panels;
    const uint64_t policy = p.n_down == 1 ? evict_first() : evict_normally();
    auto copy_matrix = [&](const tile_ring<W> &at, int first_output, int panel) {
        barrier_expect(at.full(), STAGE_BYTES<W>);
        for (int half = team::rank(); half < 2; half += team::n_blocks()) {
            uint32_t to = at.stage() + ROWS_BYTES + half * W * PANEL_ROW_BYTES;
            int row = half * p.distance + first_output;
            if (team::n_blocks() == 1) {
                copy_box(to, p.matrix_map, row, panel, at.full(), policy);
            } else {
                copy_box_to_pair(to, p.matrix_map, row, panel, at.full(), policy);
            }
        }
    };
    const unsigned n_early = min(N_STAGES<W>, n_panels);
    each_tile(p, [&](int first_row, int first_output) {
        if (ring.count == 0) {
            for (tile_ring<W> early = ring; early.count < n_early; early.count++) {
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

DEVICE void release_stage(uint32_t empty) {
    const int thread = threadIdx.x % WARPGROUP_THREADS;
    if (thread < team::n_blocks()) {
        barrier_arrive_in_block(empty, thread);
    }
}

template <class T> DEVICE uint32_t add_pairs(uint32_t one, uint32_t other) {
    float2 a = unpack_pair<T>(one);
    float2 b = unpack_pair<T>(other);
    return pack_pair<T>(__fadd_rn(a.x, b.x), __fadd_rn(a.y, b.y));
}

/* Stores pair_of(fragment, half) for N fragments. Neighbouring lanes swap pairs, so that a quad
 * writes 32 bytes in a run. */
template <class T, int N, class PairOf>
DEVICE void store_pairs(const product_output &out, int n_rows, int width, tile_place at,
                        PairOf pair_of) {
    const bool is_odd = threadIdx.x % 2 != 0;
    const int own_output = at.first_output + is_odd * 8 + threadIdx.x % 4 / 2 * 4;
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const int row = at.row + 8 * half;
        T *to = (T *)out.data + (size_t)row * out.stride + own_output;
        const int n_left = row < n_rows ? width - own_output : 0;
        uint2 old[N / 2];
#pragma unroll
        for (int j = 0; j < N; j += 2) {
            old[j / 2] = out.adds && 8 * j < n_left ? *(const uint2 *)(to + 8 * j) : uint2{};
        }
#pragma unroll
        for (int j = 0; j < N; j += 2) {
            uint32_t low = pair_of(j, half);
            uint32_t high = pair_of(j + 1, half);
            uint32_t other = __shfl_xor_sync(ALL_LANES, is_odd ? low : high, 1);
            uint2 run = is_odd ? uint2{other, high} : uint2{low, other};
            if (out.adds) {
                run = {add_pairs<T>(run.x, old[j / 2].x), add_pairs<T>(run.y, old[j / 2].y)};
            }
            if (8 * j < n_left) {
                *(uint2 *)(to + 8 * j) = run;
            }
        }
    }
}

template <class T, int N>
DEVICE void store_gated(const float (&sums)[N][4], product_output out, int n_rows, int width,
                        tile_place at) {
    out.adds = false;
    store_pairs<T, N / 2>(out, n_rows, width, at, [&](int j, int half) {
        float2 gate = rounded<T>({sums[j][2 * half], sums[j][2 * half + 1]});
        float2 up = rounded<T>({sums[j + N / 2][2 * half], sums[j + N / 2][2 * half + 1]});
        return pack_pair<T>(silu_gate(gate.x, up.x), silu_gate(gate.y, up.y));
    });
}

template <int W, class Tile>
static DEVICE void multiply_tiles(const tile_plan &p, const typename Tile::ending &ending,
                                  tile_ring<W> ring, int warpgroup) {
    const int thread = threadIdx.x % WARPGROUP_THREADS;
    const int own_row = 64 * warpgroup + thread / WARP_LANES * 16 + thread % WARP_LANES / 4;
    await_previous_kernel();
    each_tile(p, [&](int first_row, int first_output) {
        Tile{p, ending, {warpgroup, first_row + own_row, first_output}}.run(ring);
    });
}

#endif

template <int W, class Tile>
static __global__ void __launch_bounds__(N_THREADS, 1)
    tile_kernel([[maybe_unused]] const __grid_constant__ tile_plan p,
                [[maybe_unused]] const __grid_constant__ typename Tile::ending ending) {
#if HOPPER_CODE
    __shared__ uint64_t barriers[2 * N_STAGES<W>];
    extern __shared__ __align__(128) char shared[];
    tile_ring<W> ring = {round_up<uint32_t>(shared_address(shared), SWIZZLE_ALIGNMENT),
                         shared_address(barriers)};
    if (threadIdx.x < N_STAGES<W>) {
        tile_ring<W> own = {ring.stages, ring.barriers, threadIdx.x};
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
        multiply_tiles<W, Tile>(p, ending, ring, warpgroup);
        team::take_leave();
        team::await_all();
    }
#endif
}

inline int count_team_blocks(int n_rows) {
    /* From this many tiles down, pairs repay the idle block that an odd count leaves. */
    constexpr int MANY_TILES = 16;
    const int n_tiles = divide_up(n_rows, TILE_ROWS);
    return n_tiles % 2 == 0 || n_tiles > MANY_TILES ? 2 : 1;
}

/* The first of the widths that gives the busiest block the least to do. A round costs its outputs,
 * and a little for its rows. */
inline int choose_tile_width(const card &card, const tile_problem &problem,
                             std::initializer_list<int> widths) {
    constexpr int ROUND_COST = 16;
    const int team_blocks = count_team_blocks(problem.n_rows);
    const int n_down = divide_up(problem.n_rows, TILE_ROWS * team_blocks);
    auto cost = [&](int w) {
        int n_tiles = n_down * divide_up(problem.n_outputs, 2 * w);
        return divide_up(n_tiles, card.n_multiprocessors / team_blocks) * (w + ROUND_COST);
    };
    return std::min(widths, [&](int a, int b) { return cost(a) < cost(b); });
}

template <int W, class Tile>
static void launch_tiles(queue &q, const tile_problem &problem, typename Tile::ending ending) {
    const int team_blocks = count_team_blocks(problem.n_rows);
    const int n_down = divide_up(problem.n_rows, TILE_ROWS * team_blocks);
    const int width = problem.n_outputs / 2;
    tile_plan p = {
        panel_map(q, problem.matrix, problem.n_outputs, problem.n_panels, W, 1),
        panel_map(q, problem.in, n_down * team_blocks * TILE_ROWS, problem.n_panels, TILE_ROWS, 1),
        problem.n_panels,
        n_down,
        divide_up(width, W),
        BAND_ROWS / TILE_ROWS / team_blocks,
        problem.is_gated ? W : 2 * W,
        problem.is_gated ? width : W,
        problem.is_gated ? std::max(0, width - W) : problem.n_outputs};
    int n_teams = std::min(p.n_down * p.n_across, q.card.n_multiprocessors / team_blocks);
    launch(q, tile_kernel<W, Tile>,
           {dim3(n_teams * team_blocks), N_THREADS,
            N_STAGES<W> * STAGE_BYTES<W> + SWIZZLE_ALIGNMENT, team_blocks},
           p, ending);
}

#endif
