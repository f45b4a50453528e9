/* The kernels that gemm.cu chooses among, and the shapes of their tiles. */
#ifndef GANNET_KERNELS_CUDA_GEMM_KERNELS_CUH
#define GANNET_KERNELS_CUDA_GEMM_KERNELS_CUH

#include "kernels/cuda/gemm/problem.cuh"

struct gemm_operands {
    enum dtype type;
    enum weight_format format;
    int n_rows;
    int n_outputs;
    int n_inputs;
    const void *matrix;
    const void *in;
    fp8_scales matrix_scales;
    fp8_scales input_scales; /* present if `in` is FP8 */
    /* Small M only: each block copies all of `in`, norms it and, for an FP8 matrix, rounds it. */
    bool is_fused;
    norm_weights norm; /* optional */

    bool settles_input; /* as in gemm_problem, unless a kernel before has seen to it */

    bool is_fp8() const {
        return format == WEIGHT_FP8_ROWS || format == WEIGHT_FP8_BLOCKS;
    }
};

/* ---- Hopper. In 16 bits n_inputs is a multiple of 64. ---- */

constexpr int SMALL_M_ROWS = 8;
constexpr int SMALL_M_FUSED_ROWS = 2;

void gemm_small_m(queue &q, const gemm_operands &input, const gemm_epilogue &epilogue);
void gemm_small_m_fp8(queue &q, const gemm_operands &input, const gemm_epilogue &epilogue);

/* A block's tile is 64 rows for each warpgroup by `width` outputs. */
struct large_m_tile {
    int n_warpgroups;
    int width;
    int down;         /* the cluster's blocks along the rows: 1 to 4 */
    int across;       /* and along the outputs: 1, 2 or 4 */
    int stage_panels; /* of 128 bytes of K; the last stage may end in zeros */
};

/* Wider tiles take registers from the producer, and need two warpgroups. */
constexpr int LARGE_M_NARROW_WIDTH = 144;
constexpr int LARGE_M_NARROW_WIDTH_FP8 = 96;
/* Up to here the FP8 mainloop takes two panels at a time, and a stage holds an even number. */
constexpr int LARGE_M_PAIRED_WIDTH_FP8 = 64;
constexpr int LARGE_M_MAX_STAGES = 16;
constexpr int LARGE_M_BARRIER_BYTES = 2 * LARGE_M_MAX_STAGES * sizeof(uint64_t);

/* A wide tile leaves in two slices, since the stages need the rest of the shared memory. */
__host__ __device__ constexpr int large_m_slice_width(int width) {
    return width <= LARGE_M_NARROW_WIDTH ? width : width / 2;
}

/* Under block scales a consumer thread has this many prefetches in flight, each to a float2. */
__host__ __device__ constexpr int large_m_scale_prefetches(int width) {
    return width > LARGE_M_NARROW_WIDTH_FP8 ? 1 : 3;
}

template <int... WIDTHS> struct width_list {};
using large_m_widths = width_list<32, 48, 64, 80, 96, 112, 128, 144, 192, 224, 256>;
using large_m_widths_fp8 = width_list<32, 48, 64, 96, 128, 192, 224, 256>;

/* These two take any epilogue but QKV. */
template <class T>
void gemm_large_m(queue &q, const gemm_operands &input, const gemm_epilogue &epilogue,
                  const large_m_tile &tile);
template <class T>
void gemm_large_m_fp8(queue &q, const gemm_operands &input, const gemm_epilogue &epilogue,
                      const large_m_tile &tile);

/* ---- Any GPU ---- */

constexpr int NARROW_MAX_INPUTS = 16 * 1024;

void gemm_narrow(queue &q, const gemm_problem &problem);

/* Outputs by rows. */
enum portable_tile {
    PORTABLE_32_BY_8, /* the only one with the QKV epilogue */
    PORTABLE_32_BY_32,
    PORTABLE_64_BY_64,
    PORTABLE_128_BY_128,
    PORTABLE_256_BY_128, /* only for plain weights, and with PORTABLE_LARGEST_BYTES */
};

constexpr int PORTABLE_LARGEST_BYTES = 144 * 1024;

void gemm_portable(queue &q, const gemm_operands &input, const gemm_epilogue &epilogue,
                   portable_tile tile);

#endif
