/* A model made ready on a device: all that steps need, without the thread. One thread at a time. */
#ifndef GANNET_ENGINE_CORE_H
#define GANNET_ENGINE_CORE_H

#include "engine/engine.h"
#include "engine/runner.h"

struct core {
    struct step_limits limits;
    struct forward forward;
    struct runner *runner;
    struct scheduler *scheduler;
};

/* Loads the weights, sizes the pool and runs a tiny request, so that a broken device fails here.
 * The model and the device stay the caller's, and outlive the core. */
struct core *core_open(struct model *model, struct device *device,
                       const struct engine_options *options, struct error *error);
/* No step is in flight, unless the device has failed. */
void core_close(struct core *core);

/* True while any request waits or runs, or a step is in flight. */
bool core_is_busy(const struct core *core);

#endif
