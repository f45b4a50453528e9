/* Speculative decoding passes token ids between the draft model and the target model, so this
 * checks that their tokenizers agree. Any thread. */
#ifndef GANNET_TEXT_TOKENIZER_DRAFT_TOKENIZER_H
#define GANNET_TEXT_TOKENIZER_DRAFT_TOKENIZER_H

#include "text/tokenizer/tokenizer.h"

/* Compares the folder's tokenizer with `own`, and names the first difference. An id that both have
 * must spell the same bytes, and one that only one has must be a special token. */
bool draft_tokenizer_check(const struct tokenizer *own, const char *draft_folder,
                           struct error *error);

#endif
