#include "text/chat/calls/literal.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "base/json.h"
#include "base/memory.h"

enum {
    MAX_DEPTH = 64,
    TRIPLE_QUOTES = 3,
};

static bool is_one_of(char byte, const char *bytes) {
    return byte != '\0' && strchr(bytes, byte) != NULL;
}

void literal_append_escaped(struct buffer *out, char byte) {
    static const char PLAIN[] = "\"\\\n\r\t";
    if (is_one_of(byte, PLAIN)) {
        buffer_format(out, "\\%c", "\"\\nrt"[strchr(PLAIN, byte) - PLAIN]);
    } else if ((unsigned char)byte < ' ') {
        buffer_format(out, "\\u%04x", byte);
    } else {
        buffer_append(out, &byte, 1);
    }
}

const char *literal_translate_word(const char *word, size_t n_bytes) {
    static const char *const WORDS[][2] = {{"True", "true"}, {"False", "false"}, {"None", "null"}};
    for (size_t i = 0; i < COUNT_OF(WORDS); i++) {
        for (size_t j = 0; j < COUNT_OF(WORDS[i]); j++) {
            if (n_bytes == strlen(WORDS[i][j]) && memcmp(word, WORDS[i][j], n_bytes) == 0) {
                return WORDS[i][1];
            }
        }
    }
    return NULL;
}

static void append_text(struct buffer *out, const char *text, size_t n_bytes) {
    for (size_t i = 0; i < n_bytes; i++) {
        literal_append_escaped(out, text[i]);
    }
}

/* A comma is written only once something follows it, so a trailing one is dropped. */
static void begin_item(struct literal *literal, struct buffer *out) {
    buffer_append_text(out, literal->owes_comma ? ", " : "");
    literal->owes_comma = false;
}

static void end_item(struct literal *literal) {
    literal->expects = literal->expects == LITERAL_KEY ? LITERAL_COLON : LITERAL_COMMA;
}

static void open_bracket(struct literal *literal, bool is_object, struct buffer *out) {
    begin_item(literal, out);
    buffer_append_text(out, is_object ? "{" : "[");
    literal->objects = literal->objects << 1 | is_object;
    literal->depth++;
    literal->expects = is_object ? LITERAL_KEY : LITERAL_VALUE;
}

void literal_begin(struct literal *literal, bool is_object, struct buffer *out) {
    buffer_clear(&literal->word);
    *literal = (struct literal){.word = literal->word};
    open_bracket(literal, is_object, out);
}

static bool expects_item(const struct literal *literal) {
    return literal->expects == LITERAL_KEY || literal->expects == LITERAL_VALUE;
}

bool literal_open_string(struct literal *literal, struct buffer *out) {
    if (!expects_item(literal) || literal->word.length > 0) {
        return false;
    }
    begin_item(literal, out);
    buffer_append_text(out, "\"");
    return true;
}

void literal_close_string(struct literal *literal, struct buffer *out) {
    buffer_append_text(out, "\"");
    literal->quote = 0;
    end_item(literal);
}

/* Appends the word in JSON's spelling if it is a decimal number, which Python may write as +1_000,
 * .5 or 5. */
static bool append_number(struct buffer *out, const struct buffer *word) {
    if (strspn(word->data, "0123456789+-._eE") < word->length) {
        return false;
    }
    struct buffer number = {0};
    bool has_digit = false;
    for (size_t i = 0; i < word->length; i++) {
        char byte = word->data[i];
        bool follows_digit = i > 0 && isdigit((unsigned char)word->data[i - 1]);
        bool precedes_digit = i + 1 < word->length && isdigit((unsigned char)word->data[i + 1]);
        has_digit |= isdigit((unsigned char)byte) != 0;
        if (byte == '.') {
            buffer_format(&number, "%s.%s", follows_digit ? "" : "0", precedes_digit ? "" : "0");
        } else if (!(byte == '_' && follows_digit && precedes_digit) && !(byte == '+' && i == 0)) {
            buffer_append(&number, &byte, 1);
        }
    }
    struct error unused;
    cJSON *json = has_digit
                      ? json_parse(number.data, number.length, (struct json_limits){1, 1}, &unused)
                      : NULL;
    bool is_number = json != NULL;
    if (is_number) {
        buffer_append(out, number.data, number.length);
    }
    cJSON_Delete(json);
    buffer_free(&number);
    return is_number;
}

/* A word that is no number or constant is a string whose quotes the model forgot. */
static void end_word(struct literal *literal, struct buffer *out) {
    struct buffer *word = &literal->word;
    while (isspace((unsigned char)word->data[word->length - 1])) {
        word->length--;
    }
    const char *constant = literal_translate_word(word->data, word->length);
    begin_item(literal, out);
    if (literal->expects == LITERAL_VALUE && constant != NULL) {
        buffer_append_text(out, constant);
    } else if (literal->expects != LITERAL_VALUE || !append_number(out, word)) {
        json_write_string(out, word->data, word->length);
    }
    buffer_clear(word);
    end_item(literal);
}

static enum call_step push_outside_string(struct literal *literal, char byte, struct buffer *out) {
    bool in_object = literal->objects & 1;
    bool is_colon = is_one_of(byte, ":=") && literal->expects != LITERAL_VALUE;
    bool is_closer = is_one_of(byte, ")]}");
    if (literal->word.length > 0) {
        if (byte == '<') {
            return CALL_STOPPED; /* a closing tag, after a forgotten bracket */
        }
        if (!is_colon && !is_closer && byte != ',') {
            buffer_append(&literal->word, &byte, 1);
            return CALL_MORE;
        }
        end_word(literal, out);
    }
    if (is_closer && (literal->expects == LITERAL_COMMA ||
                      literal->expects == (in_object ? LITERAL_KEY : LITERAL_VALUE))) {
        buffer_append_text(out, in_object ? "}" : "]");
        literal->objects >>= 1;
        literal->expects = LITERAL_COMMA;
        literal->owes_comma = false;
        return --literal->depth == 0 ? CALL_CLOSED : CALL_MORE;
    }
    if (byte == ',' && literal->expects == LITERAL_COMMA) {
        literal->expects = in_object ? LITERAL_KEY : LITERAL_VALUE;
        literal->owes_comma = true;
    } else if (is_colon && literal->expects == LITERAL_COLON) {
        buffer_append_text(out, ": ");
        literal->expects = LITERAL_VALUE;
    } else if (is_one_of(byte, "([{") && literal->expects == LITERAL_VALUE &&
               literal->depth < MAX_DEPTH) {
        open_bracket(literal, byte == '{', out);
    } else if (is_one_of(byte, "'\"") && literal_open_string(literal, out)) {
        literal->quote = byte;
        literal->n_quotes = 1;
        literal->has_text = false;
    } else if (!isspace((unsigned char)byte)) {
        if (!expects_item(literal) || is_one_of(byte, "()[]{},:=<")) {
            return CALL_STOPPED;
        }
        buffer_append(&literal->word, &byte, 1);
    }
    return CALL_MORE;
}

static void flush_word(struct literal *literal, size_t n_bytes, struct buffer *out) {
    append_text(out, literal->word.data, n_bytes);
    buffer_clear(&literal->word);
}

static void append_code_point(struct literal *literal, struct buffer *out) {
    long code = strtol(literal->word.data + 2, NULL, 16);
    utf8proc_uint8_t bytes[4];
    if (code <= UINT16_MAX) {
        buffer_format(out, "\\u%04lx", code);
    } else if (code <= INT32_MAX && utf8proc_codepoint_valid((int32_t)code)) {
        buffer_append(out, bytes, (size_t)utf8proc_encode_char((int32_t)code, bytes));
    } else {
        append_text(out, literal->word.data, literal->word.length);
    }
    buffer_clear(&literal->word);
}

/* `word` holds the escape so far. False if the byte is no part of it: as in Python, the backslash
 * then stands for itself. */
static bool push_escape(struct literal *literal, char byte, struct buffer *out) {
    static const char LETTERS[] = "'\"\\/abfnrtv";
    struct buffer *word = &literal->word;
    if (word->length == 1 && is_one_of(byte, LETTERS)) {
        literal_append_escaped(out, "'\"\\/\a\b\f\n\r\t\v"[strchr(LETTERS, byte) - LETTERS]);
        buffer_clear(word);
        return true;
    }
    if (word->length == 1 ? !is_one_of(byte, "xuU") : !isxdigit((unsigned char)byte)) {
        flush_word(literal, word->length, out);
        return false;
    }
    buffer_append(word, &byte, 1);
    size_t n_digits = word->data[1] == 'x' ? 2 : word->data[1] == 'u' ? 4 : 8;
    if (word->length == 2 + n_digits) {
        append_code_point(literal, out);
    }
    return true;
}

/* Templates write 'it's' unescaped, and models learn that. So quotes close a string only if what
 * follows them can follow a string; until then `word` holds them, and the space after them. */
static enum call_step push_in_string(struct literal *literal, char byte, struct buffer *out) {
    struct buffer *word = &literal->word;
    if (word->length > 0 && word->data[0] == '\\' && push_escape(literal, byte, out)) {
        return CALL_MORE;
    }
    bool ends_in_quote = word->length > 0 && word->data[word->length - 1] == literal->quote;
    if (byte == literal->quote && ends_in_quote && !literal->has_text && literal->n_quotes == 1) {
        literal->n_quotes = TRIPLE_QUOTES;
        buffer_clear(word);
        return CALL_MORE;
    }
    if (word->length > 0 &&
        (isspace((unsigned char)byte) || (byte == literal->quote && ends_in_quote))) {
        buffer_append(word, &byte, 1);
        return CALL_MORE;
    }
    size_t n_held = word->length > 0 ? strspn(word->data, (char[]){literal->quote, '\0'}) : 0;
    bool can_follow = is_one_of(byte, literal->expects == LITERAL_KEY ? ":=" : ",)]}");
    if (can_follow && n_held >= (size_t)literal->n_quotes) {
        flush_word(literal, n_held - (size_t)literal->n_quotes, out);
        literal_close_string(literal, out);
        return push_outside_string(literal, byte, out);
    }
    literal->has_text |= word->length > 0 || byte != literal->quote;
    flush_word(literal, word->length, out);
    if (byte == literal->quote || byte == '\\') {
        buffer_append(word, &byte, 1);
    } else {
        literal_append_escaped(out, byte);
    }
    return CALL_MORE;
}

enum call_step literal_push(struct literal *literal, char byte, struct buffer *out) {
    return literal->quote != 0 ? push_in_string(literal, byte, out)
                               : push_outside_string(literal, byte, out);
}
