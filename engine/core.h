/* A model made ready on a device: all that steps need, without the thread. One thread at a time. */
#ifndef GANNET_ENGINE_CORE_H
#define GANNET_ENGINE_CORE_H

#include "engine/decode/beams.h"
#include "engine/decode/draft.h"
#include "engine/engine.h"
#include "engine/run/runner.h"

struct core {
    struct step_limits limits;
    struct forward forward;
    struct runner *runner;
    struct scheduler *scheduler;
    struct beams *beams;
    struct draft draft;      /* its core is NULL without one */
    size_t first_free_bytes; /* of the device's memory, before this core or its draft took any */
};

/* Loads the weights, sizes the pool and runs a tiny request, so that a broken device fails here.
 * The model, the device and the optional draft stay the caller's, and outlive the core. */
struct core *core_open(struct model *model, struct device *device, struct core *draft,
                       const struct engine_options *options, struct error *error);
/* No step is in flight, unless the device has failed. */
void core_close(struct core *core);

/* As the scheduler's functions, with beam searches too. */
void core_add(struct core *core, struct sequence *sequence);
void core_cancel(struct core *core, uint64_t request_id);
void core_end_all(struct core *core, enum finish finish);
/* Due after each advance, as it also begins the beams' next rounds. */
const struct event *core_take_events(struct core *core, size_t *n_events);
/* As runner_advance. */
bool core_advance(struct core *core, struct error *error);

/* True while any request waits or runs, or a step is in flight. */
bool core_is_busy(const struct core *core);

#endif
