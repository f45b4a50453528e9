/* The mixture-of-experts (MoE) feed-forward, an op that a back end may lack. The rules of ops.h
 * hold. Routing never leaves the device: the op's arguments and its scratch memory depend only on
 * the shapes and the row count, so a CUDA graph can hold it. */
#ifndef GANNET_KERNELS_EXPERTS_H
#define GANNET_KERNELS_EXPERTS_H

#include "kernels/ops.h"

/* A SwiGLU MLP. Both matrices go through `load` as any other does. */
struct expert {
    struct weight up;   /* [2 * intermediate, hidden]: gate over up */
    struct weight down; /* [hidden, intermediate] */
};

/* With n = norm(x): x += scale * the sum of p[e] * expert[e](n) over a row's chosen experts.
 *
 * p is the FP32 softmax of n * router^T. A row chooses the n_chosen highest logits, ties going to
 * the lowest expert, and no expert has a limit on its rows. The sum runs in FP32, from the lowest
 * expert up. A row with a NaN logit still chooses distinct experts, and comes out as NaN. */
struct experts_weights {
    struct norm norm;     /* optional */
    struct weight router; /* [n_experts, hidden], plain */
    int n_experts;
    int n_chosen;
    int intermediate;  /* at most the workload's */
    bool renormalizes; /* p is divided by its sum over the chosen experts */
    float scale;
};

struct expert_ops {
    /* For any step of the workload. Layers may share their scratch memory. */
    size_t (*scratch_bytes)(struct device *device, const struct experts_weights *weights);
    /* Adds to x[n_rows, hidden]. `experts` is [n_experts] in device memory, where a grouped GEMM
     * can look up each tile's matrix. */
    void (*experts_add)(struct device *device, int n_rows, const struct experts_weights *weights,
                        const struct expert *experts, void *scratch, void *x);
};

#endif
