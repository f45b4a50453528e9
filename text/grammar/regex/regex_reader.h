/* The regex parser's cursor and errors, and the parsing of atoms that match one character:
 * literals, escapes, the dot and bracket classes. One thread at a time uses a reader. */
#ifndef GANNET_TEXT_GRAMMAR_REGEX_REGEX_READER_H
#define GANNET_TEXT_GRAMMAR_REGEX_REGEX_READER_H

#include "base/error.h"
#include "text/grammar/regex/regex_class.h"

struct regex_flags {
    bool ignores_case;
    bool dot_is_all;
};

struct regex_reader {
    struct rules *rules;
    enum spelling spelling;
    bool is_search;
    bool is_widened;
    /* A copy of the pattern, with a NUL at `end` that stops every look ahead. */
    const char *start;
    const char *end;
    const char *at;
    struct regex_flags flags;
    bool is_forbidding; /* inside a negative look-ahead */
    int depth;
    size_t n_ranges; /* of its Unicode classes so far */
    struct error *error;
};

/* These three return false. The first adds the place to the message, in characters from 1. */
bool regex_locate(const struct regex_reader *reader, const char *place);
bool regex_refuse(const struct regex_reader *reader, const char *place, const char *cause);
bool regex_refuse_feature(const struct regex_reader *reader, const char *place,
                          const char *feature);

bool regex_is_next(const struct regex_reader *reader, const char *text);
/* Moves past the text if it is next. */
bool regex_take(struct regex_reader *reader, const char *text);
/* False for NUL. */
bool regex_is_one_of(char byte, const char *set);

/* `class` starts empty, and the caller frees it even after a failure. */
bool regex_read_class(struct regex_reader *reader, struct regex_class *class);

#endif
