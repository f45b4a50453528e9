/* The "slow" tokenizer layout, vocab.json and merges.txt, converted to the tokenizer.json that
 * transformers would build. Those files hold no pipeline; the tokenizer's class implies it.
 * Any thread. */
#ifndef GANNET_TEXT_TOKENIZER_FILES_VOCAB_MERGES_H
#define GANNET_TEXT_TOKENIZER_FILES_VOCAB_MERGES_H

#include "text/tokenizer/files/tokenizer_config.h"

/* Also tells `config` what the class implies. The caller frees the tree with cJSON_Delete. Messages
 * start with a path. */
cJSON *vocab_merges_convert(const char *folder, struct tokenizer_config *config,
                            struct error *error);

#endif
