/* A proposer that runs a smaller model, as an engine core of its own. Each round of draft tokens is
 * a short request there, which resumes the KV pages of the round before. It samples with the
 * sequence's own seed, so two models that nearly agree pick the same tokens at any temperature.
 *
 * It drafts only for the oldest sequences whose contexts fit its pool together. Drafting for more
 * would evict each one's pages before their next use, and prefill every context in every step. */
#ifndef GANNET_ENGINE_DRAFT_MODEL_H
#define GANNET_ENGINE_DRAFT_MODEL_H

#include "engine/core.h"

/* The core outlives the proposer. `vocabulary` is that of the model that verifies. */
struct proposer *draft_model_open(struct core *core, int vocabulary);

#endif
