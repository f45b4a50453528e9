/* The descriptor of a GEMM. */
#ifndef GANNET_KERNELS_CUDA_GEMM_PROBLEM_CUH
#define GANNET_KERNELS_CUDA_GEMM_PROBLEM_CUH

#include "kernels/cuda/rowwise/fp8.cuh"
#include "kernels/cuda/rowwise/qkv.cuh"
#include "kernels/cuda/rowwise/rows.cuh"

/* All but LOGITS start from y = the sum rounded to 16 bits, plus the bias. */
enum epilogue_kind {
    EPILOGUE_STORE,     /* out = y, in the order of the loaded matrix's rows */
    EPILOGUE_ADD,       /* out += scale * y, which is rounded first */
    EPILOGUE_GELU,      /* out = gelu(y) */
    EPILOGUE_LOGITS,    /* out = scale * the sum, in FP32 */
    EPILOGUE_SILU_GATE, /* out = silu(y of gate) * y of up */
    EPILOGUE_QKV,       /* as qkv_run, for a problem that gemm_fuses_qkv */
};

struct gemm_epilogue {
    epilogue_kind kind;
    void *out;
    int stride;                 /* between its rows, in elements */
    const void *bias = nullptr; /* in the checkpoint's order */
    float scale = 1.0F;
    qkv_problem qkv = {}; /* its `packed` and `bias` are not read */
    const row *rows = nullptr;
};

struct gemm_problem {
    enum dtype type; /* 16 bits: of the input, the output and a plain matrix */
    int n_rows;
    const weight *matrix; /* as loaded */
    const void *in;       /* with room for a multiple of ROW_ALIGNMENT rows */
    norm_weights norm;    /* optional */
    const int32_t *picks; /* as in rows_norm; only with a norm and a plain matrix */
    gemm_epilogue epilogue;
};

#endif
