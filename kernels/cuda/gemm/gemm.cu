/* Chooses a GEMM's kernel and tile from the GPU, the weight's format and shape, and the row count.
 * No choice changes a bit of the result. */
#include "kernels/cuda/gemm/gemm.cuh"

#include <algorithm>

#include "kernels/cuda/gemm/kernels.cuh"
#include "kernels/cuda/ptx/barriers.cuh"
#include "kernels/cuda/rowwise/quantize.cuh"

enum gemm_kernel {
    KERNEL_SMALL_M,
    KERNEL_LARGE_M,
    KERNEL_PORTABLE,
};

/* What happens to the input first. */
enum gemm_prologue {
    PROLOGUE_NONE,
    PROLOGUE_FUSED,    /* each block norms or rounds it for itself */
    PROLOGUE_NORM,     /* a kernel writes it to the scratch memory */
    PROLOGUE_QUANTIZE, /* likewise in FP8, with the scales after it */
};

struct gemm_plan {
    gemm_kernel kernel;
    gemm_prologue prologue;
    bool multiplies_fp8;
    int row_bytes; /* of the input as the kernel reads it */
    int padded_rows;
    size_t scratch_bytes;
};

static gemm_plan choose_plan(const gpu_info &gpu, const gemm_problem &problem) {
    constexpr int MAX_FUSED_BYTES = 32 * 1024;
    const weight &matrix = *problem.matrix;
    gemm_plan plan = {};
    plan.multiplies_fp8 = gpu.runs_hopper_code && matrix.format != WEIGHT_PLAIN;
    plan.row_bytes = plan.multiplies_fp8 ? fp8_row_bytes(matrix.n_columns)
                                         : matrix.n_columns * (int)dtype_bytes(problem.type);
    plan.padded_rows = round_up<int>(problem.n_rows, ROW_ALIGNMENT);

    /* Each small-M block reads all the inputs, which L2 cannot keep up for long if its share of the
     * matrix is smaller than they are. */
    const bool is_flat = !plan.multiplies_fp8 && matrix.n_columns > 2 * matrix.n_rows;
    if (!gpu.runs_hopper_code || plan.row_bytes % PANEL_ROW_BYTES != 0) {
        plan.kernel = KERNEL_PORTABLE;
    } else {
        plan.kernel = problem.n_rows <= SMALL_M_ROWS >> is_flat ? KERNEL_SMALL_M : KERNEL_LARGE_M;
    }

    const size_t input_bytes = (size_t)plan.padded_rows * plan.row_bytes;
    if (plan.multiplies_fp8) {
        plan.prologue = PROLOGUE_QUANTIZE;
        plan.scratch_bytes = input_bytes + input_bytes / FP8_BLOCK * sizeof(float);
    } else if (problem.norm.scale != nullptr) {
        plan.prologue = PROLOGUE_NORM;
        plan.scratch_bytes = input_bytes;
    }
    if (plan.prologue != PROLOGUE_NONE && plan.kernel == KERNEL_SMALL_M &&
        problem.n_rows <= SMALL_M_FUSED_ROWS && matrix.format != WEIGHT_FP8_BLOCKS &&
        problem.n_rows * plan.row_bytes <= MAX_FUSED_BYTES) {
        plan.prologue = PROLOGUE_FUSED;
    }
    return plan;
}

// TILES
template <int... WIDTHS>
static large_m_tile choose_large_m_tile(const gpu_info &gpu, const gemm_operands &input,
                                        int row_bytes, width_list<WIDTHS...>, int narrow_width) {
    const int n_panels = row_bytes / PANEL_ROW_BYTES;
    large_m_tile best = {};
    float least_cost = INFINITY;
    for (int n_warpgroups : {2, 1}) {
        for (int width : {WIDTHS...}) {
            for (int down : {2, 1}) {
                const int rows = n_warpgroups * WARPGROUP_ROWS;
                const int across = 3 - down;
                if ((width > narrow_width && n_warpgroups == 1) ||
                    input.n_rows <= rows * down / 2 - 32 * (rows * down == 64)) {
                    continue;
                }
                const int n_tiles = divide_up(input.n_rows, rows * down) *
                                    divide_up(input.n_outputs, width * across);
                const float cost = divide_up(n_tiles, gpu.n_sms / 2) *
                                   std::max(rows * width / 32.0F + 30, 2.5F * (rows + width));
                if (cost < least_cost) {
                    least_cost = cost;
                    best = {n_warpgroups,
                            width,
                            down,
                            across,
                            rows + width <= 192 && width <= narrow_width && n_panels % 2 == 0 ? 2
                                                                                              : 1,
                            gpu.max_shared_bytes,
                            2048};
                }
            }
        }
    }
    return best;
}

/* The largest that the rows half fill and that still gives most SMs a block. */
static portable_tile choose_portable_tile(const gpu_info &gpu, const gemm_operands &input) {
    auto suits = [&](int side) {
        int n_tiles = divide_up(input.n_rows, side) * divide_up(input.n_outputs, side);
        return input.n_rows > side / 2 && 4 * n_tiles >= 3 * gpu.n_sms;
    };
    return suits(128)         ? PORTABLE_128_BY_128
           : suits(64)        ? PORTABLE_64_BY_64
           : input.n_rows > 8 ? PORTABLE_32_BY_32
                              : PORTABLE_16_BY_8;
}

bool gemm_fuses_qkv(const qkv_problem &problem) {
    const int n_pairs = problem.rope.n_pairs;
    return problem.is_interleaved && !problem.cache.is_fp8 && problem.query_scale == nullptr &&
           (n_pairs == 0 || n_pairs == problem.heads.size / 2);
}

size_t gemm_scratch_bytes(const gpu_info &gpu, const gemm_problem &problem) {
    return choose_plan(gpu, problem).scratch_bytes;
}

static gemm_operands run_prologue(queue &q, const gemm_problem &problem, const gemm_plan &plan,
                                  void *scratch) {
    const weight &matrix = *problem.matrix;
    const rows_shape shape = {problem.type, problem.n_rows, matrix.n_columns};
    gemm_operands input = {};
    input.type = problem.type;
    input.n_rows = problem.n_rows;
    input.n_outputs = matrix.n_rows;
    input.n_inputs = matrix.n_columns;
    input.matrix = matrix.parts[0].data;
    input.matrix_scales = {(const float *)matrix.parts[0].scales.data, scales_stride_of(matrix)};
    input.in = problem.in;
    if (plan.prologue == PROLOGUE_FUSED) {
        input.is_fused = true;
        input.norm = problem.norm;
        input.picks = problem.picks;
    } else if (plan.prologue == PROLOGUE_NORM) {
        input.in = scratch;
        rows_norm(q, shape, problem.norm, problem.picks, problem.in, scratch);
    } else if (plan.prologue == PROLOGUE_QUANTIZE) {
        float *scales = (float *)((char *)scratch + (size_t)plan.padded_rows * plan.row_bytes);
        input.in = scratch;
        input.input_scales = {scales, matrix.format == WEIGHT_FP8_BLOCKS ? plan.padded_rows : 0};
        quantize_inputs(q, shape, problem.norm, problem.in, scratch, scales,
                        input.input_scales.stride);
    }
    return input;
}

void gemm_run(queue &q, const gemm_problem &problem, void *scratch) {
    const gemm_plan plan = choose_plan(q.gpu, problem);
    const gemm_operands input = run_prologue(q, problem, plan, scratch);
    if (plan.kernel == KERNEL_PORTABLE) {
        gemm_portable(q, input, problem.epilogue, choose_portable_tile(q.gpu, input));
    } else if (plan.kernel == KERNEL_SMALL_M) {
        (plan.multiplies_fp8 ? gemm_small_m_fp8 : gemm_small_m)(q, input, problem.epilogue);
    } else {
        with_16_bit_type(problem.type, [&](auto element) {
            using T = decltype(element);
            if (plan.multiplies_fp8) {
                gemm_large_m_fp8<T>(q, input, problem.epilogue,
                                    choose_large_m_tile(q.gpu, input, plan.row_bytes,
                                                        large_m_widths_fp8{},
                                                        LARGE_M_NARROW_WIDTH_FP8));
            } else {
                gemm_large_m<T>(q, input, problem.epilogue,
                                choose_large_m_tile(q.gpu, input, plan.row_bytes, large_m_widths{},
                                                    LARGE_M_NARROW_WIDTH));
            }
        });
    }
}
