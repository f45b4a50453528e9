/* Chooses a GEMM's kernel and prologue from the GPU, the weight's format and shape, and the row
 * count. No choice changes a bit of the result. */
#include "kernels/cuda/gemm/gemm.cuh"

#include <algorithm>

#include "kernels/cuda/gemm/mixed_input.cuh"
#include "kernels/cuda/gemm/tiles.cuh"
#include "kernels/cuda/ptx/barriers.cuh"
#include "kernels/cuda/rowwise/quantize.cuh"

enum gemm_kernel {
    KERNEL_SMALL_M,
    KERNEL_LARGE_M,
    KERNEL_PORTABLE,
    KERNEL_MIXED_INPUT,
};

/* What happens to the input first. */
enum gemm_prologue {
    PROLOGUE_NONE,
    PROLOGUE_FUSED,    /* each block copies, norms or rounds it for itself */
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
    size_t
        gathered_offset; /* where the mixed-input GEMM gathers its input, in the scratch memory */
};

/* Whether each block of the small-M kernel can hold the whole input. */
static bool can_fuse_input(const gemm_problem &problem) {
    constexpr int MAX_FUSED_VALUES = 20 * 1024;
    return problem.n_rows <= SMALL_M_FUSED_ROWS &&
           problem.n_rows * problem.matrix->n_columns <= MAX_FUSED_VALUES;
}

/* In 16 bits the large-M kernel streams weights as fast. So the small-M one runs where it spares a
 * launch, with the norm before it or with RoPE and the append after it, or where it holds the input
 * and has rows of the matrix for every SM. In FP8 its four chains of MMAs also hide more latency.
 */
static bool suits_small_m(const gemm_problem &problem, bool multiplies_fp8) {
    constexpr int MANY_OUTPUTS = 2048;
    const epilogue_kind kind = problem.epilogue.kind;
    const bool gains_by_fusing =
        can_fuse_input(problem) &&
        (problem.norm.scale != nullptr || problem.matrix->n_rows >= MANY_OUTPUTS);
    return problem.n_rows <= SMALL_M_ROWS && kind != EPILOGUE_LOGITS &&
           (multiplies_fp8 || gains_by_fusing || kind == EPILOGUE_QKV);
}

static bool gathers_inputs(const gemm_problem &problem) {
    return problem.matrix->column_groups != nullptr || problem.groups.sources != nullptr;
}

static gemm_plan choose_plan(const gpu_info &gpu, const gemm_problem &problem) {
    const weight &matrix = *problem.matrix;
    gemm_plan plan = {};
    plan.multiplies_fp8 =
        gpu.runs_hopper_code && matrix.format != WEIGHT_PLAIN && !is_packed(matrix);
    plan.row_bytes = plan.multiplies_fp8 ? fp8_row_bytes(matrix.n_columns)
                                         : matrix.n_columns * (int)dtype_bytes(problem.type);
    plan.padded_rows = round_up<int>(problem.n_rows, ROW_ALIGNMENT);

    if (is_packed(matrix)) {
        plan.kernel = KERNEL_MIXED_INPUT;
    } else if (!gpu.runs_hopper_code || plan.row_bytes % PANEL_ROW_BYTES != 0) {
        plan.kernel = KERNEL_PORTABLE;
    } else {
        plan.kernel = suits_small_m(problem, plan.multiplies_fp8) ? KERNEL_SMALL_M : KERNEL_LARGE_M;
    }

    const size_t input_bytes = (size_t)plan.padded_rows * plan.row_bytes;
    if (plan.multiplies_fp8) {
        plan.prologue = PROLOGUE_QUANTIZE;
        plan.scratch_bytes = input_bytes + input_bytes / FP8_BLOCK * sizeof(float);
    } else if (problem.norm.scale != nullptr) {
        plan.prologue = PROLOGUE_NORM;
        plan.scratch_bytes = input_bytes;
    }
    plan.gathered_offset = plan.scratch_bytes;
    if (gathers_inputs(problem)) {
        plan.scratch_bytes += input_bytes + (size_t)MIXED_SLACK_ROWS * plan.row_bytes;
    }
    if (plan.kernel == KERNEL_SMALL_M && can_fuse_input(problem)) {
        plan.prologue = PROLOGUE_FUSED;
    }
    return plan;
}

bool gemm_fuses_qkv(const qkv_problem &problem) {
    const int n_pairs = problem.rope.n_pairs;
    return problem.n_rows <= SMALL_M_ROWS && problem.is_interleaved && !problem.cache.is_fp8 &&
           problem.query_scale == nullptr && problem.gate == nullptr && problem.heads.n_kv > 0 &&
           !problem.takes_values_from_keys && (n_pairs == 0 || n_pairs == problem.heads.size / 2);
}

size_t gemm_scratch_bytes(const gpu_info &gpu, const gemm_problem &problem) {
    return choose_plan(gpu, problem).scratch_bytes;
}

static gemm_operands run_prologue(queue &q, const gemm_problem &problem, const gemm_plan &plan,
                                  void *scratch) {
    const weight &matrix = *problem.matrix;
    const rows_shape shape = {problem.type, problem.n_rows, matrix.n_columns,
                              problem.settles_input};
    gemm_operands input = {};
    input.type = problem.type;
    input.format = matrix.format;
    input.n_rows = problem.n_rows;
    input.n_outputs = matrix.n_rows;
    input.n_inputs = matrix.n_columns;
    input.matrix = matrix.parts[0].data;
    input.matrix_scales = {(const float *)matrix.parts[0].scales.data, scales_stride_of(matrix)};
    input.in = problem.in;
    input.settles_input = problem.settles_input &&
                          (plan.prologue == PROLOGUE_NONE || plan.prologue == PROLOGUE_FUSED);
    if (plan.prologue == PROLOGUE_FUSED) {
        input.is_fused = true;
        input.norm = problem.norm;
    } else if (plan.prologue == PROLOGUE_NORM) {
        input.in = scratch;
        rows_norm(q, shape, problem.norm, problem.picks, problem.in, scratch);
    } else if (plan.prologue == PROLOGUE_QUANTIZE) {
        float *scales = (float *)((char *)scratch + (size_t)plan.padded_rows * plan.row_bytes);
        input.in = scratch;
        input.input_scales = {scales, matrix.format == WEIGHT_FP8_BLOCKS ? plan.padded_rows : 0};
        quantize_inputs(q, shape, problem.norm, problem.picks, problem.in, scratch, scales,
                        input.input_scales.stride);
    }
    return input;
}

static const large_m_tile &tile_for(const gpu_info &gpu, const gemm_operands &input,
                                    gemm_context &context) {
    const auto [place, is_new] = context.chosen_tiles.try_emplace(
        {input.n_rows, input.n_outputs, input.n_inputs, input.format});
    if (is_new) {
        place->second = choose_large_m_tile(gpu, input);
    }
    return place->second;
}

static void run_mixed_input(queue &q, const gemm_problem &problem, const gemm_operands &prepared,
                            void *gathered) {
    const weight &matrix = *problem.matrix;
    mixed_operands input = {
        problem.type,     packed_shape_of(matrix),   problem.n_rows,  matrix.n_rows,
        matrix.n_columns, matrix.pair_distance == 1, data_of(matrix), prepared.in,
        problem.groups,   prepared.settles_input};
    if (gathers_inputs(problem)) {
        mixed_gather_inputs(q, input, gathered);
        input.in = gathered;
        input.groups.awaits_tiles = false;
    }
    gemm_mixed_input(q, input, problem.epilogue);
}

void gemm_run(queue &q, const gemm_problem &problem, gemm_context &context) {
    if (problem.is_narrow) {
        gemm_narrow(q, problem);
        return;
    }
    const gemm_plan plan = choose_plan(q.gpu, problem);
    const gemm_operands input = run_prologue(q, problem, plan, context.scratch);
    if (plan.kernel == KERNEL_MIXED_INPUT) {
        run_mixed_input(q, problem, input, (char *)context.scratch + plan.gathered_offset);
    } else if (plan.kernel == KERNEL_PORTABLE) {
        gemm_portable(q, input, problem.epilogue, choose_portable_tile(q.gpu, input));
    } else if (plan.kernel == KERNEL_SMALL_M) {
        (plan.multiplies_fp8 ? gemm_small_m_fp8 : gemm_small_m)(q, input, problem.epilogue);
    } else {
        with_16_bit_type(problem.type, [&](auto element) {
            using T = decltype(element);
            (plan.multiplies_fp8
                 ? gemm_large_m_fp8<T>
                 : gemm_large_m<T>)(q, input, problem.epilogue, tile_for(q.gpu, input, context));
        });
    }
}
