#include "engine/decode/guide.h"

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

static void mask_stop_tokens(struct matcher matcher, const struct request *request,
                             uint32_t *mask) {
    uint32_t may_end = matcher_may_end(matcher);
    for (int i = 0; i < request->n_stop_tokens; i++) {
        uint32_t *word = &mask[request->stop_tokens[i] / MASK_WORD_BITS];
        int bit = request->stop_tokens[i] % MASK_WORD_BITS;
        *word = (*word & ~(1U << bit)) | may_end << bit;
    }
}

static bool is_empty(const uint32_t *mask, int n_words) {
    for (int i = 0; i < n_words; i++) {
        if (mask[i] != 0) {
            return false;
        }
    }
    return true;
}

bool guide_fill_mask(struct guide *guide, const struct request *request, double deadline_seconds,
                     uint32_t *mask, int n_words) {
    if (guide->mask == NULL) {
        guide->mask = memory_new(n_words, sizeof(*mask));
    }
    bool ok = matcher_work_on_mask(guide->matcher, deadline_seconds, &guide->progress, guide->mask);
    guide->failure = ok ? FINISH_NONE : FINISH_GRAMMAR_LIMIT;
    if (!ok || guide->progress.is_paused) {
        return false;
    }
    memcpy(mask, guide->mask, n_words * sizeof(*mask));
    mask_stop_tokens(guide->matcher, request, mask);
    if (is_empty(mask, n_words)) {
        guide->failure =
            is_empty(guide->mask, n_words) ? FINISH_GRAMMAR_LIMIT : FINISH_GRAMMAR_BLOCKED;
    }
    return guide->failure == FINISH_NONE;
}

void guide_fill_guess_masks(const struct guide *guide, const struct request *request,
                            const int32_t *guesses, int n_guesses, double deadline_seconds,
                            uint32_t *masks, int n_words) {
    struct matcher matcher = guide->matcher;
    bool is_filled = true;
    for (int i = 0; i < n_guesses; i++, masks += n_words) {
        struct mask_progress progress = {0};
        is_filled = is_filled && matcher_advance(&matcher, guesses[i]) &&
                    matcher_work_on_mask(matcher, deadline_seconds, &progress, masks) &&
                    !progress.is_paused;
        if (is_filled) {
            mask_stop_tokens(matcher, request, masks);
        } else {
            memset(masks, 0, n_words * sizeof(*masks));
        }
    }
}

int guide_count_allowed(const struct guide *guide, const int32_t *guesses, int n_guesses) {
    struct matcher matcher = guide->matcher;
    int n_allowed = 0;
    while (n_allowed < n_guesses && matcher_advance(&matcher, guesses[n_allowed]) &&
           !matcher_is_complete(matcher)) {
        n_allowed++;
    }
    return n_allowed;
}

enum finish guide_accept(struct guide *guide, int32_t token) {
    if (!matcher_advance(&guide->matcher, token)) {
        return FINISH_GRAMMAR_LIMIT; /* its mask allowed it, so only a limit can refuse it */
    }
    return matcher_is_complete(guide->matcher) ? FINISH_GRAMMAR : FINISH_NONE;
}
