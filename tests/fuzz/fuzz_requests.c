/* The bodies of TGI's routes, of OpenAI's completions and chats, and of the tokenizer's routes. */
#include "server/api/openai/openai.h"
#include "server/api/tgi/tgi.h"
#include "server/api/tokenize.h"
#include "tests/fuzz/dialect.h"

static const struct dialect *const DIALECTS[] = {
    &TGI_GENERATE, &TGI_GENERATE_STREAM, &TGI_ROOT, &OPENAI_COMPLETIONS, &OPENAI_CHAT, NULL,
};

void fuzz_input(struct text_view input) {
    dialect_fuzz(input, DIALECTS,
                 (answerer *[]){tokenize_encode, tokenize_chat, tokenize_decode, NULL});
}
