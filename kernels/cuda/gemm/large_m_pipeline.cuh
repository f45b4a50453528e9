/* What the wgmma products for many rows share. One block a multiprocessor takes tiles of 128 rows
 * by two halves of W matrix rows in turn. Three threads have the copy engine fill a ring with them,
 * and two warpgroups multiply 64 rows each. Under a gate the halves are gate and up, which thus
 * meet in one thread. Bound by reading the matrix up to about 128 rows, and by the tensor cores
 * beyond.
 *
 * L2 limits it too, so two blocks with neighbouring tiles form a cluster, and each fetches half of
 * the operand that they share for both. */
#ifndef GANNET_KERNELS_CUDA_GEMM_LARGE_M_PIPELINE_CUH
#define GANNET_KERNELS_CUDA_GEMM_LARGE_M_PIPELINE_CUH

#include <algorithm>

#include "kernels/cuda/gemm/cublas.cuh"
#include "kernels/cuda/ptx/cluster.cuh"
#include "kernels/cuda/ptx/tma.cuh"
#include "kernels/cuda/ptx/wgmma.cuh"
#include "kernels/cuda/rowwise/row_math.cuh"

constexpr int N_WARPGROUPS = 2;
constexpr int N_THREADS = (1 + N_WARPGROUPS) * WARPGROUP_THREADS;
constexpr int TILE_ROWS = WARPGROUP_ROWS * N_WARPGROUPS;
constexpr int ROWS_BYTES = TILE_ROWS * PANEL_ROW_BYTES;
static_assert(TILE_ROW_ALIGNMENT == 2 * TILE_ROWS, "the rows of a pair of blocks");
constexpr int BAND_ROWS = 4096;
/* A block's 227 KB, but for the barriers and the alignment, which take 1 KB together. */
constexpr int BLOCK_BYTES = 226 * 1024;
constexpr int BARRIER_BYTES = 256;

struct tile_problem {
    int n_rows;
    int n_outputs; /* the matrix's rows */
    int n_panels;
    const void *matrix;
    const void *in;
    bool is_gated;
};

/* The blocks of a team, down the rows and across the matrix: 1 by 1, 2 by 1 or 1 by 2. */
struct tile_team {
    int down;
    int across;
    int n_teams; /* that the card holds at once */
};

/* A team's tile is those of all its blocks. */
struct tile_plan {
    CUtensorMap matrix_map;
    CUtensorMap input_map;
    tile_team team;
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

/* The ring takes the shared memory that the tile does not keep for its ending. */
template <int W, int KEPT_BYTES> struct tile_ring {
    static constexpr int HALF_ROWS = W;
    static constexpr int STAGE_BYTES = ROWS_BYTES + 2 * W * PANEL_ROW_BYTES;
    static constexpr int N_STAGES = (BLOCK_BYTES - KEPT_BYTES) / STAGE_BYTES;
    static constexpr int BYTES = N_STAGES * STAGE_BYTES + KEPT_BYTES;

    uint32_t stages;
    uint32_t barriers;
    unsigned count = 0;

#if HOPPER_CODE
    DEVICE uint32_t kept() const {
        return stages + N_STAGES * STAGE_BYTES;
    }

    DEVICE uint32_t stage() const {
        return stages + count % N_STAGES * STAGE_BYTES;
    }

    DEVICE uint32_t full() const {
        return barriers + count % N_STAGES * 2 * sizeof(uint64_t);
    }

    DEVICE uint32_t empty() const {
        return full() + sizeof(uint64_t);
    }

    DEVICE uint64_t rows(int warpgroup) const {
        return wgmma_tile<TILE_ROWS>(stage() + warpgroup * WARPGROUP_ROWS * PANEL_ROW_BYTES);
    }

    DEVICE uint64_t matrix() const {
        return wgmma_tile<2 * W>(stage() + ROWS_BYTES);
    }

    DEVICE unsigned parity() const {
        return count / N_STAGES % 2;
    }
#endif
};

#if HOPPER_CODE

struct tile_place {
    int warpgroup;
    int first_row; /* the warpgroup's */
    int first_output;

    /* A thread has this row and the one 8 below. */
    DEVICE int row() const {
        const int thread = threadIdx.x % WARPGROUP_THREADS;
        return first_row + thread / WARP_LANES * 16 + thread % WARP_LANES / 4;
    }
};

/* Calls visit(first row, first output) for each of this block's tiles. */
template <class Visit> static DEVICE void each_tile(const tile_plan &p, Visit visit) {
    const int n_teams = gridDim.x / team::n_blocks();
    for (int tile = team::index(); tile < p.n_down * p.n_across; tile += n_teams) {
        int top = tile / (p.band * p.n_across) * p.band;
        int height = min(p.band, p.n_down - top);
        int within = tile - top * p.n_across;
        int down = (top + within % height) * p.team.down + team::rank() % p.team.down;
        int across = within / height * p.team.across + team::rank() / p.team.down;
        visit(down * TILE_ROWS, min(across * p.step, p.last_start));
    }
}

/* Copies one box into every stage: rows of `map`, from row_of(first row, first output) on. */
template <class Ring, class RowOf>
static DEVICE void copy_boxes(const tile_plan &p, Ring &ring, const CUtensorMap &map, int offset,
                              bool is_shared, uint64_t policy, bool expects, RowOf row_of) {
    each_tile(p, [&](int first_row, int first_output) {
        const int row = row_of(first_row, first_output);
#pragma unroll 1
        for (int panel = 0; panel < p.n_panels; panel++, ring.count++) {
            barrier_wait(ring.empty(), ring.parity() ^ 1);
            if (expects) {
                barrier_expect(ring.full(), Ring::STAGE_BYTES);
            }
            if (is_shared) {
                copy_box_to_pair(ring.stage() + offset, map, row, panel, ring.full(), policy);
            } else {
                copy_box(ring.stage() + offset, map, row, panel, ring.full(), policy);
            }
        }
    });
}

/* Each box has a warp, since one thread cannot start three copies in the time of a narrow stage.
 * Only the rows wait for the kernel before. */
template <class Ring> static DEVICE void copy_tiles(const tile_plan &p, Ring ring, int warp) {
    if (warp == 0) {
        const int own_rows = team::rank() / p.team.down * TILE_ROWS / 2;
        prefetch_map(p.input_map);
        await_previous_kernel();
        copy_boxes(p, ring, p.input_map, own_rows * PANEL_ROW_BYTES, p.team.across > 1,
                   evict_normally(), true,
                   [&](int first_row, int) { return first_row + own_rows; });
        /* A block must last until its fellow has made its last arrival in it. */
        for (int stage = 0; stage < Ring::N_STAGES; stage++, ring.count++) {
            barrier_wait(ring.empty(), ring.parity() ^ 1);
        }
    } else if (warp <= 2 / p.team.down) {
        const int half = p.team.down > 1 ? team::rank() : warp - 1;
        copy_boxes(p, ring, p.matrix_map, ROWS_BYTES + half * Ring::HALF_ROWS * PANEL_ROW_BYTES,
                   p.team.down > 1, p.n_down == 1 ? evict_first() : evict_normally(), false,
                   [&](int, int first_output) { return first_output + half * p.distance; });
    }
}

DEVICE void release_stage(uint32_t empty) {
    const int thread = threadIdx.x % WARPGROUP_THREADS;
    if (thread < team::n_blocks()) {
        barrier_arrive_in_block(empty, thread);
    }
}

/* Fragment j of the first half, gated with its fellow in the second. */
template <class T, int N> DEVICE uint32_t gated_pair(const float (&sums)[N][4], int j, int half) {
    float2 gate = rounded<T>({sums[j][2 * half], sums[j][2 * half + 1]});
    float2 up = rounded<T>({sums[j + N / 2][2 * half], sums[j + N / 2][2 * half + 1]});
    return pack_pair<T>(silu_gate(gate.x, up.x), silu_gate(gate.y, up.y));
}

template <class Tile>
static DEVICE void multiply_tiles(const tile_plan &p, const typename Tile::ending &ending,
                                  typename Tile::ring_type ring, int warpgroup) {
    await_previous_kernel();
    each_tile(p, [&](int first_row, int first_output) {
        const tile_place at = {warpgroup, first_row + WARPGROUP_ROWS * warpgroup, first_output};
        Tile{p, ending, at}.run(ring);
    });
}

#endif

template <class Tile>
static __global__ void __launch_bounds__(N_THREADS, 1)
    tile_kernel([[maybe_unused]] const __grid_constant__ tile_plan p,
                [[maybe_unused]] const __grid_constant__ typename Tile::ending ending) {
#if HOPPER_CODE
    using Ring = typename Tile::ring_type;
    __shared__ uint64_t barriers[BARRIER_BYTES / sizeof(uint64_t)];
    static_assert(2 * Ring::N_STAGES * sizeof(uint64_t) <= BARRIER_BYTES);
    extern __shared__ __align__(BARRIER_BYTES) char shared[];
    /* The shuffles keep the compiler from working these out anew in every stage. */
    const uint32_t stages = round_up<uint32_t>(shared_address(shared), SWIZZLE_ALIGNMENT);
    Ring ring = {__shfl_sync(ALL_LANES, stages, 0),
                 __shfl_sync(ALL_LANES, shared_address(barriers), 0)};
    if (threadIdx.x < Ring::N_STAGES) {
        Ring own = {ring.stages, ring.barriers, threadIdx.x};
        barrier_init(own.full(), 1);
        barrier_init(own.empty(), N_WARPGROUPS * team::n_blocks());
        fence_for_wgmma();
        publish_barriers();
    }
    __syncthreads();
    team::announce();
    team::await_all();
    let_next_kernel_start();
    const int warpgroup = __shfl_sync(ALL_LANES, (int)threadIdx.x / WARPGROUP_THREADS - 1, 0);
    if (warpgroup < 0) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
        const int warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP_LANES, 0);
        if (threadIdx.x % WARP_LANES == 0) {
            copy_tiles(p, ring, warp);
        }
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
        multiply_tiles<Tile>(p, ending, ring, warpgroup);
        await_boxes_read();
    }
#endif
}

inline int count_tiles(const tile_problem &problem, int w, tile_team team) {
    return divide_up(problem.n_rows, TILE_ROWS * team.down) *
           divide_up(problem.n_outputs, 2 * w * team.across);
}

/* How many tiles of width `w` the busiest block takes. */
inline int count_rounds(const tile_problem &problem, int w, tile_team team) {
    return divide_up(count_tiles(problem, w, team), team.n_teams);
}

template <class Tile>
static void launch_tiles(queue &q, const tile_problem &problem, tile_team team,
                         typename Tile::ending ending) {
    using Ring = typename Tile::ring_type;
    constexpr int W = Ring::HALF_ROWS;
    const int team_blocks = team.down * team.across;
    const int n_down = divide_up(problem.n_rows, TILE_ROWS * team.down);
    const int width = problem.n_outputs / 2;
    tile_plan p = {panel_map(q, problem.matrix, problem.n_outputs, problem.n_panels, W, 1),
                   panel_map(q, problem.in, n_down * team.down * TILE_ROWS, problem.n_panels,
                             TILE_ROWS / team.across, 1),
                   team,
                   problem.n_panels,
                   n_down,
                   divide_up(width, W * team.across),
                   BAND_ROWS / TILE_ROWS / team.down,
                   problem.is_gated ? W : 2 * W,
                   problem.is_gated ? width : W,
                   problem.is_gated ? std::max(0, width - W) : problem.n_outputs};
    int n_teams = std::min(p.n_down * p.n_across, team.n_teams);
    launch(q, tile_kernel<Tile>,
           {dim3(n_teams * team_blocks), N_THREADS, Ring::BYTES + SWIZZLE_ALIGNMENT - BARRIER_BYTES,
            team_blocks},
           p, ending);
}

#endif
