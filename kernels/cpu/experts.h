/* The CPU's mixture-of-experts op. */
#ifndef GANNET_KERNELS_CPU_EXPERTS_H
#define GANNET_KERNELS_CPU_EXPERTS_H

#include "kernels/experts.h"

extern const struct expert_ops CPU_EXPERT_OPS;

#endif
