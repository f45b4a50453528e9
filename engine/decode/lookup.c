#include "engine/decode/lookup.h"

#include <stdlib.h>
#include <sys/param.h>

#include "base/memory.h"

enum {
    SHORTEST_MATCH = 2,
    LONGEST_MATCH = 6,
};

/* The last `n_matched` of a sequence's first `n_seen` tokens also stand just before `source`. */
struct match {
    int n_seen;
    int source;
    int n_matched;
    float rates[LONGEST_MATCH + 1]; /* of acceptance after a match of each length */
};

static const struct match NEW_MATCH = {.rates = {0, 0, 0.15F, 0.3F, 0.45F, 0.6F, 0.8F}};

/* Finds the longest earlier copy of the last tokens, and of equal ones the latest. */
static void find_match(struct match *match, const int32_t *tokens, int n_tokens) {
    const int32_t *last = tokens + n_tokens - 1;
    for (int end = n_tokens - 2; end > 0 && match->n_matched < LONGEST_MATCH; end--) {
        if (tokens[end] != *last) {
            continue;
        }
        int length = 1;
        while (length < MIN(LONGEST_MATCH, end + 1) && tokens[end - length] == last[-length]) {
            length++;
        }
        if (length >= SHORTEST_MATCH && length > match->n_matched) {
            match->n_matched = length;
            match->source = end + 1;
        }
    }
}

static void follow_text(struct match *match, const int32_t *tokens, int n_tokens) {
    if (match->n_seen == n_tokens) {
        return;
    }
    for (int i = match->n_seen; i < n_tokens && match->n_matched > 0; i++) {
        bool is_hit = tokens[i] == tokens[match->source++];
        proposer_note_result(&match->rates[match->n_matched], is_hit);
        match->n_matched = is_hit ? MIN(match->n_matched + 1, LONGEST_MATCH) : 0;
    }
    match->n_seen = n_tokens;
    find_match(match, tokens, n_tokens);
}

static void estimate(struct proposer *proposer, struct draft *const *drafts, int n_drafts) {
    (void)proposer;
    for (int i = 0; i < n_drafts; i++) {
        struct draft *draft = drafts[i];
        if (draft->state == NULL) {
            draft->state = memory_copy(&NEW_MATCH, 1, sizeof(NEW_MATCH));
        }
        struct match *match = draft->state;
        follow_text(match, draft->tokens, draft->n_tokens);
        for (int j = 0; j < MAX_DRAFT_TOKENS && match->n_matched > 0; j++) {
            draft->acceptance[j] = match->rates[MIN(match->n_matched + j, LONGEST_MATCH)];
        }
    }
}

static bool propose(struct proposer *proposer, struct draft *const *drafts, int n_drafts,
                    struct error *error) {
    (void)proposer;
    (void)error;
    for (int i = 0; i < n_drafts; i++) {
        struct draft *draft = drafts[i];
        const struct match *match = draft->state;
        /* A copy that runs into its own draft tokens repeats them, as the text would. */
        for (; draft->count < draft->n_wanted; draft->count++) {
            draft->tokens[draft->n_tokens + draft->count] =
                draft->tokens[match->source + draft->count];
        }
    }
    return true;
}

static void close_lookup(struct proposer *proposer) {
    free(proposer);
}

struct proposer *lookup_open(void) {
    static const struct proposer_calls calls = {estimate, propose, close_lookup};
    return memory_copy(&(struct proposer){.calls = &calls}, 1, sizeof(struct proposer));
}
