/* A recursive descent over the syntax that Python's re and ECMA-262 share. */
#include "engine/grammar/regex.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "base/buffer.h"
#include "base/memory.h"
#include "engine/grammar/regex_class.h"
#include "engine/grammar/regex_fragment.h"

enum {
    MAX_PATTERN_BYTES = 64 << 10,
    MAX_DEPTH = 64,
    MAX_COUNT = 1000 * 1000,
    /* Work is counted in the ranges of Unicode classes. */
    MAX_WORK = 1 << 18,
    WORK_PER_CASE_FOLD = 64,
    NOT_A_CHARACTER = -1,
};

struct flags {
    bool ignores_case;
    bool dot_is_all;
};

struct reader {
    struct rules *rules;
    struct regex_options options;
    /* A copy of the pattern, with a NUL at `end` that stops every look ahead. */
    const char *start;
    const char *end;
    const char *at;
    struct flags flags;
    bool is_forbidding; /* inside a negative look-ahead */
    int depth;
    size_t work;
    struct error *error;
};

/* Adds the place to the message, in characters from 1. */
static bool locate(const struct reader *reader, const char *place) {
    size_t position = 1;
    for (const char *byte = reader->start; byte < place; byte++) {
        position += (*byte & 0xC0) != 0x80;
    }
    return error_prefix(reader->error, "regular expression, at character %zu", position);
}

static bool refuse(const struct reader *reader, const char *place, const char *cause) {
    error_set(reader->error, "%s", cause);
    return locate(reader, place);
}

static bool refuse_feature(const struct reader *reader, const char *place, const char *feature) {
    error_set(reader->error, "%s is not supported", feature);
    return locate(reader, place);
}

static bool is_next(const struct reader *reader, const char *text) {
    return strncmp(reader->at, text, strlen(text)) == 0;
}

static bool take(struct reader *reader, const char *text) {
    bool found = is_next(reader, text);
    reader->at += found ? strlen(text) : 0;
    return found;
}

static bool is_one_of(char byte, const char *set) {
    return byte != '\0' && strchr(set, byte) != NULL;
}

static bool spend(struct reader *reader, size_t work) {
    reader->work += work;
    return reader->work <= MAX_WORK ||
           refuse(reader, reader->at, "there are too many Unicode classes or letters under (?i)");
}

static bool read_literal(struct reader *reader, int32_t *out) {
    ptrdiff_t width = utf8proc_iterate((const uint8_t *)reader->at, reader->end - reader->at, out);
    if (width <= 0) {
        return refuse(reader, reader->at,
                      reader->at == reader->end ? "it ends too early" : "it is not UTF-8");
    }
    reader->at += width;
    return true;
}

/* The value of exactly `n_digits` hexadecimal digits, or -1. */
static long read_hex(const char *text, size_t n_digits) {
    char digits[9] = "";
    for (size_t i = 0; i < n_digits; i++) {
        if (i + 1 == sizeof digits || !isxdigit((unsigned char)text[i])) {
            return -1;
        }
        digits[i] = text[i];
    }
    return n_digits > 0 ? strtol(digits, NULL, 16) : -1;
}

/* \xXX, \uXXXX, \u{X...} and \UXXXXXXXX, from after the letter. */
static bool read_code(struct reader *reader, char letter, int32_t *out) {
    const char *place = reader->at - 2;
    bool has_braces = letter == 'u' && take(reader, "{");
    size_t n_digits = letter == 'x' ? 2 : letter == 'u' ? 4 : 8;
    if (has_braces) {
        n_digits = strcspn(reader->at, "}");
    }
    long code = read_hex(reader->at, n_digits);
    reader->at += code >= 0 ? n_digits : 0;
    if (code < 0 || code > LAST_CHARACTER || (has_braces && !take(reader, "}"))) {
        return refuse(reader, place, "the escape does not spell a character in hexadecimal");
    }
    long low = is_next(reader, "\\u") ? read_hex(reader->at + 2, 4) : -1;
    if (code >= 0xD800 && code <= 0xDBFF && low >= 0xDC00 && low <= 0xDFFF) {
        code = 0x10000 + ((code - 0xD800) << 10) + (low - 0xDC00);
        reader->at += strlen("\\uXXXX");
    }
    *out = (int32_t)code;
    return true;
}

/* From after \p or \P. */
static bool read_category(struct reader *reader, struct regex_class *class) {
    const char *place = reader->at - 2;
    if (reader->flags.ignores_case) {
        return refuse_feature(reader, place, "\\p under (?i)");
    }
    size_t n_bytes = take(reader, "{") ? strcspn(reader->at, "}") : 0;
    if (reader->at[n_bytes] != '}' || !regex_class_add_category(class, reader->at, n_bytes)) {
        return refuse_feature(reader, place,
                              "a Unicode property other than a general category, as in \\p{Lu},");
    }
    reader->at += n_bytes + 1;
    return true;
}

static bool read_class_escape(struct reader *reader, char letter, struct regex_class *class) {
    struct regex_class named = {0};
    char lower = (char)tolower(letter);
    bool ok = true;
    if (lower == 'p') {
        ok = read_category(reader, &named);
    } else {
        regex_class_add_shorthand(&named, lower);
    }
    if (letter != lower) {
        regex_class_negate(&named);
    }
    ok = ok && spend(reader, regex_class_size(&named));
    regex_class_absorb(class, &named);
    return ok;
}

/* Gives one character, or else adds an escape's class to `class` and gives NOT_A_CHARACTER. */
static bool read_member(struct reader *reader, struct regex_class *class, int32_t *out) {
    static const char control_letters[] = "tnvfr";
    const char *place = reader->at;
    if (!take(reader, "\\") || !isalnum((unsigned char)*reader->at)) {
        return read_literal(reader, out);
    }
    char letter = *reader->at++;
    *out = NOT_A_CHARACTER;
    if (is_one_of(letter, "dDwWsSpP")) {
        return read_class_escape(reader, letter, class);
    }
    if (is_one_of(letter, "xuU")) {
        return read_code(reader, letter, out);
    }
    if (is_one_of(letter, control_letters)) {
        *out = '\t' + (int32_t)(strchr(control_letters, letter) - control_letters);
        return true;
    }
    if (letter == '0') {
        *out = 0;
        return !isdigit((unsigned char)*reader->at) ||
               refuse_feature(reader, place, "an octal escape");
    }
    if (isdigit(letter) || letter == 'k') {
        return refuse_feature(reader, place, "a back-reference");
    }
    error_set(reader->error, "the %s \\%c is not supported",
              is_one_of(letter, "bB") ? "word boundary" : "escape", letter);
    return locate(reader, place);
}

static bool read_bracketed_member(struct reader *reader, struct regex_class *class, int32_t *out) {
    *out = '\b';
    if (is_next(reader, "[:")) {
        const char *name = reader->at + 2;
        if (strncmp(name + strspn(name, "abcdefghijklmnopqrstuvwxyz"), ":]", 2) == 0) {
            return refuse_feature(reader, reader->at, "a POSIX class, such as [:alpha:],");
        }
    }
    return take(reader, "\\b") || read_member(reader, class, out);
}

/* One member or range. Escapes' classes go to `named`, which case does not affect. */
static bool read_range(struct reader *reader, struct regex_class *spelt,
                       struct regex_class *named) {
    const char *place = reader->at;
    int32_t first = 0;
    if (!read_bracketed_member(reader, named, &first)) {
        return false;
    }
    if (first == NOT_A_CHARACTER) {
        /* As in [\w-.], a hyphen beside a class stands for itself. */
        if (take(reader, "-")) {
            regex_class_add_range(spelt, '-', '-');
        }
        return true;
    }
    int32_t last = first;
    if (!is_next(reader, "-]") && take(reader, "-") &&
        !read_bracketed_member(reader, named, &last)) {
        return false;
    }
    if (last == NOT_A_CHARACTER) {
        regex_class_add_range(spelt, '-', '-');
        last = first;
    }
    if (last < first) {
        return refuse(reader, place, "the range runs backwards");
    }
    regex_class_add_range(spelt, (uint32_t)first, (uint32_t)last);
    return true;
}

static bool apply_case(struct reader *reader, struct regex_class *class) {
    if (!reader->flags.ignores_case) {
        return true;
    }
    regex_class_ignore_case(class);
    return spend(reader, WORK_PER_CASE_FOLD + regex_class_size(class));
}

/* From after the opening bracket. */
static bool read_brackets(struct reader *reader, struct regex_class *class) {
    const char *place = reader->at - 1;
    bool is_negated = take(reader, "^");
    if (is_next(reader, "]")) {
        return refuse(reader, place, "a class that starts with ] is ambiguous: write \\] for it");
    }
    struct regex_class named = {0};
    bool ok = true;
    while (ok && !take(reader, "]")) {
        ok = reader->at < reader->end ? read_range(reader, class, &named)
                                      : refuse(reader, place, "the [ is not closed");
    }
    ok = ok && apply_case(reader, class);
    regex_class_absorb(class, &named);
    if (is_negated) {
        regex_class_negate(class);
    }
    return ok;
}

static bool read_class(struct reader *reader, struct regex_class *class) {
    if (take(reader, "[")) {
        return read_brackets(reader, class);
    }
    if (take(reader, ".")) {
        if (reader->flags.dot_is_all) {
            regex_class_add_range(class, 0, LAST_CHARACTER);
        } else {
            regex_class_add_dot(class);
        }
        return true;
    }
    int32_t character = 0;
    if (!read_member(reader, class, &character)) {
        return false;
    }
    if (character == NOT_A_CHARACTER) {
        return true;
    }
    regex_class_add_range(class, (uint32_t)character, (uint32_t)character);
    return apply_case(reader, class);
}

/* Reads letters such as "is-i", up to a colon or parenthesis. */
static bool read_flags(struct reader *reader) {
    bool is_on = true;
    for (; !is_one_of(*reader->at, ":)"); reader->at++) {
        char letter = *reader->at;
        if (letter == '-' && is_on) {
            is_on = false;
        } else if (letter == 'i') {
            reader->flags.ignores_case = is_on;
        } else if (letter == 's') {
            reader->flags.dot_is_all = is_on;
        } else if (!isalpha((unsigned char)letter)) {
            return refuse_feature(reader, reader->at, "this kind of group");
        } else if (letter != 'u') {
            error_set(reader->error, "the flag (?%c) is not supported", letter);
            return locate(reader, reader->at);
        }
    }
    return true;
}

static bool skip_name(struct reader *reader) {
    const char *name = reader->at;
    while (isalnum((unsigned char)*reader->at) || *reader->at == '_' || (*reader->at & 0x80)) {
        reader->at++;
    }
    return (reader->at > name && take(reader, ">")) ||
           refuse(reader, name, "a group's name must be letters, digits and _ before a >");
}

/* What follows "(?". Flags that open no group leave their ")" unread. */
static bool read_extension(struct reader *reader, bool *opens_group) {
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
        if (is_next(reader, refused[i].opening)) {
            return refuse_feature(reader, reader->at - 2, refused[i].feature);
        }
    }
    if (take(reader, "P<") || take(reader, "<")) {
        return skip_name(reader);
    }
    bool ok = read_flags(reader);
    *opens_group = take(reader, ":");
    return ok;
}

static bool read_alternatives(struct reader *reader, struct fragment *out);

/* Up to and past the parenthesis that closes the one at `place`. */
static bool read_inside(struct reader *reader, const char *place, struct fragment *out) {
    if (++reader->depth > MAX_DEPTH) {
        error_set(reader->error, "groups nest more than %d deep", MAX_DEPTH);
        return locate(reader, place);
    }
    bool ok = read_alternatives(reader, out) &&
              (take(reader, ")") || refuse(reader, place, "the ( is not closed"));
    reader->depth--;
    return ok;
}

/* From after the opening parenthesis. */
static bool read_group(struct reader *reader, struct fragment *out) {
    const char *place = reader->at - 1;
    struct flags outer = reader->flags;
    bool opens_group = true;
    if (take(reader, "?") && !read_extension(reader, &opens_group)) {
        return false;
    }
    if (!opens_group) {
        *out = fragment_empty(TIE_NONE);
        /* Elsewhere, engines disagree on how far they reach. */
        return (place == reader->start || (place == reader->start + 1 && place[-1] == '^'))
                   ? take(reader, ")")
                   : refuse(reader, place, "flags go at the start, or in a group as in (?i:...)");
    }
    bool ok = read_inside(reader, place, out);
    reader->flags = outer;
    return ok;
}

/* Other braces stand for themselves. */
static bool is_repeat_next(const struct reader *reader) {
    if (*reader->at != '{') {
        return is_one_of(*reader->at, "*+?");
    }
    const char *at = reader->at + 1;
    at += strspn(at, "0123456789");
    at += *at == ',' ? 1 + strspn(at + 1, "0123456789") : 0;
    return *at == '}' && at > reader->at + 1;
}

static bool read_atom(struct reader *reader, struct fragment *out) {
    if (is_repeat_next(reader)) {
        return refuse(reader, reader->at, "there is nothing to repeat");
    }
    if (take(reader, "(")) {
        return read_group(reader, out);
    }
    struct regex_class class = {0};
    bool ok = read_class(reader, &class);
    if (reader->is_forbidding) {
        regex_class_widen(&class);
    }
    if (ok) {
        *out =
            fragment_character(regex_class_term(&class, reader->rules, reader->options.spelling));
    }
    regex_class_free(&class);
    return ok;
}

static bool read_count(struct reader *reader, int *out) {
    char *stop = NULL;
    long count = strtol(reader->at, &stop, 10);
    if (count > MAX_COUNT) {
        error_set(reader->error, "a count is more than %d", MAX_COUNT);
        return locate(reader, reader->at);
    }
    reader->at = stop;
    *out = (int)count;
    return true;
}

/* From after an opening brace that is_repeat_next has checked. */
static bool read_counts(struct reader *reader, int *min_count, int *max_count) {
    const char *place = reader->at - 1;
    if (is_next(reader, ",")) {
        return refuse(reader, place, "{,n} is ambiguous: write {0,n}");
    }
    if (!read_count(reader, min_count)) {
        return false;
    }
    *max_count = *min_count;
    if (take(reader, ",}")) {
        *max_count = REPEAT_UNBOUNDED;
        return true;
    }
    return (!take(reader, ",") || read_count(reader, max_count)) && take(reader, "}") &&
           (*min_count <= *max_count || refuse(reader, place, "the counts are out of order"));
}

static bool read_repeat(struct reader *reader, struct fragment *item) {
    char sign = *reader->at++;
    int min_count = sign == '+';
    int max_count = sign == '?' ? 1 : REPEAT_UNBOUNDED;
    if (sign == '{' && !read_counts(reader, &min_count, &max_count)) {
        return false;
    }
    if (is_next(reader, "+")) {
        return refuse_feature(reader, reader->at, "a possessive repeat");
    }
    /* A lazy repeat matches the same texts. */
    take(reader, "?");
    *item = fragment_repeat(reader->rules, *item, min_count, max_count);
    return true;
}

static bool read_item(struct reader *reader, struct fragment *out) {
    if (take(reader, "^") || take(reader, "\\A")) {
        *out = fragment_empty(TIE_START);
        return true;
    }
    if (take(reader, "$") || take(reader, "\\Z") || take(reader, "\\z")) {
        *out = fragment_empty(TIE_END);
        return true;
    }
    return read_atom(reader, out) && (!is_repeat_next(reader) || read_repeat(reader, out));
}

static bool read_sequence(struct reader *reader, struct fragment *out) {
    struct fragment *items = NULL;
    size_t n_items = 0;
    size_t capacity = 0;
    bool ok = true;
    while (ok && reader->at < reader->end && !is_one_of(*reader->at, "|)")) {
        items = memory_grow(items, &capacity, n_items + 1, sizeof *items);
        ok = read_item(reader, &items[n_items++]);
    }
    /* From the right, so that what remains after an item is a term already. */
    *out = fragment_empty(TIE_NONE);
    while (ok && n_items > 0) {
        *out = fragment_join(reader->rules, items[--n_items], *out);
    }
    free(items);
    return ok;
}

static bool read_alternatives(struct reader *reader, struct fragment *out) {
    *out = (struct fragment){0};
    do {
        struct fragment sequence;
        if (!read_sequence(reader, &sequence)) {
            return false;
        }
        *out = fragment_either(reader->rules, *out, sequence);
    } while (take(reader, "|"));
    return true;
}

static term any_text(const struct reader *reader) {
    const struct character_range all = {0, LAST_CHARACTER};
    term character = rules_character(reader->rules, &all, 1, reader->options.spelling);
    return rules_repeat(reader->rules, character, 0, REPEAT_UNBOUNDED);
}

/* At the start of the text a look-ahead is a condition on the whole of it, so each adds to what
 * all texts must be, or to what none may be. */
static bool read_look_aheads(struct reader *reader, term *needed, term *forbidden) {
    static const struct character_range line_feed = {'\n', '\n'};
    struct rules *rules = reader->rules;
    while (take(reader, "(?=") || take(reader, "(?!")) {
        reader->is_forbidding = reader->at[-1] == '!';
        struct fragment ahead;
        if (!read_inside(reader, reader->at - strlen("(?="), &ahead)) {
            return false;
        }
        ahead = fragment_join(rules, fragment_empty(TIE_START), ahead);
        term texts = fragment_finish(rules, ahead, any_text(reader));
        if (reader->is_forbidding) {
            /* Python's $ also matches before a last line feed. */
            term last = rules_character(rules, &line_feed, 1, reader->options.spelling);
            texts = rules_either(rules, texts, rules_join(rules, any_text(reader), last));
            *forbidden = rules_either(rules, *forbidden, texts);
        } else {
            *needed = rules_both(rules, *needed, texts);
        }
        reader->is_forbidding = false;
    }
    return true;
}

/* One alternative of the whole pattern. */
static bool read_branch(struct reader *reader, term *out) {
    struct rules *rules = reader->rules;
    bool is_tied = take(reader, "^") || !reader->options.is_search;
    term needed = any_text(reader);
    term forbidden = TERM_NOTHING;
    struct fragment rest;
    if ((is_tied && !read_look_aheads(reader, &needed, &forbidden)) ||
        !read_sequence(reader, &rest)) {
        return false;
    }
    rest = fragment_join(rules, fragment_empty(is_tied ? TIE_START : TIE_NONE), rest);
    *out = fragment_finish(rules, rest, reader->options.is_search ? any_text(reader) : TERM_EMPTY);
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
    struct reader reader = {.rules = rules,
                            .options = options,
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
    } while (ok && take(&reader, "|"));
    ok = ok && (reader.at == reader.end || refuse(&reader, reader.at, "the ) closes no group"));
    buffer_free(&copy);
    return ok;
}
