/* The second half of engine_open, for a caller that brings its own model and device. */
#ifndef GANNET_ENGINE_START_H
#define GANNET_ENGINE_START_H

#include "engine/engine.h"
#include "engine/model/model.h"
#include "kernels/device.h"

/* Both stay the caller's, and outlive the engine. */
struct engine *engine_start(struct model *model, struct device *device,
                            const struct engine_options *options, struct error *error);

#endif
