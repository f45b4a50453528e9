/* Python's changes of case, which can lengthen a text and look at a letter's neighbours. */
#include <string.h>
#include <utf8proc.h>

#include "base/memory.h"
#include "text/jinja/builtin.h"

enum {
    DOTTED_CAPITAL_I = 0x130,
    CAPITAL_SIGMA = 0x3A3,
    FINAL_SIGMA = 0x3C2,
    SMALL_IOTA = 0x3B9,
    APOSTROPHE_N = 0x149,
    MAX_FOLDED_CHARACTERS = 3,
};

static bool is_cased(int character) {
    utf8proc_category_t category = utf8proc_category(character);
    return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_LT) ||
           utf8proc_tolower(character) != character || utf8proc_toupper(character) != character ||
           character == 0xAA || character == 0xBA;
}

static bool is_case_ignorable(int character) {
    utf8proc_category_t category = utf8proc_category(character);
    return category == UTF8PROC_CATEGORY_MN || category == UTF8PROC_CATEGORY_ME ||
           category == UTF8PROC_CATEGORY_CF || category == UTF8PROC_CATEGORY_LM ||
           category == UTF8PROC_CATEGORY_SK || character == '\'' || character == '.' ||
           character == ':' || character == 0xB7 || character == 0x387 || character == 0x2018 ||
           character == 0x2019;
}

static bool is_letter_ahead(struct span text, size_t offset) {
    while (offset < text.length) {
        int character = jinja_next_character(text, &offset);
        if (!is_case_ignorable(character)) {
            return is_cased(character);
        }
    }
    return false;
}

static void write_lower(struct task *task, struct writer *out, int character) {
    if (character == DOTTED_CAPITAL_I) {
        jinja_write_text(task, out, "i\u0307");
    } else {
        jinja_write_character(task, out, utf8proc_tolower(character));
    }
}

/* A letter that folds to several, as a ligature does, has no capital of its own. */
static void write_upper(struct task *task, struct writer *out, int character, bool is_title) {
    utf8proc_int32_t parts[MAX_FOLDED_CHARACTERS] = {character};
    utf8proc_ssize_t n_parts = 1;
    if (utf8proc_category(character) != UTF8PROC_CATEGORY_LU) {
        n_parts =
            utf8proc_decompose_char(character, parts, COUNT_OF(parts), UTF8PROC_CASEFOLD, NULL);
    }
    if (n_parts <= 1) {
        jinja_write_character(task, out,
                              is_title ? utf8proc_totitle(character) : utf8proc_toupper(character));
        return;
    }
    if (is_title && (parts[n_parts - 1] == SMALL_IOTA || character == APOSTROPHE_N)) {
        jinja_fail(task, "the title case of U+%04X is not supported", (unsigned)character);
    }
    for (utf8proc_ssize_t i = 0; i < n_parts; i++) {
        jinja_write_character(task, out, is_title && i > 0 ? parts[i] : utf8proc_toupper(parts[i]));
    }
}

/* `previous` is negative at the start. */
static bool is_capital_due(enum casing casing, int previous) {
    switch (casing) {
    case CASING_CAPITALIZE:
        return previous < 0;
    case CASING_TITLE:
        return previous < 0 || !is_cased(previous);
    case CASING_HEADING:
        return previous < 0 || jinja_is_space(previous) ||
               (previous > 0 && previous < 0x80 && strchr("-({[<", previous));
    default:
        return casing == CASING_UPPER;
    }
}

struct span jinja_change_case(struct task *task, struct span text, enum casing casing) {
    struct writer out = {0};
    int previous = -1;
    bool follows_letter = false;
    jinja_spend(task, text.length);
    for (size_t offset = 0; offset < text.length;) {
        size_t start = offset;
        size_t n_written = out.length;
        int character = jinja_next_character(text, &offset);
        if (is_capital_due(casing, previous)) {
            write_upper(task, &out, character,
                        casing == CASING_CAPITALIZE || casing == CASING_TITLE);
        } else if (character == CAPITAL_SIGMA && follows_letter && !is_letter_ahead(text, offset)) {
            jinja_write_character(task, &out, FINAL_SIGMA);
        } else {
            write_lower(task, &out, character);
        }
        jinja_mark(task, &out, n_written, jinja_origin(jinja_cut(text, start, offset)));
        follows_letter = is_case_ignorable(character) ? follows_letter : is_cased(character);
        /* The filter lowers the rest of a word without its capital. */
        follows_letter &= casing != CASING_HEADING || !is_capital_due(casing, previous);
        previous = character;
    }
    return jinja_written(&out);
}
