#include "engine/decode/speculation.h"

#include <math.h>
#include <sys/param.h>

#include "engine/decode/guide.h"

/* However cheap a row is, a long context makes it dearer. */
static const float LEAST_CHANCE = 0.12F;

/* Returns the tokens that the draft should gain, less their cost. */
static float shorten(struct draft *draft, int max_count, float cost) {
    float chance = 1;
    float gain = 0;
    int count = 0;
    for (; count < MIN(draft->n_wanted, max_count); count++) {
        chance *= draft->acceptance[count];
        if (chance <= cost) {
            break;
        }
        gain += chance - cost;
    }
    draft->n_wanted = count;
    return gain;
}

bool speculation_weigh(const struct speculation *speculation, struct draft *const *drafts,
                       int n_drafts, int n_running, int n_spare_rows) {
    speculation->proposer->calls->estimate(speculation->proposer, drafts, n_drafts);
    /* A row gains a token for one sequence, and delays them all. */
    float rows_cost = (float)n_running * speculation->costs.row;
    float cost = fmaxf(rows_cost / (1 + rows_cost), LEAST_CHANCE) + speculation->costs.token;
    float gain = 0;
    for (int i = 0; i < n_drafts; i++) {
        gain += shorten(drafts[i], MIN(speculation->max_draft_tokens, n_spare_rows), cost);
        n_spare_rows -= drafts[i]->n_wanted;
    }
    return gain > speculation->costs.step * (float)n_running;
}

bool speculation_propose(const struct speculation *speculation, struct draft *const *drafts,
                         int n_drafts, struct error *error) {
    if (!speculation->proposer->calls->propose(speculation->proposer, drafts, n_drafts, error)) {
        return false;
    }
    for (int i = 0; i < n_drafts; i++) {
        struct draft *draft = drafts[i];
        if (draft->guide != NULL) {
            draft->count =
                guide_count_allowed(draft->guide, draft->tokens + draft->n_tokens, draft->count);
        }
    }
    return true;
}
