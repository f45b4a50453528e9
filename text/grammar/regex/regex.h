/* Compiles a regular expression to a term. What it cannot enforce is refused by name. Any thread.
 */
#ifndef GANNET_TEXT_GRAMMAR_REGEX_REGEX_H
#define GANNET_TEXT_GRAMMAR_REGEX_REGEX_H

#include "base/error.h"
#include "text/grammar/rules.h"

struct regex_options {
    enum spelling spelling;
    /* Without ^ and $ the pattern may match any part of the text, as JSON Schema's does. */
    bool is_search;
    /* Takes every text that either dialect may match, and not only those that both do. Its
     * complement is then sure to match in neither. */
    bool is_widened;
};

/* `pattern` is UTF-8. */
bool regex_read(struct rules *rules, const char *pattern, size_t n_bytes,
                struct regex_options options, term *out, struct error *error);

#endif
