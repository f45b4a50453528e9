#include "text/grammar/regex/regex_reader.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

enum {
    /* A pattern's classes, which bounds their memory. */
    MAX_RANGES = 1 << 18,
    RANGE_STEPS = 8,
    /* Each of these reads a whole Unicode table. */
    CATEGORY_STEPS = 2000,
    CASE_FOLD_STEPS = 3000,
    NOT_A_CHARACTER = -1,
};

bool regex_locate(const struct regex_reader *reader, const char *place) {
    size_t position = 1;
    for (const char *byte = reader->start; byte < place; byte++) {
        position += (*byte & 0xC0) != 0x80;
    }
    return error_prefix(reader->error, "regular expression, at character %zu", position);
}

bool regex_refuse(const struct regex_reader *reader, const char *place, const char *cause) {
    error_set(reader->error, "%s", cause);
    return regex_locate(reader, place);
}

bool regex_refuse_feature(const struct regex_reader *reader, const char *place,
                          const char *feature) {
    error_set(reader->error, "%s is not supported", feature);
    return regex_locate(reader, place);
}

bool regex_is_next(const struct regex_reader *reader, const char *text) {
    return strncmp(reader->at, text, strlen(text)) == 0;
}

bool regex_take(struct regex_reader *reader, const char *text) {
    bool found = regex_is_next(reader, text);
    reader->at += found ? strlen(text) : 0;
    return found;
}

bool regex_is_one_of(char byte, const char *set) {
    return byte != '\0' && strchr(set, byte) != NULL;
}

static bool count_class(struct regex_reader *reader, const struct regex_class *class,
                        size_t n_steps) {
    size_t n_ranges = regex_class_size(class);
    reader->n_ranges += n_ranges;
    return (reader->n_ranges <= MAX_RANGES &&
            rules_spend(reader->rules, n_steps + RANGE_STEPS * n_ranges)) ||
           regex_refuse(
               reader, reader->at,
               "it is too complex: there are too many Unicode classes or letters under (?i)");
}

static bool read_literal(struct regex_reader *reader, int32_t *out) {
    ptrdiff_t width = utf8proc_iterate((const uint8_t *)reader->at, reader->end - reader->at, out);
    if (width <= 0) {
        return regex_refuse(reader, reader->at,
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
static bool read_code(struct regex_reader *reader, char letter, int32_t *out) {
    const char *place = reader->at - 2;
    bool has_braces = letter == 'u' && regex_take(reader, "{");
    size_t n_digits = letter == 'x' ? 2 : letter == 'u' ? 4 : 8;
    if (has_braces) {
        n_digits = strcspn(reader->at, "}");
    }
    long code = read_hex(reader->at, n_digits);
    reader->at += code >= 0 ? n_digits : 0;
    if (code < 0 || code > LAST_CHARACTER || (has_braces && !regex_take(reader, "}"))) {
        return regex_refuse(reader, place, "the escape does not spell a character in hexadecimal");
    }
    long low = regex_is_next(reader, "\\u") ? read_hex(reader->at + 2, 4) : -1;
    if (code >= 0xD800 && code <= 0xDBFF && low >= 0xDC00 && low <= 0xDFFF) {
        code = 0x10000 + ((code - 0xD800) << 10) + (low - 0xDC00);
        reader->at += strlen("\\uXXXX");
    }
    *out = (int32_t)code;
    return true;
}

/* From after \p or \P. */
static bool read_category(struct regex_reader *reader, struct regex_class *class) {
    const char *place = reader->at - 2;
    if (reader->flags.ignores_case) {
        return regex_refuse_feature(reader, place, "\\p under (?i)");
    }
    size_t n_bytes = regex_take(reader, "{") ? strcspn(reader->at, "}") : 0;
    if (reader->at[n_bytes] != '}' || !regex_class_add_category(class, reader->at, n_bytes)) {
        return regex_refuse_feature(
            reader, place, "a Unicode property other than a general category, as in \\p{Lu},");
    }
    reader->at += n_bytes + 1;
    return true;
}

static bool read_class_escape(struct regex_reader *reader, char letter, struct regex_class *class) {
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
    ok = ok && count_class(reader, &named, lower == 'p' ? CATEGORY_STEPS : 0);
    regex_class_absorb(class, &named);
    return ok;
}

/* Gives one character, or else adds an escape's class to `class` and gives NOT_A_CHARACTER. */
static bool read_member(struct regex_reader *reader, struct regex_class *class, int32_t *out) {
    static const char control_letters[] = "tnvfr";
    const char *place = reader->at;
    if (!regex_take(reader, "\\") || !isalnum((unsigned char)*reader->at)) {
        return read_literal(reader, out);
    }
    char letter = *reader->at++;
    *out = NOT_A_CHARACTER;
    if (regex_is_one_of(letter, "dDwWsSpP")) {
        return read_class_escape(reader, letter, class);
    }
    if (regex_is_one_of(letter, "xuU")) {
        return read_code(reader, letter, out);
    }
    if (regex_is_one_of(letter, control_letters)) {
        *out = '\t' + (int32_t)(strchr(control_letters, letter) - control_letters);
        return true;
    }
    if (letter == '0') {
        *out = 0;
        return !isdigit((unsigned char)*reader->at) ||
               regex_refuse_feature(reader, place, "an octal escape");
    }
    if (isdigit(letter) || letter == 'k') {
        return regex_refuse_feature(reader, place, "a back-reference");
    }
    error_set(reader->error, "the %s \\%c is not supported",
              regex_is_one_of(letter, "bB") ? "word boundary" : "escape", letter);
    return regex_locate(reader, place);
}

static bool read_bracketed_member(struct regex_reader *reader, struct regex_class *class,
                                  int32_t *out) {
    *out = '\b';
    if (regex_is_next(reader, "[:")) {
        const char *name = reader->at + 2;
        if (strncmp(name + strspn(name, "abcdefghijklmnopqrstuvwxyz"), ":]", 2) == 0) {
            return regex_refuse_feature(reader, reader->at, "a POSIX class, such as [:alpha:],");
        }
    }
    return regex_take(reader, "\\b") || read_member(reader, class, out);
}

/* One member or range. Escapes' classes go to `named`, which case does not affect. */
static bool read_range(struct regex_reader *reader, struct regex_class *spelt,
                       struct regex_class *named) {
    const char *place = reader->at;
    int32_t first = 0;
    if (!read_bracketed_member(reader, named, &first)) {
        return false;
    }
    if (first == NOT_A_CHARACTER) {
        /* As in [\w-.], a hyphen beside a class stands for itself. */
        if (regex_take(reader, "-")) {
            regex_class_add_range(spelt, '-', '-');
        }
        return true;
    }
    int32_t last = first;
    if (!regex_is_next(reader, "-]") && regex_take(reader, "-") &&
        !read_bracketed_member(reader, named, &last)) {
        return false;
    }
    if (last == NOT_A_CHARACTER) {
        regex_class_add_range(spelt, '-', '-');
        last = first;
    }
    if (last < first) {
        return regex_refuse(reader, place, "the range runs backwards");
    }
    regex_class_add_range(spelt, (uint32_t)first, (uint32_t)last);
    return true;
}

static bool apply_case(struct regex_reader *reader, struct regex_class *class) {
    if (!reader->flags.ignores_case) {
        return true;
    }
    regex_class_ignore_case(class);
    return count_class(reader, class, CASE_FOLD_STEPS);
}

/* From after the opening bracket. */
static bool read_brackets(struct regex_reader *reader, struct regex_class *class) {
    const char *place = reader->at - 1;
    bool is_negated = regex_take(reader, "^");
    if (regex_is_next(reader, "]")) {
        return regex_refuse(reader, place,
                            "a class that starts with ] is ambiguous: write \\] for it");
    }
    struct regex_class named = {0};
    bool ok = true;
    while (ok && !regex_take(reader, "]")) {
        ok = reader->at < reader->end ? read_range(reader, class, &named)
                                      : regex_refuse(reader, place, "the [ is not closed");
    }
    ok = ok && apply_case(reader, class);
    regex_class_absorb(class, &named);
    if (is_negated) {
        regex_class_negate(class);
    }
    return ok;
}

bool regex_read_class(struct regex_reader *reader, struct regex_class *class) {
    if (regex_take(reader, "[")) {
        return read_brackets(reader, class);
    }
    if (regex_take(reader, ".")) {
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
