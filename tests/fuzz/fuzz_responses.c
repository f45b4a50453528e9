/* The body of /v1/responses. */
#include "server/api/openai/responses.h"
#include "tests/fuzz/dialect.h"

void fuzz_input(struct text_view input) {
    dialect_fuzz(input, (const struct dialect *[]){&OPENAI_RESPONSES, NULL}, (answerer *[]){NULL});
}
