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
        free(guide->drafts);
        free(guide);
    }
}

size_t guide_count_bytes(const struct guide *guide) {
    return guide != NULL && guide->is_forked ? grammar_count_bytes(guide->matcher.grammar) : 0;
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

/* Leaves the grammar as if no draft had been tried: just after the last accepted token. */
static void prepare(struct guide *guide) {
    struct grammar *grammar = guide->matcher.grammar;
    if (!guide->is_forked) {
        guide->matcher = matcher_start(grammar_fork(grammar));
        guide->is_forked = true;
        grammar_release(grammar);
    } else if (guide->n_drafts > 0) {
        int n_accepted = guide->n_accepted;
        grammar_roll_back(grammar, n_accepted > 0 ? guide->drafts[n_accepted - 1].before_mask
                                                  : guide->drafts[0].before_advance);
        grammar_commit(grammar);
        guide->n_drafts = 0;
        guide->n_accepted = 0;
    }
}

static void work_on_mask(struct guide *guide, double deadline_seconds) {
    if (!matcher_work_on_mask(guide->matcher, deadline_seconds, &guide->progress, guide->mask)) {
        guide->failure = FINISH_GRAMMAR_LIMIT;
    } else if (!guide->progress.is_paused) {
        guide->has_mask = true;
        matcher_compact(&guide->matcher);
    }
}

bool guide_fill_mask(struct guide *guide, const struct request *request, double deadline_seconds,
                     uint32_t *mask, int n_words) {
    prepare(guide);
    if (guide->mask == NULL) {
        guide->mask = memory_new(n_words, sizeof(*mask));
    }
    if (!guide->has_mask && guide->failure == FINISH_NONE) {
        work_on_mask(guide, deadline_seconds);
    }
    if (!guide->has_mask) {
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

/* Makes the calls that accepting the token and masking after it would, or else none. */
static bool try_draft(struct guide *guide, int32_t token, double deadline_seconds, uint32_t *mask) {
    struct grammar *grammar = guide->matcher.grammar;
    struct guide_draft draft = {
        .token = token,
        .matcher =
            guide->n_drafts > 0 ? guide->drafts[guide->n_drafts - 1].matcher : guide->matcher,
        .before_advance = grammar_checkpoint(grammar),
    };
    bool goes_on = matcher_advance(&draft.matcher, token) && !matcher_is_complete(draft.matcher);
    draft.before_mask = grammar_checkpoint(grammar);
    struct mask_progress progress = {0};
    if (!goes_on || !matcher_work_on_mask(draft.matcher, deadline_seconds, &progress, mask) ||
        progress.is_paused || grammar_needs_compaction(grammar)) {
        grammar_roll_back(grammar, draft.before_advance);
        return false;
    }
    guide->drafts = memory_grow(guide->drafts, &guide->draft_capacity, guide->n_drafts + 1,
                                sizeof(*guide->drafts));
    guide->drafts[guide->n_drafts++] = draft;
    return true;
}

void guide_fill_draft_masks(struct guide *guide, const struct request *request,
                            const int32_t *tokens, int n_tokens, double deadline_seconds,
                            uint32_t *masks, int n_words) {
    REQUIRE(guide->has_mask && guide->n_drafts == 0);
    for (int i = 0; i < n_tokens; i++, masks += n_words) {
        if (guide->n_drafts == i && try_draft(guide, tokens[i], deadline_seconds, masks)) {
            mask_stop_tokens(guide->drafts[i].matcher, request, masks);
        } else {
            memset(masks, 0, n_words * sizeof(*masks));
        }
    }
}

int guide_count_allowed(struct guide *guide, const int32_t *tokens, int n_tokens) {
    if (n_tokens == 0 || guide->progress.is_paused) {
        return 0;
    }
    prepare(guide);
    struct matcher matcher = guide->matcher;
    int checkpoint = grammar_checkpoint(matcher.grammar);
    int n_allowed = 0;
    while (n_allowed < n_tokens && matcher_advance(&matcher, tokens[n_allowed]) &&
           !matcher_is_complete(matcher)) {
        n_allowed++;
    }
    grammar_roll_back(matcher.grammar, checkpoint);
    return n_allowed;
}

enum finish guide_accept(struct guide *guide, int32_t token) {
    guide->has_mask = false;
    if (guide->n_accepted < guide->n_drafts) {
        const struct guide_draft *draft = &guide->drafts[guide->n_accepted];
        if (draft->token == token) {
            guide->matcher = draft->matcher;
            guide->n_accepted++;
            return FINISH_NONE;
        }
        grammar_roll_back(guide->matcher.grammar, draft->before_advance);
    }
    grammar_commit(guide->matcher.grammar);
    guide->n_drafts = 0;
    guide->n_accepted = 0;
    if (!matcher_advance(&guide->matcher, token)) {
        return FINISH_GRAMMAR_LIMIT; /* its mask allowed it, so only a limit can refuse it */
    }
    return matcher_is_complete(guide->matcher) ? FINISH_GRAMMAR : FINISH_NONE;
}
