#include "engine/guide.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

struct guide *guide_new(struct grammar *grammar) {
    struct guide *guide = memory_new(1, sizeof(*guide));
    guide->matcher = matcher_start(grammar_share(grammar));
    return guide;
}

void guide_free(struct guide *guide) {
    if (guide != NULL) {
        grammar_release(guide->matcher.grammar);
        free(guide->mask);
        free(guide);
    }
}

bool guide_fill_mask(struct guide *guide, const struct request *request, double deadline_seconds,
                     uint32_t *mask, int n_words) {
    if (guide->mask == NULL) {
        guide->mask = memory_new(n_words, sizeof(*mask));
    }
    guide->has_failed =
        !matcher_work_on_mask(guide->matcher, deadline_seconds, &guide->progress, guide->mask);
    if (guide->has_failed || guide->progress.is_paused) {
        return false;
    }
    memcpy(mask, guide->mask, n_words * sizeof(*mask));
    uint32_t may_end = matcher_may_end(guide->matcher);
    for (int i = 0; i < request->n_stop_tokens; i++) {
        uint32_t *word = &mask[request->stop_tokens[i] / MASK_WORD_BITS];
        int bit = request->stop_tokens[i] % MASK_WORD_BITS;
        *word = (*word & ~(1U << bit)) | may_end << bit;
    }
    guide->has_failed = true;
    for (int i = 0; i < n_words && guide->has_failed; i++) {
        guide->has_failed = mask[i] == 0;
    }
    return !guide->has_failed;
}

enum finish guide_accept(struct guide *guide, int32_t token) {
    if (!matcher_advance(&guide->matcher, token)) {
        return FINISH_GRAMMAR_LIMIT; /* its mask allowed it, so only a limit can refuse it */
    }
    return matcher_is_complete(guide->matcher) ? FINISH_GRAMMAR : FINISH_NONE;
}
