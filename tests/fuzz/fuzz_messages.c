/* The body of /v1/messages and /v1/messages/count_tokens. */
#include "server/api/anthropic/anthropic.h"
#include "tests/fuzz/dialect.h"

void fuzz_input(struct text_view input) {
    dialect_fuzz(input, (const struct dialect *[]){&ANTHROPIC_MESSAGES, NULL},
                 (answerer *[]){anthropic_count_tokens, NULL});
}
