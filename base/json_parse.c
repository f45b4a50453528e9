/* Text to tree. cJSON is lax about tokens and loses U+0000, the low bits of large integers and the
 * point of 1.0, so one linear scan goes first: it checks every token and the limits, masks U+0000
 * and notes where the numbers are. The scan moves no byte, so cJSON's positions hold for the
 * original text. */
#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "base/folder.h"
#include "base/json.h"
#include "base/json_tree.h"
#include "base/memory.h"

enum {
    /* The size of cJSON's own buffer for a number. */
    MAX_NUMBER_BYTES = 63,
    MAX_FILE_MIB = 256,
    MAX_FILE_DEPTH = 64,
    MAX_FILE_VALUES = 8 * 1000 * 1000,
};

struct scan {
    /* A copy of the text, with a NUL at `end` that stops every look ahead. */
    char *text;
    char *end;
    char *at;
    struct json_limits limits;
    bool takes_non_finite; /* NaN, Infinity and -Infinity, as Python writes them */
    int depth;
    size_t n_values;
    /* The first byte of the token before this one. */
    char previous;
    /* Where each number starts, in the order of the text. */
    const char **numbers;
    size_t n_numbers;
    size_t numbers_capacity;
    struct error *error;
};

/* Adds the place of `scan->at` to the message. Columns count characters. */
static bool locate(const struct scan *scan) {
    size_t line = 1;
    size_t column = 1;
    for (const char *byte = scan->text; byte < scan->at; byte++) {
        if (*byte == '\n') {
            line++;
            column = 1;
        } else if ((*byte & 0xC0) != 0x80) {
            column++;
        }
    }
    return error_prefix(scan->error, "invalid JSON at line %zu, column %zu", line, column);
}

static bool refuse(const struct scan *scan, const char *cause) {
    error_set(scan->error, "%s", cause);
    return locate(scan);
}

/* The width of the character at `scan->at`; negative if it is not UTF-8. */
static ptrdiff_t read_character(const struct scan *scan, int32_t *code) {
    return utf8proc_iterate((const uint8_t *)scan->at, scan->end - scan->at, code);
}

static bool refuse_unexpected(const struct scan *scan) {
    int32_t code;
    if (scan->at == scan->end) {
        return refuse(scan, "the text ends too early");
    }
    if (read_character(scan, &code) < 0) {
        return refuse(scan, "the text is not UTF-8");
    }
    if (code == '\'' || code == 0x201C) {
        return refuse(scan, "strings need straight double quotes");
    }
    if (code == '/' || code == '#') {
        return refuse(scan, "comments are not allowed");
    }
    if (code > ' ' && code <= '~') {
        error_set(scan->error, "unexpected '%c'", code);
    } else {
        error_set(scan->error, "unexpected character U+%04X", (unsigned)code);
    }
    return locate(scan);
}

/* The value of the \uXXXX at `text`, or -1 if that is not what is there. */
static long read_code_unit(const char *text) {
    char digits[5] = "";
    if (strncmp(text, "\\u", 2) != 0) {
        return -1;
    }
    for (int i = 0; i < 4; i++) {
        if (!isxdigit((unsigned char)text[2 + i])) {
            return -1;
        }
        digits[i] = text[2 + i];
    }
    return strtol(digits, NULL, 16);
}

static bool is_low_surrogate(long unit) {
    return unit >= 0xDC00 && unit <= 0xDFFF;
}

static bool scan_escape(struct scan *scan) {
    if (scan->at[1] && strchr("\"\\/bfnrt", scan->at[1])) {
        scan->at += 2;
        return true;
    }
    long unit = read_code_unit(scan->at);
    if (unit < 0) {
        return refuse(scan, "bad escape in a string");
    }
    bool is_high = unit >= 0xD800 && unit <= 0xDBFF;
    if (is_high && is_low_surrogate(read_code_unit(scan->at + JSON_ESCAPE_BYTES))) {
        scan->at += JSON_ESCAPE_BYTES;
    } else if (is_high || is_low_surrogate(unit)) {
        /* What is left of an emoji when JavaScript or Java cuts a string through it. */
        memcpy(scan->at, "\\uFFFD", JSON_ESCAPE_BYTES);
    } else if (unit == 0) {
        memset(scan->at, JSON_NUL_MASK, JSON_ESCAPE_BYTES);
    }
    scan->at += JSON_ESCAPE_BYTES;
    return true;
}

static bool scan_string(struct scan *scan) {
    scan->at++;
    while (*scan->at != '"') {
        unsigned char byte = (unsigned char)*scan->at;
        if (byte == '\\') {
            if (!scan_escape(scan)) {
                return false;
            }
        } else if (byte < ' ' && scan->at < scan->end) {
            return refuse(scan, "a line break or control character in a string must be escaped");
        } else {
            int32_t code;
            ptrdiff_t width = byte >= ' ' && byte <= '~' ? 1 : read_character(scan, &code);
            if (width <= 0) {
                return refuse_unexpected(scan);
            }
            scan->at += width;
        }
    }
    scan->at++;
    return true;
}

static bool skip_digits(char **at) {
    const char *start = *at;
    while (**at >= '0' && **at <= '9') {
        ++*at;
    }
    return *at > start;
}

static void note_number(struct scan *scan, const char *spelling) {
    scan->numbers = memory_grow(scan->numbers, &scan->numbers_capacity, scan->n_numbers + 1,
                                sizeof *scan->numbers);
    scan->numbers[scan->n_numbers++] = spelling;
}

static bool scan_number(struct scan *scan) {
    char *at = scan->at + (*scan->at == '-');
    bool valid = !(at[0] == '0' && isdigit((unsigned char)at[1])) && skip_digits(&at);
    if (valid && *at == '.') {
        at++;
        valid = skip_digits(&at);
    }
    if (valid && (*at == 'e' || *at == 'E')) {
        at += at[1] == '+' || at[1] == '-' ? 2 : 1;
        valid = skip_digits(&at);
    }
    if (!valid) {
        return refuse(scan, "malformed number");
    }
    if (at - scan->at > MAX_NUMBER_BYTES) {
        error_set(scan->error, "a number has more than %d characters", MAX_NUMBER_BYTES);
        return locate(scan);
    }
    note_number(scan, scan->at);
    scan->at = at;
    return true;
}

static bool scan_word(struct scan *scan) {
    static const char *const words[] = {"true", "false", "null"};
    for (size_t i = 0; i < COUNT_OF(words); i++) {
        if (strncmp(scan->at, words[i], strlen(words[i])) == 0) {
            scan->at += strlen(words[i]);
            return true;
        }
    }
    return refuse_unexpected(scan);
}

/* The non-finite number that `text` starts with, or NULL. */
static const char *find_non_finite(const char *text) {
    static const char *const words[] = {"NaN", "Infinity", "-Infinity"};
    for (size_t i = 0; i < COUNT_OF(words); i++) {
        if (text[0] == words[i][0] && strncmp(text, words[i], strlen(words[i])) == 0) {
            return words[i];
        }
    }
    return NULL;
}

/* cJSON is shown a zero between spaces, and keep_spellings puts the value in its place. */
static bool scan_non_finite(struct scan *scan, const char *word) {
    if (!scan->takes_non_finite) {
        return refuse(scan, "NaN and Infinity are not allowed");
    }
    note_number(scan, word);
    memset(scan->at, ' ', strlen(word));
    scan->at[1] = '0';
    scan->at += strlen(word);
    return true;
}

static bool scan_value(struct scan *scan) {
    if (++scan->n_values > scan->limits.max_values) {
        error_set(scan->error, "more than %zu values", scan->limits.max_values);
        return locate(scan);
    }
    char first = *scan->at;
    if (first == '{' || first == '[') {
        if (++scan->depth > scan->limits.max_depth) {
            error_set(scan->error, "nested more than %d deep", scan->limits.max_depth);
            return locate(scan);
        }
        scan->at++;
        return true;
    }
    if (first == '"') {
        return scan_string(scan);
    }
    const char *non_finite = find_non_finite(scan->at);
    if (non_finite != NULL) {
        return scan_non_finite(scan, non_finite);
    }
    return first == '-' || isdigit((unsigned char)first) ? scan_number(scan) : scan_word(scan);
}

static bool scan_token(struct scan *scan) {
    switch (*scan->at) {
    case '}':
    case ']':
        if (scan->previous == ',') {
            return refuse(scan, "a trailing comma is not allowed");
        }
        scan->depth--;
        break;
    case ':':
        /* That string was a key, not a value. */
        scan->n_values -= scan->previous == '"';
        break;
    case ',':
        break;
    default:
        return scan_value(scan);
    }
    scan->at++;
    return true;
}

static void skip_space(struct scan *scan) {
    while (*scan->at == ' ' || *scan->at == '\n' || *scan->at == '\r' || *scan->at == '\t') {
        scan->at++;
    }
}

static bool scan_text(struct scan *scan) {
    do {
        skip_space(scan);
        char first = *scan->at;
        if (!scan_token(scan)) {
            return false;
        }
        scan->previous = first;
    } while (scan->depth > 0);
    skip_space(scan);
    return scan->at == scan->end || scan->depth < 0 || refuse(scan, "text follows the value");
}

static void keep_spellings(cJSON *value, const char *const *numbers, size_t *n_seen) {
    for (; value; value = value->next) {
        if (!cJSON_IsNumber(value)) {
            keep_spellings(value->child, numbers, n_seen);
            continue;
        }
        const char *spelling = numbers[(*n_seen)++];
        if (find_non_finite(spelling) != NULL) {
            value->valuedouble = strtod(spelling, NULL);
            value->valuestring = memory_format("%s", spelling);
            continue;
        }
        const char *after = spelling + 1;
        while (*after >= '0' && *after <= '9') {
            after++;
        }
        double number = value->valuedouble;
        bool is_real = *after == '.' || *after == 'e' || *after == 'E';
        if (fabs(number) >= JSON_LEAST_LARGE_NUMBER || (is_real && number == floor(number))) {
            value->valuestring =
                memory_format("%.*s", (int)strspn(spelling, "0123456789.eE+-"), spelling);
        }
    }
}

static cJSON *build_tree(struct scan *scan) {
    /* Every parse writes cJSON's global error position. Its manual allows threads all the same, as
     * long as nobody reads that with cJSON_GetErrorPtr. */
    const char *stop = scan->end;
    cJSON *tree = cJSON_ParseWithOpts(scan->text, &stop, true);
    if (!tree) {
        scan->at = scan->text + (stop - scan->text);
        refuse(scan, "a key, colon, value, comma or bracket is missing or misplaced");
    } else if (scan->numbers) {
        size_t n_seen = 0;
        keep_spellings(tree, scan->numbers, &n_seen);
    }
    return tree;
}

/* JSON starts with an ASCII character, which these encodings pad with zeros. */
static bool is_utf16_or_32(const char *text, size_t n_bytes) {
    return n_bytes >= 2 && (memcmp(text, "\xFF\xFE", 2) == 0 || memcmp(text, "\xFE\xFF", 2) == 0 ||
                            memchr(text, '\0', 2));
}

static cJSON *parse(const char *text, size_t n_bytes, struct json_limits limits,
                    bool takes_non_finite, struct error *error) {
    REQUIRE(limits.max_depth <= CJSON_NESTING_LIMIT);
    if (n_bytes >= 3 && memcmp(text, "\uFEFF", 3) == 0) {
        text += 3;
        n_bytes -= 3;
    }
    if (n_bytes == 0) {
        error_set(error, "invalid JSON: the text is empty");
        return NULL;
    }
    if (is_utf16_or_32(text, n_bytes)) {
        error_set(error, "invalid JSON: the text looks like UTF-16 or UTF-32, and must be UTF-8");
        return NULL;
    }
    char *copy = memory_resize(NULL, n_bytes + 1, 1);
    memcpy(copy, text, n_bytes);
    copy[n_bytes] = '\0';
    struct scan scan = {.text = copy,
                        .end = copy + n_bytes,
                        .at = copy,
                        .limits = limits,
                        .takes_non_finite = takes_non_finite,
                        .error = error};
    cJSON *tree = scan_text(&scan) ? build_tree(&scan) : NULL;
    free(scan.numbers);
    free(copy);
    return tree;
}

cJSON *json_parse(const char *text, size_t n_bytes, struct json_limits limits,
                  struct error *error) {
    return parse(text, n_bytes, limits, false, error);
}

cJSON *json_read_unnamed_file(const char *path, struct error *error) {
    struct json_limits limits = {.max_depth = MAX_FILE_DEPTH, .max_values = MAX_FILE_VALUES};
    struct buffer text = {0};
    cJSON *tree = file_read(path, MAX_FILE_MIB, &text, error)
                      ? parse(text.data, text.length, limits, true, error)
                      : NULL;
    buffer_free(&text);
    if (cJSON_IsObject(tree)) {
        return tree;
    }
    if (tree) {
        error_set(error, "the top level must be a JSON object");
        cJSON_Delete(tree);
    }
    return NULL;
}

cJSON *json_read_file(const char *path, struct error *error) {
    cJSON *tree = json_read_unnamed_file(path, error);
    if (!tree) {
        error_prefix(error, "%s", path);
    }
    return tree;
}
