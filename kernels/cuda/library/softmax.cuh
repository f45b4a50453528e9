/* Mask-fused softmax standing alone. include/gannet_kernels.h describes the arguments, which the
 * caller has checked. */
#ifndef GANNET_KERNELS_CUDA_LIBRARY_SOFTMAX_CUH
#define GANNET_KERNELS_CUDA_LIBRARY_SOFTMAX_CUH

#include "include/gannet_kernels.h"
#include "kernels/cuda/runtime/launch.cuh"

void softmax_rows(queue &q, const gannet_softmax_args &args);
void softmax_middle(queue &q, const gannet_softmax_middle_args &args);

template <class Body> void with_softmax_type(enum gannet_type type, Body body) {
    if (type == GANNET_FLOAT32) {
        body(float{});
    } else {
        with_16_bit_type((enum dtype)type, body);
    }
}

#endif
