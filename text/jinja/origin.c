#include "text/jinja/origin.h"

#include <stdlib.h>
#include <sys/param.h>

#include "base/memory.h"

size_t origin_find_run(struct origin_runs runs, size_t offset) {
    size_t low = 0;
    size_t high = runs.count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (runs.at[middle].stop <= offset) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low;
}

enum origin origin_of_range(struct origin_runs runs, size_t start, size_t stop) {
    enum origin origin = ORIGIN_TEMPLATE;
    if (start >= stop) {
        return origin;
    }
    for (size_t i = origin_find_run(runs, start); i < runs.count && runs.at[i].start < stop; i++) {
        origin = MAX(origin, runs.at[i].origin);
    }
    return origin;
}

void origin_clear(struct origin_runs *runs, size_t start, size_t stop) {
    struct origin_runs kept = {memory_new(runs->count + 1, sizeof *kept.at), 0};
    for (size_t i = 0; i < runs->count; i++) {
        struct origin_run run = runs->at[i];
        if (run.start < start) {
            kept.at[kept.count++] =
                (struct origin_run){run.start, MIN(run.stop, start), run.origin};
        }
        if (run.stop > stop) {
            kept.at[kept.count++] = (struct origin_run){MAX(run.start, stop), run.stop, run.origin};
        }
    }
    free(runs->at);
    *runs = kept;
}
