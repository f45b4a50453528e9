/* The patterns of tokenizer.json, which are written for Oniguruma, compiled by PCRE2. Syntax that
 * the two read differently is translated or refused. Any thread. */
#ifndef GANNET_TEXT_TOKENIZER_SPLIT_PATTERN_H
#define GANNET_TEXT_TOKENIZER_SPLIT_PATTERN_H

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "base/error.h"

/* The result never matches an empty text. The caller frees it with pcre2_code_free. */
pcre2_code *pattern_compile(const char *source, bool is_literal, struct error *error);
/* Puts PCRE2's words for one of its error codes in `error`, and returns false. */
bool pattern_error(int code, struct error *error);

#endif
