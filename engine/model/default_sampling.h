/* How a model's makers suggest sampling from it. Any thread. */
#ifndef GANNET_ENGINE_MODEL_DEFAULT_SAMPLING_H
#define GANNET_ENGINE_MODEL_DEFAULT_SAMPLING_H

#include "kernels/ops.h"

/* A temperature of 1, and everything else off. */
struct sampling default_sampling_neutral(void);
/* The folder's generation_config.json, over that. A setting
 * that makes no sense is logged and left out, since the model is usable without it. */
struct sampling default_sampling_read(const char *folder);

#endif
