/* Sampling on the device, as `sample` in ops.h describes it. */
#ifndef GANNET_KERNELS_CUDA_SAMPLE_SAMPLE_CUH
#define GANNET_KERNELS_CUDA_SAMPLE_SAMPLE_CUH

#include "kernels/cuda/runtime/launch.cuh"

/* The first members are those of a sample_batch. Row and Bias are any types that translate() makes
 * a sample_row and a token_bias of, and Result has the members of a sample_result. */
template <class Row, class Bias, class Result> struct sample_problem {
    int n_rows;
    const Row *rows;
    const Bias *biases;
    struct history history;
    const sample_filter *filters;
    const uint32_t *masks;
    int vocabulary;
    const float *logits; /* 16-byte aligned, with rows logits_stride() apart */
    float *scratch;      /* of sample_scratch_bytes() */
    Result *results;
};

/* Zero where a row fits on chip. */
size_t sample_scratch_bytes(const gpu_info &gpu, int n_rows, int vocabulary);
void sample_run(queue &q, const sample_problem<sample_row, token_bias, sample_result> &problem);

#endif
