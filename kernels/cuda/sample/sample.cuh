/* Sampling on the device, as `sample` in ops.h describes it. */
#ifndef GANNET_KERNELS_CUDA_SAMPLE_SAMPLE_CUH
#define GANNET_KERNELS_CUDA_SAMPLE_SAMPLE_CUH

#include "kernels/cuda/runtime/launch.cuh"

struct sample_problem {
    struct sample_batch batch;
    int vocabulary;
    const float *logits; /* 16-byte aligned, with rows logits_stride() apart */
    float *scratch;      /* of sample_scratch_bytes() */
    sample_result *results;
};

/* Zero where a row fits on chip. */
size_t sample_scratch_bytes(const card &card, int n_rows, int vocabulary);
void sample_run(queue &q, const sample_problem &problem);

#endif
