/* The descriptor of a GEMM. */
#ifndef GANNET_KERNELS_CUDA_GEMM_PROBLEM_CUH
#define GANNET_KERNELS_CUDA_GEMM_PROBLEM_CUH

#include "kernels/cuda/rowwise/fp8.cuh"
#include "kernels/cuda/rowwise/qkv.cuh"
#include "kernels/cuda/rowwise/rows.cuh"

/* All but LOGITS start from y = the sum rounded to 16 bits, plus the bias. */
enum epilogue_kind {
    EPILOGUE_STORE,  /* out = y, in the order of the loaded matrix's rows */
    EPILOGUE_ADD,    /* out += scale * y, which is rounded first */
    EPILOGUE_GELU,   /* out = gelu(y) */
    EPILOGUE_LOGITS, /* out = scale * the sum, in FP32 */
    EPILOGUE_GATE,   /* out = activation(y of gate, y of up) */
    EPILOGUE_QKV,    /* as qkv_run, for a problem that gemm_fuses_qkv */
};

struct gemm_epilogue {
    epilogue_kind kind;
    void *out;
    int stride;                 /* between its rows, in elements */
    const void *bias = nullptr; /* in the checkpoint's order */
    float scale = 1.0F;
    qkv_problem qkv = {}; /* its `packed` and `bias` are not read */
    const row *rows = nullptr;
    enum activation activation = ACTIVATION_SILU_GATE;
};

/* Consecutive rows of a grouped GEMM, and the packed matrix that they meet. */
struct alignas(16) gemm_tile {
    const void *matrix;
    const void *bias;
    int32_t first_row;
    int32_t n_rows;
    int32_t first_input; /* the row of the input that its first reads, unless there are sources */
};

/* The rows of a grouped GEMM. Its matrices are alike, and the arrays are on the device. */
struct gemm_groups {
    const gemm_tile *tiles; /* NULL for a GEMM with one matrix */
    const int32_t *n_tiles;
    const int32_t *sources; /* optional: the row of the input that each row reads */
    int max_tiles;
    int tile_rows; /* from mixed_group_tile_rows */
    /* The kernel before may still be writing the arrays. No later kernel starts until it has ended,
     * so those may read them without waiting. */
    bool awaits_tiles;
};

constexpr int NARROW_TILE_ROWS = 8;

/* Rows of a narrow GEMM that meet one matrix of a stack. */
struct stack_tile {
    int32_t matrix; /* negative for none; their outputs are then not written */
    int32_t first;  /* in the stack's `rows` */
    int32_t n_rows;

    /* Past L1. */
    static __device__ stack_tile read(const stack_tile *from) {
        return {__ldcg(&from->matrix), __ldcg(&from->first), __ldcg(&from->n_rows)};
    }
};

/* The arrays are on the device, and whole before the kernel starts. */
struct gemm_stack {
    const stack_tile *tiles; /* NULL for a GEMM with one matrix */
    const int32_t *rows;
    int n_tiles;

    /* Past the tile's end, its last. */
    __device__ int row_of(const stack_tile &tile, int index) const {
        return __ldcg(rows + tile.first + min(index, tile.n_rows - 1));
    }
};

struct gemm_problem {
    enum dtype type; /* 16 bits: of the input, the output and a plain matrix */
    int n_rows;
    const weight *matrix; /* as loaded; any one of a grouped GEMM's */
    const void *in;       /* with room for a multiple of ROW_ALIGNMENT rows */
    norm_weights norm;    /* optional */
    const int32_t *picks; /* as in rows_norm; only with a norm */
    gemm_epilogue epilogue;
    gemm_groups groups = {};
    /* For a plain matrix of few rows after an RMSNorm or none, with an elementwise epilogue: it
     * takes the narrow kernel, at every row count. That can also keep the input under another
     * RMSNorm. */
    bool is_narrow = false;
    norm_weights kept_norm = {};
    void *kept = nullptr;
    gemm_stack stack = {}; /* of matrices like `matrix`, which is the first */
    /* Two GEMMs can overlap. The first, which is not narrow, lets no later kernel start until all
     * earlier ones have ended; the second, a narrow one, then need not wait for it. */
    bool settles_input = false;
    bool has_settled_input = false;
};

#endif
