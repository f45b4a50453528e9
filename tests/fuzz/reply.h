/* Plays the model's part for a prepared completion, and checks what its dialect writes. */
#ifndef GANNET_TESTS_FUZZ_REPLY_H
#define GANNET_TESTS_FUZZ_REPLY_H

#include "server/api/dialect.h"

/* Each choice follows its grammar or, without one, spells `script` a byte a token. The reply must
 * be JSON, or events that hold JSON. */
void reply_check(const struct dialect *dialect, void *state, const struct served_model *model,
                 const struct completion *completion, struct text_view script, unsigned seed);

#endif
