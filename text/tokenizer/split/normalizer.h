/* The "normalizer" section of tokenizer.json: rewrites the text (NFC, Prepend, Replace) before it
 * is pre-tokenized. Read-only once read. */
#ifndef GANNET_TEXT_TOKENIZER_SPLIT_NORMALIZER_H
#define GANNET_TEXT_TOKENIZER_SPLIT_NORMALIZER_H

#include "text/tokenizer/split/piece.h"
#include "text/tokenizer/split/section.h"

enum normalizer_kind {
    NORMALIZE_NFC,
    NORMALIZE_PREPEND, /* of `replacement.content` */
    NORMALIZE_REPLACE,
};

struct normalizer_step {
    enum normalizer_kind kind;
    struct replacement replacement;
};

struct normalizer {
    struct normalizer_step steps[SECTION_MAX_STEPS];
    int n_steps;
    size_t growth; /* the most that the Replace steps can multiply a length by */
};

bool normalizer_read(struct normalizer *normalizer, const cJSON *root, struct error *error);
/* The result is `piece` itself, or lies in one of the buffers. */
struct piece normalizer_apply(const struct normalizer *normalizer, struct piece piece,
                              struct piece_buffer buffers[2]);

#endif
