/* Cuts a template into lexemes and applies the rules for white space around tags. */
#include <ctype.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "text/jinja/syntax.h"

struct lexer {
    struct task *task;
    const char *start;
    const char *at;
    const char *end; /* Points at a NUL. */
    const struct lexeme **tail;
};

static void move_to(struct lexer *lexer, const char *place) {
    for (; lexer->at < place; lexer->at++) {
        lexer->task->line += *lexer->at == '\n';
        lexer->task->column =
            *lexer->at == '\n' ? 1 : lexer->task->column + ((*lexer->at & 0xC0) != 0x80);
    }
}

static struct span rest(const struct lexer *lexer) {
    return (struct span){lexer->at, (size_t)(lexer->end - lexer->at), NULL};
}

static void skip_space(struct lexer *lexer) {
    move_to(lexer, jinja_strip(lexer->task, rest(lexer), NULL, SIDE_LEFT).data);
}

static struct lexeme *emit(struct lexer *lexer, enum lexeme_kind kind, size_t n_bytes) {
    struct lexeme *lexeme = jinja_allocate(lexer->task, sizeof *lexeme);
    *lexeme = (struct lexeme){.kind = kind,
                              .line = lexer->task->line,
                              .column = lexer->task->column,
                              .text = {lexer->at, n_bytes, NULL}};
    *lexer->tail = lexeme;
    lexer->tail = &lexeme->next;
    move_to(lexer, lexer->at + n_bytes);
    return lexeme;
}

/* `at` follows a backslash. Returns what follows the escape. */
static const char *read_escape(struct task *task, const char *at, struct writer *out) {
    static const char LETTERS[] = "abfnrtv\\'\"";
    const char *letter = strchr(LETTERS, *at);
    if (letter) {
        jinja_write_character(task, out, "\a\b\f\n\r\t\v\\'\""[letter - LETTERS]);
        return at + 1;
    }
    if (*at == '\n') {
        return at + 1;
    }
    bool octal = *at >= '0' && *at <= '7';
    size_t wanted = octal ? 3 : *at == 'x' ? 2 : *at == 'u' ? 4 : *at == 'U' ? 8 : 0;
    if (wanted == 0 && *at != 'N' && isascii(*at)) {
        jinja_write_text(task, out, "\\");
        return at;
    }
    char digits[9] = {0};
    size_t n_digits = 0;
    for (at += !octal;
         n_digits < wanted && (octal ? *at >= '0' && *at <= '7' : isxdigit((unsigned char)*at));
         at++) {
        digits[n_digits++] = *at;
    }
    long character = strtol(digits, NULL, octal ? 8 : 16);
    if (n_digits == 0 || (!octal && n_digits < wanted) || character > INT32_MAX ||
        !utf8proc_codepoint_valid((int32_t)character)) {
        jinja_fail(task, "a string holds an escape that is wrong or not supported");
    }
    jinja_write_character(task, out, (int)character);
    return at;
}

static void lex_string(struct lexer *lexer) {
    struct writer text = {0};
    const char *at = lexer->at + 1;
    while (*at != *lexer->at) {
        if (at == lexer->end) {
            jinja_fail(lexer->task, "a string is not closed");
        }
        if (*at == '\\' && at[1] != '\0') {
            at = read_escape(lexer->task, at + 1, &text);
        } else {
            jinja_write(lexer->task, &text, (struct span){at++, 1, NULL});
        }
    }
    emit(lexer, LEXEME_LITERAL, (size_t)(at + 1 - lexer->at))->value =
        jinja_string(jinja_written(&text));
}

static void lex_number(struct lexer *lexer) {
    char *end = NULL;
    errno = 0;
    struct value value = jinja_int(strtoll(lexer->at, &end, 10));
    bool fraction = *end == '.' && isdigit((unsigned char)end[1]);
    /* In a.0.1 both numbers are subscripts. */
    if (lexer->at[-1] != '.' && (fraction || *end == 'e' || *end == 'E')) {
        value = jinja_float(strtod(lexer->at, &end));
    } else if (errno) {
        jinja_fail(lexer->task, "an integer does not fit in 64 signed bits");
    }
    emit(lexer, LEXEME_LITERAL, (size_t)(end - lexer->at))->value = value;
}

static void lex_word(struct lexer *lexer) {
    const char *at = lexer->at;
    size_t n_bytes = 0;
    while (isalnum((unsigned char)at[n_bytes]) || at[n_bytes] == '_') {
        n_bytes++;
    }
    if (isdigit((unsigned char)*at)) {
        lex_number(lexer);
    } else if (n_bytes > 0) {
        emit(lexer, LEXEME_NAME, n_bytes);
    } else if (*at == '"' || *at == '\'') {
        lex_string(lexer);
    } else if (*at != '\0' && strchr("+-*/%~[](){}=!<>.:|,", *at)) {
        bool pair = (strchr("=!<>", *at) && at[1] == '=') || (strchr("*/", *at) && at[1] == *at);
        emit(lexer, LEXEME_SYMBOL, pair ? 2 : 1);
    } else {
        jinja_fail(lexer->task, at == lexer->end ? "a tag is not closed" : "unexpected character");
    }
}

static void trim_after_tag(struct lexer *lexer, char sign, bool is_block) {
    if (sign == '-') {
        skip_space(lexer);
    } else if (is_block && sign != '+' && *lexer->at == '\n') {
        move_to(lexer, lexer->at + 1);
    }
}

static void lex_tag(struct lexer *lexer, bool is_block) {
    int n_open_braces = 0;
    for (skip_space(lexer);; skip_space(lexer)) {
        char first = *lexer->at;
        const char *closer = lexer->at + (first == '-' || (is_block && first == '+'));
        if (n_open_braces == 0 && strncmp(closer, is_block ? "%}" : "}}", 2) == 0) {
            move_to(lexer, closer);
            emit(lexer, LEXEME_SYMBOL, 2);
            trim_after_tag(lexer, first, is_block);
            return;
        }
        n_open_braces += (first == '{') - (first == '}');
        lex_word(lexer);
    }
}

static void skip_comment(struct lexer *lexer) {
    size_t offset = jinja_find(lexer->task, rest(lexer), jinja_span("#}"), 0);
    if (offset == SIZE_MAX) {
        jinja_fail(lexer->task, "a comment is not closed");
    }
    char sign = lexer->at[offset > 0 ? offset - 1 : 0];
    move_to(lexer, lexer->at + offset + 2);
    trim_after_tag(lexer, sign, true);
}

/* The length that remains of the text before a tag. */
static size_t trim_before_tag(const struct lexer *lexer, const char *tag) {
    struct span text = {lexer->at, (size_t)(tag - lexer->at), NULL};
    if (tag == lexer->end || tag[2] == '+' || (tag[2] != '-' && tag[1] == '{')) {
        return text.length;
    }
    size_t stripped = jinja_strip(lexer->task, text, NULL, SIDE_RIGHT).length;
    if (tag[2] == '-') {
        return stripped;
    }
    for (size_t i = text.length + 1; i-- > stripped;) {
        const char *place = text.data + i;
        if (place == lexer->start || place[-1] == '\n') {
            return i;
        }
    }
    return text.length;
}

/* If `tag` is {% word %}, with any signs and spaces, its closing %}; or else NULL. */
static const char *match_tag(const char *tag, const char *word) {
    static const char SPACES[] = " \t\n\v\f";
    if (strncmp(tag, "{%", 2) != 0) {
        return NULL;
    }
    const char *at = tag + 2 + (tag[2] == '-' || tag[2] == '+');
    at += strspn(at, SPACES);
    if (strncmp(at, word, strlen(word)) != 0) {
        return NULL;
    }
    at += strlen(word);
    at += strspn(at, SPACES);
    at += *at == '-' || *at == '+';
    return strncmp(at, "%}", 2) == 0 ? at : NULL;
}

static void lex_text(struct lexer *lexer, const char *tag) {
    size_t n_bytes = trim_before_tag(lexer, tag);
    if (n_bytes > 0) {
        emit(lexer, LEXEME_TEXT, n_bytes);
    }
    move_to(lexer, tag);
}

static void lex_raw(struct lexer *lexer, const char *closer) {
    const char *tag = closer;
    while (!match_tag(tag, "endraw")) {
        if (++tag == lexer->end) {
            jinja_fail(lexer->task, "a raw block is not closed");
        }
    }
    move_to(lexer, closer + 2);
    /* Jinja keeps the line break after this one tag. */
    trim_after_tag(lexer, closer[-1], false);
    lex_text(lexer, tag);
    closer = match_tag(tag, "endraw");
    move_to(lexer, closer + 2);
    trim_after_tag(lexer, closer[-1], true);
}

/* A copy with \n for every line ending, without the last one or a BOM, and with a NUL after it. */
static struct span normalize(struct task *task, struct span source) {
    struct writer out = {0};
    for (size_t offset = 0; offset < source.length;) {
        bool is_first = offset == 0;
        int character = jinja_next_character(source, &offset);
        if (character < 0) {
            jinja_fail(task, "the template is not UTF-8 at byte %zu", offset);
        }
        bool is_crlf = character == '\r' && offset < source.length && source.data[offset] == '\n';
        if (!is_crlf && !(is_first && character == 0xFEFF)) {
            jinja_write_character(task, &out, character == '\r' ? '\n' : character);
        }
    }
    out.length -= out.length > 0 && out.data[out.length - 1] == '\n';
    jinja_write_character(task, &out, 0);
    return (struct span){out.data, out.length - 1, NULL};
}

const struct lexeme *jinja_lex(struct task *task, struct span source) {
    const struct lexeme *first = NULL;
    struct span text = normalize(task, source);
    struct lexer lexer = {task, text.data, text.data, text.data + text.length, &first};
    task->line = 1;
    task->column = 1;
    while (lexer.at < lexer.end) {
        const char *tag = lexer.at;
        while (tag < lexer.end &&
               !(*tag == '{' && (tag[1] == '{' || tag[1] == '%' || tag[1] == '#'))) {
            tag++;
        }
        lex_text(&lexer, tag);
        if (tag == lexer.end) {
            break;
        }
        if (match_tag(tag, "raw")) {
            lex_raw(&lexer, match_tag(tag, "raw"));
            continue;
        }
        if (tag[1] != '#') {
            emit(&lexer, LEXEME_SYMBOL, 2);
        }
        move_to(&lexer, tag + 2 + (tag[2] == '-' || tag[2] == '+'));
        if (tag[1] == '#') {
            skip_comment(&lexer);
        } else {
            lex_tag(&lexer, tag[1] == '%');
        }
    }
    struct lexeme *last = emit(&lexer, LEXEME_END, 0);
    last->next = last;
    return first;
}
