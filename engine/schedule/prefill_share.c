#include "engine/schedule/prefill_share.h"

#include <math.h>
#include <sys/param.h>

#include "base/memory.h"

enum {
    GEMM_TILE_ROWS = 128,
    LEAST_ROUNDED_SHARE = 8 * GEMM_TILE_ROWS, /* so that the cut is less than a step can grow by */
};

static const double DECODE_STEPS = 3;
static const double SHORT_GAP_SECONDS = 0.025;
/* A step that the host collects late makes the next one seem short. */
static const double MOST_GROWTH = 1.25;

void prefill_share_init(struct prefill_share *share, const struct step_limits *limits) {
    int min_rows = MIN(limits->min_prefill_share, limits->max_rows);
    *share = (struct prefill_share){
        .n_rows = min_rows, .min_rows = min_rows, .max_rows = limits->max_rows};
}

int prefill_share_count_rows(const struct prefill_share *share, int n_decode_rows) {
    int n_rows = n_decode_rows + share->n_rows;
    if (n_rows >= share->max_rows) {
        return share->max_rows;
    }
    return share->n_rows < LEAST_ROUNDED_SHARE ? n_rows : n_rows / GEMM_TILE_ROWS * GEMM_TILE_ROWS;
}

/* How long these decodes would take alone, erring low. A busy server may not have had such a step
 * for long, so one with more rows is scaled down. Of two steps it takes the shorter, since one may
 * have captured a CUDA graph or lost the processor. */
static double estimate_decodes(const struct prefill_share *share, int n_rows) {
    double least = INFINITY;
    for (size_t i = 0; i < COUNT_OF(share->decodes); i++) {
        struct decode_time time = share->decodes[i];
        least = fmin(least, time.seconds * n_rows / MAX(time.n_rows, n_rows));
    }
    return least;
}

void prefill_share_note(struct prefill_share *share, const struct step *step, double seconds) {
    int n_prefill_rows = step->n_rows - step->n_decode_rows;
    if (n_prefill_rows == 0) {
        share->decodes[1] = share->decodes[0];
        share->decodes[0] = (struct decode_time){step->n_rows, seconds};
    }
    if (step->n_decode_rows == 0 || 2 * n_prefill_rows < share->n_rows) {
        return; /* it says little about a step that fills the share */
    }
    /* Part of a step's time is fixed, so scaling its rows to the target goes only part of the way.
     * A quick step thus bounds the right share from below, and a slow one from above. */
    double target =
        fmax(DECODE_STEPS * estimate_decodes(share, step->n_decode_rows), SHORT_GAP_SECONDS);
    double n_scaled = n_prefill_rows * target / seconds;
    double n_rows = seconds > target
                        ? fmin(share->n_rows, n_scaled)
                        : fmax(share->n_rows, fmin(n_scaled, n_prefill_rows * MOST_GROWTH));
    share->n_rows = MAX((int)fmin(n_rows, share->max_rows), share->min_rows);
}
