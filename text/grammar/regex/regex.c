/* A recursive descent over the syntax that Python's re and ECMA-262 share. */
#include "text/grammar/regex/regex.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"
#include "base/memory.h"
#include "text/grammar/regex/regex_fragment.h"
#include "text/grammar/regex/regex_reader.h"

enum {
    MAX_PATTERN_BYTES = 64 << 10,
    MAX_DEPTH = 64,
    MAX_COUNT = 1000 * 1000,
};

/* Reads letters such as "is-i", up to a colon or parenthesis. */
static bool read_flags(struct regex_reader *reader) {
    bool is_on = true;
    for (; !regex_is_one_of(*reader->at, ":)"); reader->at++) {
        char letter = *reader->at;
        if (letter == '-' && is_on) {
            is_on = false;
        } else if (letter == 'i') {
            reader->flags.ignores_case = is_on;
        } else if (letter == 's') {
            reader->flags.dot_is_all = is_on;
        } else if (!isalpha((unsigned char)letter)) {
            return regex_refuse_feature(reader, reader->at, "this kind of group");
        } else if (letter != 'u') {
            error_set(reader->error, "the flag (?%c) is not supported", letter);
            return regex_locate(reader, reader->at);
        }
    }
    return true;
}

static bool skip_name(struct regex_reader *reader) {
    const char *name = reader->at;
    while (isalnum((unsigned char)*reader->at) || *reader->at == '_' || (*reader->at & 0x80)) {
        reader->at++;
    }
    return (reader->at > name && regex_take(reader, ">")) ||
           regex_refuse(reader, name, "a group's name must be letters, digits and _ before a >");
}

/* What follows "(?". Flags that open no group leave their ")" unread. */
static bool read_extension(struct regex_reader *reader, bool *opens_group) {
    static const char LATE_LOOK[] = "look-ahead, other than right after a leading ^,";
    static const struct {
        const char *opening;
        const char *feature;
    } refused[] = {
        {"=", LATE_LOOK},           {"!", LATE_LOOK},         {"<=", "look-behind"},
        {"<!", "look-behind"},      {">", "an atomic group"}, {"(", "a conditional group"},
        {"P=", "a back-reference"}, {"#", "a comment"},       {"R", "recursion"},
    };
    for (size_t i = 0; i < COUNT_OF(refused); i++) {
        if (regex_is_next(reader, refused[i].opening)) {
            return regex_refuse_feature(reader, reader->at - 2, refused[i].feature);
        }
    }
    if (regex_take(reader, "P<") || regex_take(reader, "<")) {
        return skip_name(reader);
    }
    bool ok = read_flags(reader);
    *opens_group = regex_take(reader, ":");
    return ok;
}

static bool read_alternatives(struct regex_reader *reader, struct fragment *out);

/* Up to and past the parenthesis that closes the one at `place`. */
static bool read_inside(struct regex_reader *reader, const char *place, struct fragment *out) {
    if (++reader->depth > MAX_DEPTH) {
        error_set(reader->error, "groups nest more than %d deep", MAX_DEPTH);
        return regex_locate(reader, place);
    }
    bool ok = read_alternatives(reader, out) &&
              (regex_take(reader, ")") || regex_refuse(reader, place, "the ( is not closed"));
    reader->depth--;
    return ok;
}

/* From after the opening parenthesis. */
static bool read_group(struct regex_reader *reader, struct fragment *out) {
    const char *place = reader->at - 1;
    struct regex_flags outer = reader->flags;
    bool opens_group = true;
    if (regex_take(reader, "?") && !read_extension(reader, &opens_group)) {
        return false;
    }
    if (!opens_group) {
        *out = fragment_empty(TIE_NONE);
        /* Elsewhere, engines disagree on how far they reach. */
        return (place == reader->start || (place == reader->start + 1 && place[-1] == '^'))
                   ? regex_take(reader, ")")
                   : regex_refuse(reader, place,
                                  "flags go at the start, or in a group as in (?i:...)");
    }
    bool ok = read_inside(reader, place, out);
    reader->flags = outer;
    return ok;
}

/* Other braces stand for themselves. */
static bool is_repeat_next(const struct regex_reader *reader) {
    if (*reader->at != '{') {
        return regex_is_one_of(*reader->at, "*+?");
    }
    const char *at = reader->at + 1;
    at += strspn(at, "0123456789");
    at += *at == ',' ? 1 + strspn(at + 1, "0123456789") : 0;
    return *at == '}' && at > reader->at + 1;
}

static bool read_atom(struct regex_reader *reader, struct fragment *out) {
    if (is_repeat_next(reader)) {
        return regex_refuse(reader, reader->at, "there is nothing to repeat");
    }
    if (regex_take(reader, "(")) {
        return read_group(reader, out);
    }
    struct regex_class class = {0};
    bool ok = regex_read_class(reader, &class);
    if (reader->is_forbidding != reader->is_widened) {
        regex_class_widen(&class);
    }
    if (ok) {
        *out = fragment_character(regex_class_term(&class, reader->rules, reader->spelling));
    }
    regex_class_free(&class);
    return ok;
}

static bool read_count(struct regex_reader *reader, int *out) {
    char *stop = NULL;
    long count = strtol(reader->at, &stop, 10);
    if (count > MAX_COUNT) {
        error_set(reader->error, "a count is more than %d", MAX_COUNT);
        return regex_locate(reader, reader->at);
    }
    reader->at = stop;
    *out = (int)count;
    return true;
}

/* From after an opening brace that is_repeat_next has checked. */
static bool read_counts(struct regex_reader *reader, int *min_count, int *max_count) {
    const char *place = reader->at - 1;
    if (regex_is_next(reader, ",")) {
        return regex_refuse(reader, place, "{,n} is ambiguous: write {0,n}");
    }
    if (!read_count(reader, min_count)) {
        return false;
    }
    *max_count = *min_count;
    if (regex_take(reader, ",}")) {
        *max_count = REPEAT_UNBOUNDED;
        return true;
    }
    return (!regex_take(reader, ",") || read_count(reader, max_count)) && regex_take(reader, "}") &&
           (*min_count <= *max_count || regex_refuse(reader, place, "the counts are out of order"));
}

static bool read_repeat(struct regex_reader *reader, struct fragment *item) {
    char sign = *reader->at++;
    int min_count = sign == '+';
    int max_count = sign == '?' ? 1 : REPEAT_UNBOUNDED;
    if (sign == '{' && !read_counts(reader, &min_count, &max_count)) {
        return false;
    }
    if (regex_is_next(reader, "+")) {
        return regex_refuse_feature(reader, reader->at, "a possessive repeat");
    }
    /* A lazy repeat matches the same texts. */
    regex_take(reader, "?");
    *item = fragment_repeat(reader->rules, *item, min_count, max_count);
    return true;
}

static bool read_item(struct regex_reader *reader, struct fragment *out) {
    if (regex_take(reader, "^") || regex_take(reader, "\\A")) {
        *out = fragment_empty(TIE_START);
        return true;
    }
    if (regex_take(reader, "$") || regex_take(reader, "\\Z") || regex_take(reader, "\\z")) {
        *out = fragment_empty(TIE_END);
        return true;
    }
    return read_atom(reader, out) && (!is_repeat_next(reader) || read_repeat(reader, out));
}

static bool read_sequence(struct regex_reader *reader, struct fragment *out) {
    struct fragment *items = NULL;
    size_t n_items = 0;
    size_t capacity = 0;
    bool ok = true;
    while (ok && reader->at < reader->end && !regex_is_one_of(*reader->at, "|)")) {
        items = memory_grow(items, &capacity, n_items + 1, sizeof *items);
        ok = read_item(reader, &items[n_items++]) &&
             (rules_spend(reader->rules, 0) ||
              error_set(reader->error, "the regular expression is too large or too complex"));
    }
    /* From the right, so that what remains after an item is a term already. */
    *out = fragment_empty(TIE_NONE);
    while (ok && n_items > 0) {
        *out = fragment_join(reader->rules, items[--n_items], *out);
    }
    free(items);
    return ok;
}

static bool read_alternatives(struct regex_reader *reader, struct fragment *out) {
    *out = (struct fragment){0};
    do {
        struct fragment sequence;
        if (!read_sequence(reader, &sequence)) {
            return false;
        }
        *out = fragment_either(reader->rules, *out, sequence);
    } while (regex_take(reader, "|"));
    return true;
}

static term any_text(const struct regex_reader *reader) {
    const struct character_range all = {0, LAST_CHARACTER};
    term character = rules_character(reader->rules, &all, 1, reader->spelling);
    return rules_repeat(reader->rules, character, 0, REPEAT_UNBOUNDED);
}

/* Python's $ also matches before a last line feed, so these are the texts in doubt. */
static term ending_in_line_feed(const struct regex_reader *reader) {
    static const struct character_range line_feed = {'\n', '\n'};
    term last = rules_character(reader->rules, &line_feed, 1, reader->spelling);
    return rules_join(reader->rules, any_text(reader), last);
}

/* At the start of the text a look-ahead is a condition on the whole of it, so each adds to what
 * all texts must be, or to what none may be. */
static bool read_look_aheads(struct regex_reader *reader, term *needed, term *forbidden) {
    struct rules *rules = reader->rules;
    while (regex_take(reader, "(?=") || regex_take(reader, "(?!")) {
        reader->is_forbidding = reader->at[-1] == '!';
        struct fragment ahead;
        if (!read_inside(reader, reader->at - strlen("(?="), &ahead)) {
            return false;
        }
        ahead = fragment_join(rules, fragment_empty(TIE_START), ahead);
        term texts = fragment_finish(rules, ahead, any_text(reader));
        if (reader->is_forbidding) {
            if (!reader->is_widened) {
                texts = rules_either(rules, texts, ending_in_line_feed(reader));
            }
            *forbidden = rules_either(rules, *forbidden, texts);
        } else {
            *needed = rules_both(rules, *needed, texts);
        }
        reader->is_forbidding = false;
    }
    return true;
}

/* One alternative of the whole pattern. */
static bool read_branch(struct regex_reader *reader, term *out) {
    struct rules *rules = reader->rules;
    bool is_tied = regex_take(reader, "^") || !reader->is_search;
    term needed = any_text(reader);
    term forbidden = TERM_NOTHING;
    struct fragment rest;
    if ((is_tied && !read_look_aheads(reader, &needed, &forbidden)) ||
        !read_sequence(reader, &rest)) {
        return false;
    }
    rest = fragment_join(rules, fragment_empty(is_tied ? TIE_START : TIE_NONE), rest);
    *out = fragment_finish(rules, rest, reader->is_search ? any_text(reader) : TERM_EMPTY);
    if (needed != any_text(reader)) {
        *out = rules_both(rules, *out, needed);
    }
    if (forbidden != TERM_NOTHING) {
        *out = rules_except(rules, *out, forbidden);
    }
    return true;
}

bool regex_read(struct rules *rules, const char *pattern, size_t n_bytes,
                struct regex_options options, term *out, struct error *error) {
    if (n_bytes > MAX_PATTERN_BYTES) {
        return error_set(error, "the regular expression is longer than %d bytes",
                         MAX_PATTERN_BYTES);
    }
    struct buffer copy = {0};
    buffer_append(&copy, pattern, n_bytes);
    struct regex_reader reader = {.rules = rules,
                                  .spelling = options.spelling,
                                  .is_search = options.is_search,
                                  .is_widened = options.is_widened,
                                  .start = copy.data,
                                  .end = copy.data + n_bytes,
                                  .at = copy.data,
                                  .error = error};
    bool ok;
    *out = TERM_NOTHING;
    do {
        term branch = TERM_NOTHING;
        ok = read_branch(&reader, &branch);
        *out = rules_either(rules, *out, branch);
    } while (ok && regex_take(&reader, "|"));
    if (options.is_widened && memchr(pattern, '$', n_bytes)) {
        *out = rules_either(rules, *out, ending_in_line_feed(&reader));
    }
    ok = ok &&
         (reader.at == reader.end || regex_refuse(&reader, reader.at, "the ) closes no group"));
    buffer_free(&copy);
    return ok;
}
