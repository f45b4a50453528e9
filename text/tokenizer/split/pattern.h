/* The regular expressions of tokenizer.json, which are written for Oniguruma, compiled by PCRE2.
 * Syntax that the two read differently is translated or refused. Any thread. */
#ifndef GANNET_TEXT_TOKENIZER_SPLIT_PATTERN_H
#define GANNET_TEXT_TOKENIZER_SPLIT_PATTERN_H

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "base/error.h"

/* Unicode's Alphabetic, marks, digits and connectors, as the inside of a class. PCRE2's own \w
 * lacks the marks, and has every kind of number. The ranges are the enclosed letters. */
#define PATTERN_WORD_CHARACTERS                                                                    \
    "\\p{L}\\p{M}\\p{Nd}\\p{Nl}\\p{Pc}\\x{24B6}-\\x{24E9}\\x{1F130}-\\x{1F149}"                    \
    "\\x{1F150}-\\x{1F169}\\x{1F170}-\\x{1F189}"

/* The caller frees the result with pcre2_code_free. */
pcre2_code *pattern_compile(const char *source, bool is_literal, struct error *error);
/* Puts PCRE2's words for one of its error codes in `error`, and returns false. */
bool pattern_error(int code, struct error *error);

#endif
