#include <limits.h>
#include <math.h>
#include <sys/param.h>

#include "bench/programs/load.h"

bool load_find_window(const struct record *records, int n_records, struct window *window) {
    double start = -INFINITY;
    double stop = INFINITY;
    for (int i = 0; i < n_records; i++) {
        start = fmax(start, records[i].arrivals[0]);
        stop = fmin(stop, records[i].arrivals[records[i].n_tokens - 1]);
    }
    if (stop <= start) {
        return false;
    }
    double rate = 0;
    double context_sum = 0;
    double n_tokens = 0;
    int n_steps = INT_MAX;
    for (int i = 0; i < n_records; i++) {
        const double *arrivals = records[i].arrivals;
        int first = 0;
        int last = records[i].n_tokens - 1;
        while (arrivals[first] < start) {
            first++;
        }
        while (arrivals[last] > stop) {
            last--;
        }
        if (last <= first || arrivals[last] <= arrivals[first]) {
            return false;
        }
        /* Tokens that came in one read with the first were made before the clock started. */
        while (arrivals[first + 1] <= arrivals[first]) {
            first++;
        }
        int count = last - first;
        rate += count / (arrivals[last] - arrivals[first]);
        /* The step that makes token k, counted from 0, attends to n_prompt + k positions. */
        context_sum += count * (records[i].n_prompt + (first + 1 + last) / 2.0);
        n_tokens += count;
        n_steps = MIN(n_steps, count);
    }
    *window = (struct window){.n_steps = n_steps,
                              .mean_context = context_sum / n_tokens,
                              .seconds = stop - start,
                              .tokens_per_s = rate};
    return true;
}
