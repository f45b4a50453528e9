/* The tiles of tile_stream.cuh in 16 bits. A stage's products run while the next is awaited. */
#include "kernels/cuda/gemm/large_m.cuh"

#include "kernels/cuda/gemm/large_m_pipeline.cuh"

template <class T, int W> struct gate_tile {
    using ending = gate_problem;
    using ring_type = tile_ring<W, 0>;

#if HOPPER_CODE
    const tile_plan &p;
    const gate_problem &problem;
    const tile_place at;
    float sums[W / 4][4] = {};

    /* One wgmma is at most 256 wide. */
    DEVICE void start_stage(uint64_t rows, uint64_t matrix) {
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

    /* Neighbouring lanes swap pairs, so that a quad writes 32 bytes in a run. The widest ring has
     * no room for staged_rows. */
    DEVICE void store() const {
        const bool is_odd = threadIdx.x % 2 != 0;
        const int own_output = at.first_output + is_odd * 8 + threadIdx.x % 4 / 2 * 4;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int row = at.row() + 8 * half;
            T *to = (T *)problem.out + (size_t)row * problem.width + own_output;
            const int n_left = row < problem.n_rows ? problem.width - own_output : 0;
#pragma unroll
            for (int j = 0; j < W / 8; j += 2) {
                uint32_t low = gated_pair<T>(sums, j, half);
                uint32_t high = gated_pair<T>(sums, j + 1, half);
                uint32_t other = __shfl_xor_sync(ALL_LANES, is_odd ? low : high, 1);
                if (8 * j < n_left) {
                    *(uint2 *)(to + 8 * j) = is_odd ? uint2{other, high} : uint2{low, other};
                }
            }
        }
    }

    DEVICE void run(ring_type &ring) {
        pin_registers(sums);
        uint32_t previous = 0;
        int panel = 0;
#pragma unroll 1
        do {
            barrier_wait(ring.full(), ring.parity());
            start_stage(ring.rows(at.warpgroup), ring.matrix());
            wgmma_wait<1>();
            if (panel > 0) {
                release_stage(previous);
            }
            previous = ring.empty();
            ring.count++;
        } while (++panel < p.n_panels);
        wgmma_wait<0>();
        pin_registers(sums);
        release_stage(previous);
        store();
    }
#endif
};

bool gate_product_suits(const card &card, const gate_problem &problem) {
    return card.runs_hopper_code && problem.n_inputs % PANEL_COLUMNS == 0;
}

void gate_product(queue &q, const gate_problem &problem) {
    const tile_problem tiles = {problem.n_rows, 2 * problem.width, problem.n_inputs / PANEL_COLUMNS,
                                problem.matrix, problem.in,        true};
    /* From this many tiles down, pairs repay the idle block that an odd count leaves. */
    constexpr int MANY_TILES = 16;
    const int n_tiles = divide_up(problem.n_rows, TILE_ROWS);
    const int n_down = n_tiles % 2 == 0 || n_tiles > MANY_TILES ? 2 : 1;
    const tile_team team = {n_down, 1, q.card.n_multiprocessors / n_down};
    /* The busiest block's time: a round costs its outputs, and a little for its rows. */
    auto cost = [&](int w) {
        constexpr int ROUND_COST = 16;
        return count_rounds(tiles, w, team) * (w + ROUND_COST);
    };
    const int best = std::min({128, 96, 144}, [&](int a, int b) { return cost(a) < cost(b); });
    with_16_bit_type(problem.type, [&](auto element) {
        using T = decltype(element);
        (best == 128  ? launch_tiles<gate_tile<T, 128>>
         : best == 96 ? launch_tiles<gate_tile<T, 96>>
                      : launch_tiles<gate_tile<T, 144>>)(q, tiles, team, problem);
    });
}
