/* Packs a step into one buffer, for one host-to-device copy. Where its arrays start depends on the
 * shape alone, so the pointers in a CUDA graph hold for every step of that shape. Page tables and
 * biases vary in length, and so come last. Any thread. */
#ifndef GANNET_ENGINE_RUN_PACK_H
#define GANNET_ENGINE_RUN_PACK_H

#include <stddef.h>

#include "engine/run/mtp_rows.h"
#include "engine/schedule/step.h"

/* The lengths of the arrays. What a step does not fill is padding. */
struct pack_shape {
    int n_rows;
    int n_spans;
    int n_logit_rows;
    bool has_long_spans; /* if not, each row of the step is packed as a span of its own */
    int n_groups;
    int n_runs;        /* n_spans, or 0 without recurrent layers */
    int first_mtp_row; /* as mtp_first_step_row gives it, or 0 without an MTP head */
    bool has_adapters;
    unsigned shared_groups; /* a bit for each whose batch has prefixes */
    int max_context;        /* as in a batch */
};

/* For the groups of shared_groups: an entry for each span that the step is packed as. */
struct pack_prefixes {
    const struct shared_prefix *groups[KV_MAX_GROUPS];
};

/* Pointers into one buffer, on the host or on the device. */
struct pack_arrays {
    struct row *rows;               /* [n_groups, n_rows] */
    struct span *spans;             /* [n_groups, n_spans] */
    struct shared_prefix *prefixes; /* likewise, if any group has them */
    struct state_run *runs;
    struct mtp_rows mtp;
    int32_t *adapters; /* [n_rows + n_logit_rows], or NULL */
    int32_t *logit_rows;
    struct sample_row *sample_rows;
    struct sample_filter *filters;
    int32_t *pages;
};

struct pack_extent {
    size_t biases_offset;
    size_t n_bytes;
};

size_t pack_max_bytes(const struct step_limits *limits, const struct cache_groups *groups);
/* Reads nothing from the buffer. */
struct pack_arrays pack_locate(char *buffer, struct pack_shape shape);
/* Fills a batch for each cache group. */
void pack_describe_batches(const struct pack_arrays *arrays, struct pack_shape shape,
                           struct batch *batches);
struct pack_extent pack_step(char *buffer, struct pack_shape shape, const struct step *step,
                             const struct pack_prefixes *prefixes);

#endif
