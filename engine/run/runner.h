/* Runs a scheduler's steps on a device. It launches step N+1 before it commits step N, so the
 * device never waits for the host, and it alone decides what is recorded. Under a grammar only the
 * forward pass goes ahead, and the masks are built while it runs; a sequence whose mask would hold
 * up the others draws in a later step. One thread at a time. */
#ifndef GANNET_ENGINE_RUN_RUNNER_H
#define GANNET_ENGINE_RUN_RUNNER_H

#include "engine/run/forward.h"
#include "engine/schedule/scheduler.h"

struct runner;

/* `forward` outlives the runner, and has its cache before the first step. */
struct runner *runner_new(const struct forward *forward, const struct step_limits *limits,
                          struct error *error);
/* The device must replay none of its recordings afterwards. */
void runner_free(struct runner *runner);

/* Launches the next step, if there is one. Then waits for the oldest and commits it, unless there
 * is room to launch another first. After a failure the device is of no further use. */
bool runner_advance(struct runner *runner, struct scheduler *scheduler, struct error *error);

#endif
