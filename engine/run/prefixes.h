/* Finds the decodes of a step that hold the same first pages: requests with one system prompt,
 * choices, beams, and the rows of one span. A device can then read those pages once. One thread at
 * a time. */
#ifndef GANNET_ENGINE_RUN_PREFIXES_H
#define GANNET_ENGINE_RUN_PREFIXES_H

#include "engine/schedule/step.h"

struct sharing_rule {
    int unit_keys;      /* what is shared counts in whole runs of this many */
    int64_t least_keys; /* positive */
};

/* Lists the spans of a batch in a cache group without a window, as ops.h has them: the step's own,
 * or with `by_row` one for each of its rows. False, with nothing of use in `prefixes`, unless that
 * would spare the reading of `least_keys` and of a good part of all. */
bool prefixes_find(const struct step *step, int group, bool by_row, struct sharing_rule rule,
                   struct shared_prefix *prefixes);

#endif
