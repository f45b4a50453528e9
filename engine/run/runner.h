/* The model runner: runs a scheduler's steps on a device. It launches step N+1 before it commits
 * step N (asynchronous scheduling), so the device never waits for the host. Under a grammar only
 * the forward pass goes ahead, and the token masks are built while it runs; a sequence whose mask
 * would hold up the others is sampled in a later step. One thread at a time. */
#ifndef GANNET_ENGINE_RUN_RUNNER_H
#define GANNET_ENGINE_RUN_RUNNER_H

#include "engine/run/forward.h"
#include "engine/schedule/scheduler.h"

struct runner;

/* `forward` outlives the runner, has its cache's layout, and has the cache itself before the first
 * step. */
struct runner *runner_new(struct forward *forward, const struct step_limits *limits,
                          struct error *error);
/* The device must replay none of its graphs afterwards. */
void runner_free(struct runner *runner);

/* Launches the next step, if there is one. Then waits for the oldest and commits it, unless there
 * is room to launch another first. After a failure the device is of no further use. */
bool runner_advance(struct runner *runner, struct scheduler *scheduler, struct error *error);
/* Waits for the oldest step, if there is one, and commits it without launching another. */
bool runner_commit(struct runner *runner, struct scheduler *scheduler, struct error *error);

#endif
