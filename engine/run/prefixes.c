#include "engine/run/prefixes.h"

#include <stdlib.h>
#include <sys/param.h>

#include "base/memory.h"

/* What a sequence does not share is then read in more pieces, so a small saving is none. */
enum {
    LEAST_SAVED_PARTS = 4
};

/* A span of the step. */
struct holder {
    const int32_t *pages;
    int n_pages; /* whole ones before its first row; none if it cannot share */
    int position;
    int first; /* of the batch's spans that it becomes */
    int count;
};

static int count_common_pages(const struct holder *one, const struct holder *other) {
    int limit = MIN(one->n_pages, other->n_pages);
    int count = 0;
    while (count < limit && one->pages[count] == other->pages[count]) {
        count++;
    }
    return count;
}

/* As in a dictionary, with those that cannot share last. */
static int compare_holders(const void *left, const void *right) {
    const struct holder *one = left;
    const struct holder *other = right;
    int at = count_common_pages(one, other);
    bool differ = at < one->n_pages && at < other->n_pages;
    return differ ? one->pages[at] - other->pages[at] : other->n_pages - one->n_pages;
}

bool prefixes_find(const struct step *step, int group, bool by_row, struct sharing_rule rule,
                   struct shared_prefix *prefixes) {
    struct holder *holders = memory_new(step->n_spans, sizeof(*holders));
    int64_t n_read = 0;
    for (int i = 0, first = 0; i < step->n_spans; first += holders[i++].count) {
        const struct step_span *span = &step->spans[i];
        int position = by_row || span->n_rows == 1 ? span->position : 0;
        holders[i] = (struct holder){span->table->groups[group].pages, position / PAGE_TOKENS,
                                     position, first, by_row ? span->n_rows : 1};
        n_read += (int64_t)position * holders[i].count;
    }
    int64_t n_saved = 0;
    if (n_read >= rule.least_keys) {
        qsort(holders, step->n_spans, sizeof(*holders), compare_holders);
        for (const struct holder *own = holders; own < holders + step->n_spans; own++) {
            int n_common = own > holders ? count_common_pages(own - 1, own) * PAGE_TOKENS : 0;
            for (int j = 0; j < own->count; j++) {
                *prefixes =
                    (struct shared_prefix){own->first + j, j > 0 ? own->position : n_common};
                n_saved += prefixes++->n_keys / rule.unit_keys * rule.unit_keys;
            }
        }
    }
    free(holders);
    return n_saved >= MAX(rule.least_keys, n_read / LEAST_SAVED_PARTS);
}
