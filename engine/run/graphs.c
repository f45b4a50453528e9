#include "engine/run/graphs.h"

#include <stdlib.h>
#include <sys/param.h>

#include "base/memory.h"

enum {
    FINE_BUCKET_ROWS = 8,
    FINE_BUCKETS_END = 128,
    COARSE_BUCKET_ROWS = 16,
    /* With up to this many rows, a bound on the context spares attention most of its blocks. */
    BOUNDED_ROWS = 8,
    SHORT_CONTEXT = 1024,
    MIDDLE_CONTEXT = 4096,
    MIXED_BUCKET_ROWS = 64, /* the GEMMs' lowest tile, so the padding costs little */
    MIXED_BUCKET_SPANS = 32,
    /* Mixed steps have many shapes, and a capture costs milliseconds and megabytes. */
    MIXED_USES_TO_CAPTURE = 3,
    MAX_MIXED_GRAPHS = 48,
    IDLE_MIXED_STEPS = 1000,      /* after which a shape counts as new, and may lose its graph */
    LEAST_FREE_BYTES = 128 << 20, /* a capture that ran out of memory would fail the device */
};

/* The forward pass over steps of one shape. */
struct pass {
    const struct graphs *graphs;
    struct pack_shape shape;
    struct device_graph *graph;
    unsigned lora_kinds; /* the LoRA cache's when it was captured, or 0 without adapters */
    int n_uses;          /* of a mixed shape, since it was last idle */
    int64_t last_used;   /* in mixed steps */
    struct pass *next;
};

struct graphs {
    const struct forward *forward;
    char *input;
    int max_rows;
    int max_spans;
    int64_t n_mixed_steps;
    struct pass *mixed[MAX_MIXED_GRAPHS]; /* those that may have a graph */
    struct pass **passes;                 /* a list for each row count */
};

static void enqueue_pass(void *context) {
    const struct pass *pass = context;
    struct pack_arrays arrays = pack_locate(pass->graphs->input, pass->shape);
    struct batch batches[KV_MAX_GROUPS];
    pack_describe_batches(&arrays, pass->shape, batches);
    forward_run(pass->graphs->forward, batches, pass->shape.n_logit_rows, arrays.logit_rows,
                arrays.adapters, &arrays.mtp);
}

/* For short spans that is worth the needless logits, where launches cost more. */
bool graphs_take_by_row(const struct graphs *graphs, const struct step *step) {
    if (graphs->forward->device->is_host) {
        return step->n_spans == step->n_rows && step->n_logit_rows == step->n_rows;
    }
    bool suits = step->n_rows <= graphs->max_spans;
    for (int i = 0; i < step->n_spans && suits; i++) {
        suits = step->spans[i].n_rows <= 1 + MAX_DRAFT_TOKENS;
    }
    return suits;
}

static struct pack_shape resize(struct pack_shape shape, int n_rows, int n_spans) {
    shape.n_rows = n_rows;
    shape.n_spans = shape.n_logit_rows = n_spans;
    shape.n_runs = shape.n_runs > 0 ? n_spans : 0;
    return shape;
}

static int bound_context(const struct step *step) {
    int end = 0;
    for (int i = 0; i < step->n_spans; i++) {
        end = MAX(end, step->spans[i].position + step->spans[i].n_rows);
    }
    return end <= SHORT_CONTEXT ? SHORT_CONTEXT : end <= MIDDLE_CONTEXT ? MIDDLE_CONTEXT : 0;
}

static struct pack_shape pad_by_row(const struct graphs *graphs, const struct step *step,
                                    struct pack_shape shape) {
    int n_rows = step->n_rows;
    if (!graphs->forward->device->is_host) {
        int multiple = n_rows > FINE_BUCKETS_END ? COARSE_BUCKET_ROWS : FINE_BUCKET_ROWS;
        n_rows = n_rows <= 2 ? n_rows : n_rows <= 4 ? 4 : roundup(n_rows, multiple);
        n_rows = MIN(n_rows, graphs->max_spans);
        shape.max_context = n_rows <= BOUNDED_ROWS ? bound_context(step) : 0;
    }
    shape.has_long_spans = false;
    return resize(shape, n_rows, n_rows);
}

static struct pack_shape pad_mixed(const struct graphs *graphs, struct pack_shape shape) {
    int n_rows = MIN(roundup(shape.n_rows, MIXED_BUCKET_ROWS), graphs->max_rows);
    int n_spans = roundup(MAX(shape.n_spans, shape.n_logit_rows), MIXED_BUCKET_SPANS);
    return resize(shape, n_rows, MIN(n_spans, MIN(n_rows, graphs->max_spans)));
}

static bool is_alike(struct pack_shape one, struct pack_shape other) {
    return one.n_spans == other.n_spans && one.has_long_spans == other.has_long_spans &&
           one.has_adapters == other.has_adapters && one.shared_groups == other.shared_groups &&
           one.max_context == other.max_context;
}

static struct pass *find_pass(struct graphs *graphs, struct pack_shape shape) {
    struct pass **link = &graphs->passes[shape.n_rows];
    while (*link != NULL && !is_alike((*link)->shape, shape)) {
        link = &(*link)->next;
    }
    if (*link == NULL) {
        *link = memory_new(1, sizeof(**link));
        **link = (struct pass){.graphs = graphs, .shape = shape};
    }
    return *link;
}

static void discard_graph(const struct graphs *graphs, struct pass *pass) {
    if (pass->graph != NULL) {
        graphs->forward->device->calls->discard(graphs->forward->device, pass->graph);
        pass->graph = NULL;
    }
}

static bool is_idle(const struct graphs *graphs, const struct pass *pass) {
    return graphs->n_mixed_steps - pass->last_used > IDLE_MIXED_STEPS;
}

/* Counts a use of a mixed shape. True if it has one of the places for a graph. */
static bool earn_place(struct graphs *graphs, struct pass *pass) {
    pass->n_uses = is_idle(graphs, pass) ? 1 : MIN(pass->n_uses + 1, MIXED_USES_TO_CAPTURE);
    pass->last_used = ++graphs->n_mixed_steps;
    struct pass **vacant = NULL;
    for (struct pass **place = graphs->mixed; place < graphs->mixed + MAX_MIXED_GRAPHS; place++) {
        if (*place == pass) {
            return true;
        }
        if (*place == NULL || (vacant == NULL && is_idle(graphs, *place))) {
            vacant = place;
        }
    }
    if (vacant == NULL || pass->n_uses < MIXED_USES_TO_CAPTURE) {
        return false;
    }
    if (*vacant != NULL) {
        discard_graph(graphs, *vacant);
    }
    *vacant = pass;
    return true;
}

static bool has_memory(struct device *device) {
    size_t free_bytes;
    size_t total_bytes;
    device->calls->memory(device, &free_bytes, &total_bytes);
    return free_bytes >= LEAST_FREE_BYTES;
}

struct device_graph *graphs_choose(struct graphs *graphs, const struct step *step,
                                   struct pack_shape *shape) {
    struct device *device = graphs->forward->device;
    bool is_mixed = !graphs_take_by_row(graphs, step);
    if (is_mixed && (device->is_host || step->n_decode_rows == 0)) {
        return NULL;
    }
    struct pass *pass =
        find_pass(graphs, is_mixed ? pad_mixed(graphs, *shape) : pad_by_row(graphs, step, *shape));
    if (is_mixed && !earn_place(graphs, pass)) {
        return NULL;
    }
    unsigned lora_kinds = shape->has_adapters ? graphs->forward->lora.kinds : 0;
    if (pass->lora_kinds != lora_kinds) {
        discard_graph(graphs, pass);
        pass->lora_kinds = lora_kinds;
    }
    if (pass->graph == NULL && (device->is_host || has_memory(device))) {
        pass->graph = device->calls->capture(device, enqueue_pass, pass);
    }
    *shape = pass->shape;
    return pass->graph;
}

void graphs_run(const struct graphs *graphs, struct device_graph *graph, struct pack_shape shape) {
    struct device *device = graphs->forward->device;
    if (graph != NULL) {
        device->calls->replay(device, graph);
    } else {
        enqueue_pass(&(struct pass){.graphs = graphs, .shape = shape});
    }
}

struct graphs *graphs_new(const struct forward *forward, const struct step_limits *limits,
                          char *input) {
    struct graphs *graphs = memory_new(1, sizeof(*graphs));
    graphs->forward = forward;
    graphs->input = input;
    graphs->max_rows = limits->max_rows;
    graphs->max_spans = limits->max_logit_rows;
    graphs->passes = memory_new(MAX(graphs->max_rows, graphs->max_spans) + 1, sizeof(void *));
    return graphs;
}

void graphs_free(struct graphs *graphs) {
    if (graphs == NULL) {
        return;
    }
    for (int i = 0; i <= MAX(graphs->max_rows, graphs->max_spans); i++) {
        for (struct pass *pass = graphs->passes[i], *next; pass != NULL; pass = next) {
            next = pass->next;
            free(pass);
        }
    }
    free(graphs->passes);
    free(graphs);
}
