/* A sequence's place in its grammar, and the mask being built for it. The engine's thread uses it,
 * though any may make one. */
#ifndef GANNET_ENGINE_DECODE_GUIDE_H
#define GANNET_ENGINE_DECODE_GUIDE_H

#include "engine/decode/request.h"
#include "text/grammar/grammar.h"

struct guide {
    struct matcher matcher; /* past the committed tokens */
    enum finish failure;    /* why there is no mask, or FINISH_NONE */
    struct mask_progress progress;
    uint32_t *mask;
};

/* Takes a share of the grammar. */
struct guide *guide_new(struct grammar *grammar);
/* Harmless for NULL. */
void guide_free(struct guide *guide);

/* Writes the next draw's mask, which allows the request's stop tokens only where the text may end.
 * False, and the mask is not to be used, if the grammar has failed or the mask needs another call.
 */
bool guide_fill_mask(struct guide *guide, const struct request *request, double deadline_seconds,
                     uint32_t *mask, int n_words);
/* Writes a mask for the draw after each guess. One that cannot be finished in time is empty. */
void guide_fill_guess_masks(const struct guide *guide, const struct request *request,
                            const int32_t *guesses, int n_guesses, double deadline_seconds,
                            uint32_t *masks, int n_words);
/* How many of the guesses the grammar allows, with more to come after them. */
int guide_count_allowed(const struct guide *guide, const int32_t *guesses, int n_guesses);
/* Moves past a drawn token, and says if that ends the text. */
enum finish guide_accept(struct guide *guide, int32_t token);

#endif
