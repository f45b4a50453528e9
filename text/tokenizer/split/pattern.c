#include "text/tokenizer/split/pattern.h"

#include <ctype.h>
#include <string.h>

#include "base/buffer.h"
#include "base/memory.h"

/* Unicode's White_Space and the rest, as the insides of a class. PCRE2's own \s includes U+180E,
 * which is no longer a space, and it knows \p{White_Space} only from 10.40 on. */
#define SPACES "\\p{Zs}\\t-\\r\\x85\\p{Zl}\\p{Zp}"
#define NOT_SPACES                                                                                 \
    "\\p{L}\\p{M}\\p{N}\\x00-\\x08\\x0E-\\x1F\\x7F-\\x84\\x86-\\x9F\\p{P}\\p{S}\\p{Cf}\\p{Co}\\p{" \
    "Cn}"
/* Outside a class, Oniguruma also takes Latin-1's superscripts and fractions for word characters.
 */
#define WORD_INSIDE PATTERN_WORD_CHARACTERS "\\xB2\\xB3\\xB9\\xBC-\\xBE"
#define WORD "[" WORD_INSIDE "]"

/* Escapes that the two libraries read differently. NULL stands for no translation. */
static const struct escape {
    char letter;
    const char *alone;
    const char *in_class;
} ESCAPES[] = {
    {'s', "[" SPACES "]", SPACES},
    {'S', "[^" SPACES "]", NOT_SPACES},
    {'w', WORD, PATTERN_WORD_CHARACTERS},
    {'W', "[^" WORD_INSIDE "]", NULL},
    {'b', "(?(?<=" WORD ")(?!" WORD ")|(?=" WORD "))", NULL},
    {'B', "(?(?<=" WORD ")(?=" WORD ")|(?!" WORD "))", NULL},
};

static bool starts_with(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

/* The length of the escape at `text` if both libraries read it alike, or else 0. Of properties,
 * only general categories qualify: for a script, PCRE2 includes its extensions. */
static size_t shared_escape_length(const char *text) {
    if (text[1] == '\0') {
        return 0;
    }
    if (strchr("pP", text[1])) {
        size_t length = strcspn(text, "}");
        bool is_category = text[2] == '{' && text[length] == '}' && length <= strlen("\\p{Lu");
        return is_category ? length + 1 : 0;
    }
    bool is_shared = !isalnum((unsigned char)text[1]) || strchr("AdDfnrtz", text[1]) ||
                     starts_with(text, "\\x{");
    return is_shared ? 2 : 0;
}

/* The length of the item at `text` if both libraries read it alike, or else 0. */
static size_t shared_length(const char *text, bool in_class) {
    if (text[0] == '\\') {
        return shared_escape_length(text);
    }
    if (in_class) {
        return text[0] == '[' || starts_with(text, "&&") ? 0 : 1;
    }
    if (text[0] == '{') {
        size_t n_inside = strspn(text + 1, "0123456789,");
        return text[1] == ',' || starts_with(text + 1 + n_inside, "}+") ? 0 : 1;
    }
    if (starts_with(text, "(?")) {
        return starts_with(text, "(?i:") || (text[2] && strchr(":=!<>", text[2])) ? 2 : 0;
    }
    return starts_with(text, "(*") ? 0 : 1;
}

static const char *translate_escape(const char *text, bool in_class) {
    for (size_t i = 0; text[0] == '\\' && i < COUNT_OF(ESCAPES); i++) {
        if (text[1] == ESCAPES[i].letter) {
            return in_class ? ESCAPES[i].in_class : ESCAPES[i].alone;
        }
    }
    return NULL;
}

static bool translate(const char *source, struct buffer *out, struct error *error) {
    bool in_class = false;
    for (const char *at = source; *at;) {
        size_t length = 2;
        const char *translation = translate_escape(at, in_class);
        if (translation) {
            buffer_append_text(out, translation);
        } else {
            length = shared_length(at, in_class);
            if (length == 0) {
                return error_set(error, "the pattern's syntax is not supported at \"%s\"", at);
            }
            buffer_append(out, at, length);
            in_class = *at == '[' || (in_class && *at != ']');
        }
        at += length;
    }
    return true;
}

bool pattern_error(int code, struct error *error) {
    PCRE2_UCHAR message[ERROR_MESSAGE_BYTES] = {0};
    pcre2_get_error_message(code, message, sizeof message);
    return error_set(error, "the pattern failed: %s", (const char *)message);
}

static pcre2_code *compile(const char *text, uint32_t options, struct error *error) {
    int status = 0;
    PCRE2_SIZE offset = 0;
    pcre2_code *code = pcre2_compile((PCRE2_SPTR)text, PCRE2_ZERO_TERMINATED, options | PCRE2_UTF,
                                     &status, &offset, NULL);
    if (!code) {
        pattern_error(status, error);
        return NULL;
    }
    /* Where the system forbids a JIT, pcre2_match interprets the pattern, with equal results. */
    pcre2_jit_compile(code, PCRE2_JIT_COMPLETE);
    return code;
}

pcre2_code *pattern_compile(const char *source, bool is_literal, struct error *error) {
    if (is_literal || source[0] == '\0') {
        return compile(source, PCRE2_LITERAL, error);
    }
    struct buffer translated = {0};
    pcre2_code *code = NULL;
    if (translate(source, &translated, error)) {
        code = compile(translated.data, PCRE2_UCP | PCRE2_MULTILINE, error);
    }
    buffer_free(&translated);
    return code;
}
