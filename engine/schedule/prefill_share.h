/* The prefill share: how many rows prefill may add to a step in which other sequences decode. More
 * rows finish prompts sooner, and lengthen the gap between the others' tokens.
 *
 * The share follows measured step times, so it suits the model, the device and the contexts. It is
 * the most that keeps such a step within three times what its decodes take alone, or 25 ms if
 * that is longer. It never falls below min_prefill_share, under which the GEMMs lose speed. */
#ifndef GANNET_ENGINE_SCHEDULE_PREFILL_SHARE_H
#define GANNET_ENGINE_SCHEDULE_PREFILL_SHARE_H

#include "engine/schedule/step.h"

struct decode_time {
    int n_rows;
    double seconds;
};

struct prefill_share {
    int n_rows;
    int min_rows;
    int max_rows;
    struct decode_time decodes[2]; /* the last two steps without prefill */
};

void prefill_share_init(struct prefill_share *share, const struct step_limits *limits);
/* The most rows for a step with these decodes. A large one ends with a whole tile of the GEMMs,
 * since a part of one costs as much. */
int prefill_share_count_rows(const struct prefill_share *share, int n_decode_rows);
/* The step need not have been planned with the present share. */
void prefill_share_note(struct prefill_share *share, const struct step *step, double seconds);

#endif
