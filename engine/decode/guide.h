/* Guided decoding for one sequence: its state in a grammar, and the token mask being built for it.
 * It has a fork of the grammar to itself, which sees the same calls (mask, advance, mask, ...)
 * whatever was drafted, since the calls for rejected draft tokens are rolled back. So it passes the
 * grammar's limits, or does not, by its own text alone. The engine's thread uses it, though any may
 * make one. */
#ifndef GANNET_ENGINE_DECODE_GUIDE_H
#define GANNET_ENGINE_DECODE_GUIDE_H

#include "engine/decode/request.h"
#include "text/grammar/grammar.h"

/* A draft token whose advance and mask are done, under checkpoints. */
struct guide_draft {
    int32_t token;
    struct matcher matcher; /* past it */
    int before_advance;
    int before_mask;
};

struct guide {
    struct matcher matcher; /* past the accepted tokens */
    bool is_forked;         /* not until it runs, so that a waiting sequence holds no caches */
    enum finish failure;    /* why there is no mask, or FINISH_NONE */
    struct mask_progress progress;
    uint32_t *mask;
    bool has_mask; /* a finished one, for `matcher` */
    struct guide_draft *drafts;
    size_t draft_capacity;
    int n_drafts;
    int n_accepted; /* of the drafts */
};

/* Takes a share of the grammar. */
struct guide *guide_new(struct grammar *grammar);
/* Harmless for NULL. */
void guide_free(struct guide *guide);

/* Writes the next token's mask, which allows the request's stop tokens only where the text may end.
 * False, and the mask is not to be used, if the grammar has failed or the mask needs another call.
 */
bool guide_fill_mask(struct guide *guide, const struct request *request, double deadline_seconds,
                     uint32_t *mask, int n_words);
/* Writes a mask for the sample after each draft token. One that cannot be finished in time is
 * empty. */
void guide_fill_draft_masks(struct guide *guide, const struct request *request,
                            const int32_t *tokens, int n_tokens, double deadline_seconds,
                            uint32_t *masks, int n_words);
/* How many of the draft tokens the grammar allows, with more to come after them. */
int guide_count_allowed(struct guide *guide, const int32_t *tokens, int n_tokens);
/* Moves past a sampled token, and says if that ends the text. */
enum finish guide_accept(struct guide *guide, int32_t token);
/* The memory that it shares with no other guide; 0 for NULL. */
size_t guide_count_bytes(const struct guide *guide);

#endif
