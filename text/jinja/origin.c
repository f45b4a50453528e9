#include "text/jinja/origin.h"

#include <sys/param.h>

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
