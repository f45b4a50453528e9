/* Guesses from a smaller model, which runs as a core of its own. Each round of guesses is a short
 * request there that resumes the pages of the round before. It draws with the sequence's own seed,
 * so two models that nearly agree pick the same tokens at any temperature. One thread at a time. */
#ifndef GANNET_ENGINE_DECODE_DRAFT_H
#define GANNET_ENGINE_DECODE_DRAFT_H

#include "base/error.h"
#include "engine/schedule/step.h"

struct core;

struct draft {
    struct core *core;
    int vocabulary; /* of the model that checks the guesses */
    bool has_failed;
    struct error error;
};

/* The `draft` of a guesser, with a struct draft as its context. */
void draft_guess(void *context, const struct step *step);

#endif
