/* The CUDA graphs of the forward pass, and the padded shapes that let a few of them serve every
 * step. Without a graph, or the memory for one, a step runs op by op. One
 * thread at a time. */
#ifndef GANNET_ENGINE_RUN_GRAPHS_H
#define GANNET_ENGINE_RUN_GRAPHS_H

#include "engine/run/forward.h"
#include "engine/run/pack.h"

struct graphs;

/* `input` is where the packed step lies on the device. */
struct graphs *graphs_new(const struct forward *forward, const struct step_limits *limits,
                          char *input);
void graphs_free(struct graphs *graphs);

/* Whether the step runs as a graph of one-row spans, with each of its rows a span. */
bool graphs_take_by_row(const struct graphs *graphs, const struct step *step);
/* Takes the step's own shape. May pad it, and returns the graph for that if there is one. */
struct device_graph *graphs_choose(struct graphs *graphs, const struct step *step,
                                   struct pack_shape *shape);
/* Enqueues the pass over a packed step: by its graph, or else op by op. */
void graphs_run(const struct graphs *graphs, struct device_graph *graph, struct pack_shape shape);

#endif
