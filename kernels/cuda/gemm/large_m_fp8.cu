/* A stage of tile_stream.cuh is one FP8_BLOCK of K. A warpgroup sums it apart, 128 outputs or fewer
 * at a time, and adds that part to its sums while the other warpgroup has the tensor cores. */
#include "kernels/cuda/gemm/large_m_fp8.cuh"

#include "kernels/cuda/gemm/large_m_pipeline.cuh"
#include "kernels/cuda/gemm/staged_rows.cuh"
#include "kernels/cuda/rowwise/fp8_math.cuh"

struct fp8_ending {
    staged_output out;
    bool is_half;
    bool is_gated;
    fp8_scales matrix_scales;
    fp8_scales input_scales;
};

template <int W, bool HAS_BLOCKS> struct fp8_tile {
    static constexpr int HALF_FRAGMENTS = W / 8;
    static constexpr int N_WAVES = 2 * W > 128 ? 2 : 1;
    static constexpr int WAVE_FRAGMENTS = 2 * HALF_FRAGMENTS / N_WAVES;
    /* Each warpgroup keeps room for a wave's results, and for the matrix's scales. */
    static constexpr int STAGED_BYTES = 2 / N_WAVES * staged_rows<W>::BYTES;
    static constexpr int SCALES_BYTES = 2 * W * sizeof(float);
    using ending = fp8_ending;
    using ring_type = tile_ring<W, N_WARPGROUPS *(STAGED_BYTES + SCALES_BYTES)>;

#if HOPPER_CODE
    const tile_plan &p;
    const fp8_ending &e;
    const tile_place at;
    float sums[2 * HALF_FRAGMENTS][4] = {};

    /* The matrix row at which a fragment's eight outputs start. */
    DEVICE int output_of(int j) const {
        return at.first_output + j / HALF_FRAGMENTS * p.distance + j % HALF_FRAGMENTS * 8;
    }

    DEVICE float2 input_scales(int block) const {
        const float *own = e.input_scales.data + block * e.input_scales.stride + at.row();
        return {own[0], own[8]};
    }

    DEVICE void add_part(const float (&part)[WAVE_FRAGMENTS][4], int wave, int block) {
        const float2 inputs = HAS_BLOCKS ? input_scales(block) : float2{};
        const float *scales = e.matrix_scales.data + block * e.matrix_scales.stride;
#pragma unroll
        for (int j = 0; j < WAVE_FRAGMENTS; j++) {
            const int own = wave * WAVE_FRAGMENTS + j;
            float scale = HAS_BLOCKS ? __ldg(scales + output_of(own) / SCALE_RUN_ROWS) : 0.0F;
#pragma unroll
            for (int i = 0; i < 4; i++) {
                float &sum = sums[own][i];
                sum = HAS_BLOCKS ? add_block(sum, part[j][i], scale, i < 2 ? inputs.x : inputs.y)
                                 : __fadd_rn(sum, part[j][i]);
            }
        }
    }

    struct stage {
        uint64_t rows;
        uint64_t matrix;
        uint32_t empty;
    };

    DEVICE stage await_stage(ring_type &ring) const {
        barrier_wait(ring.full(), ring.parity());
        stage found = {ring.rows(at.warpgroup), ring.matrix(), ring.empty()};
        ring.count++;
        return found;
    }

    /* The next stage is found while this one's last products run. */
    DEVICE void multiply(ring_type &ring) {
        float part[WAVE_FRAGMENTS][4] = {};
        stage next = await_stage(ring);
#pragma unroll 1
        for (int block = 0; block < p.n_panels; block++) {
            const stage now = next;
#pragma unroll
            for (int wave = 0; wave < N_WAVES; wave++) {
                const uint64_t matrix = now.matrix + wave * W * PANEL_CHUNKS;
                pin_registers(part);
                wgmma_begin();
                wgmma_fp8<false>(part, now.rows, matrix);
#pragma unroll
                for (int chunk = 2; chunk < PANEL_CHUNKS; chunk += 2) {
                    wgmma_fp8<true>(part, now.rows + chunk, matrix + chunk);
                }
                wgmma_commit();
                if (wave == N_WAVES - 1 && block + 1 < p.n_panels) {
                    next = await_stage(ring);
                }
                wgmma_wait<0>();
                pin_registers(part);
                if (wave == N_WAVES - 1) {
                    release_stage(now.empty);
                }
                add_part(part, wave, block);
            }
        }
    }

    static DEVICE bool sends() {
        return threadIdx.x % WARPGROUP_THREADS == 0;
    }

    DEVICE void sync() const {
        named_barrier_sync(1 + at.warpgroup, WARPGROUP_THREADS);
    }

    DEVICE void await_staging() const {
        if (sends()) {
            await_boxes_read();
        }
        sync();
    }

    DEVICE void scale_sums(const float2 *matrix_scales, float2 inputs) {
#pragma unroll
        for (int j = 0; j < 2 * HALF_FRAGMENTS; j++) {
            const float2 scales = matrix_scales[4 * j + threadIdx.x % 4];
#pragma unroll
            for (int i = 0; i < 4; i++) {
                sums[j][i] = scale_sum(sums[j][i], i % 2 == 0 ? scales.x : scales.y,
                                       i < 2 ? inputs.x : inputs.y);
            }
        }
    }

    template <class PairOf>
    DEVICE void store_half(uint32_t memory, int half, PairOf pair_of) const {
        const staged_rows<W> staged = {memory};
        staged.write(pair_of);
        sync();
        if (sends()) {
            staged.send(e.out, at.first_row, at.first_output + half * W);
        }
    }

    template <class T> DEVICE void store(uint32_t memory) const {
        if (e.is_gated) {
            store_half(memory, 0, [&](int j, int i) { return gated_pair<T>(sums, j, i); });
            return;
        }
#pragma unroll
        for (int half = 0; half < 2; half++) {
            if (half > 0 && N_WAVES > 1) {
                await_staging();
            }
            store_half(memory + half * staged_rows<W>::BYTES % STAGED_BYTES, half,
                       [&](int j, int i) {
                           const float *own = sums[half * HALF_FRAGMENTS + j];
                           return pack_pair<T>(own[2 * i], own[2 * i + 1]);
                       });
        }
    }

    /* The scales are fetched first, since behind the copies they take a microsecond to come. */
    DEVICE void run(ring_type &ring) {
        const int thread = threadIdx.x % WARPGROUP_THREADS;
        const bool fetches = !HAS_BLOCKS && thread < W;
        const float2 *from = (const float2 *)(e.matrix_scales.data + output_of(thread / 4));
        const float2 fetched = fetches ? from[thread % 4] : float2{};
        const float2 inputs = input_scales(0);
        multiply(ring);
        float2 *scales = (float2 *)__cvta_shared_to_generic(
            ring.kept() + N_WARPGROUPS * STAGED_BYTES + at.warpgroup * SCALES_BYTES);
        if (fetches) {
            scales[thread] = fetched;
        }
        await_staging();
        if constexpr (!HAS_BLOCKS) {
            scale_sums(scales, inputs);
        }
        const uint32_t memory = ring.kept() + at.warpgroup * STAGED_BYTES;
        if (e.is_half) {
            store<__half>(memory);
        } else {
            store<__nv_bfloat16>(memory);
        }
    }
#endif
};

template <int W>
static void launch_width(queue &q, const tile_problem &tiles, tile_team team,
                         const product_problem &problem, fp8_scales input_scales) {
    const int width = problem.n_outputs >> tiles.is_gated;
    const fp8_ending ending = {staged_rows<W>::describe(q, problem.out, problem.n_rows, width),
                               problem.out.type == DTYPE_F16, tiles.is_gated, problem.matrix_scales,
                               input_scales};
    if (problem.matrix_scales.stride > 0) {
        launch_tiles<fp8_tile<W, true>>(q, tiles, team, ending);
    } else {
        launch_tiles<fp8_tile<W, false>>(q, tiles, team, ending);
    }
}

struct tile_choice {
    int width;
    tile_team team;
};

/* A stage takes as long as the busiest block's products or as the whole card's copies from L2,
 * counted here in the time that each block takes to fetch one row. Clusters of four would fetch
 * less, but leave multiprocessors idle and gain nothing. */
static tile_choice choose_tiles(const card &card, const tile_problem &problem) {
    constexpr int ROUND_COST = 24;
    const int n_pairs = card.n_multiprocessors / 2;
    tile_choice best = {};
    int least_cost = INT32_MAX;
    for (int width : {128, 112, 96, 64, 32, 16}) {
        for (tile_team team : {tile_team{2, 1, n_pairs}, {1, 2, n_pairs}}) {
            int n_fetched = TILE_ROWS / team.across + 2 * width / team.down;
            int cost = std::max(count_rounds(problem, width, team) * (2 * width + ROUND_COST),
                                count_tiles(problem, width, team) * n_fetched / n_pairs);
            if (cost < least_cost) {
                least_cost = cost;
                best = {width, team};
            }
        }
    }
    return best;
}

void fp8_product(queue &q, const product_problem &problem, fp8_scales input_scales, bool is_gated) {
    const tile_problem tiles = {
        problem.n_rows, problem.n_outputs, fp8_row_bytes(problem.n_inputs) / PANEL_ROW_BYTES,
        problem.matrix, problem.in,        is_gated};
    const tile_choice best = choose_tiles(q.card, tiles);
    (best.width == 128   ? launch_width<128>
     : best.width == 112 ? launch_width<112>
     : best.width == 96  ? launch_width<96>
     : best.width == 64  ? launch_width<64>
     : best.width == 32  ? launch_width<32>
                         : launch_width<16>)(q, tiles, best.team, problem, input_scales);
}
