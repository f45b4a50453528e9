/* What the dialects' fuzzers share. An input's parts are a body and what the model says. What is
 * accepted must keep the promises of engine/decode/request.h, and every reply must be JSON. */
#ifndef GANNET_TESTS_FUZZ_DIALECT_H
#define GANNET_TESTS_FUZZ_DIALECT_H

#include "server/api/answer.h"
#include "server/api/dialect.h"
#include "tests/fuzz/harness.h"

/* Both lists end with NULL, and the first dialect writes the answerers' refusals. */
void dialect_fuzz(struct text_view input, const struct dialect *const *dialects,
                  answerer *const *answerers);

#endif
