/* Python's two ways to fill in a string. Both take plain fields; % also takes widths and precisions
 * for numbers. */
#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>

#include "text/jinja/builtin.h"

enum {
    MAX_NUMBER_DIGITS = 2,
    /* The largest double, with the largest precision. */
    NUMBER_BYTES = 512,
    DEFAULT_PRECISION = 6,
    STEPS_PER_NUMBER = 256,
};

struct field {
    bool pads_with_zeros;
    int width;
    int precision; /* negative if there is none */
    char letter;
};

static bool take(struct span format, size_t *offset, char byte) {
    bool found = *offset < format.length && format.data[*offset] == byte;
    *offset += found;
    return found;
}

static int read_number(struct span format, size_t *offset) {
    int number = 0;
    for (int i = 0; i < MAX_NUMBER_DIGITS && *offset < format.length &&
                    isdigit((unsigned char)format.data[*offset]);
         i++) {
        number = 10 * number + (format.data[(*offset)++] - '0');
    }
    return number;
}

/* Writes the text up to the next `sign`, and moves past that; false if there is none. */
static bool copy_until(struct task *task, struct span format, size_t *offset, const char *sign,
                       struct writer *out) {
    size_t found = jinja_find(task, format, jinja_span(sign), *offset);
    jinja_write(task, out, jinja_cut(format, *offset, found == SIZE_MAX ? format.length : found));
    *offset = found == SIZE_MAX ? format.length : found + 1;
    return found != SIZE_MAX;
}

static void write_field(struct task *task, struct writer *out, struct field field,
                        struct value value) {
    char digits[NUMBER_BYTES];
    if (field.letter == 's' && field.width == 0 && field.precision < 0) {
        jinja_write(task, out, jinja_text(task, value));
        return;
    }
    jinja_spend(task, STEPS_PER_NUMBER);
    if (field.letter == 'd' && field.precision < 0) {
        snprintf(digits, sizeof digits, field.pads_with_zeros ? "%0*" PRId64 : "%*" PRId64,
                 field.width, jinja_need_int(task, value));
    } else if (field.letter == 'f') {
        snprintf(digits, sizeof digits, field.pads_with_zeros ? "%0*.*f" : "%*.*f", field.width,
                 field.precision < 0 ? DEFAULT_PRECISION : field.precision,
                 jinja_need_real(task, value));
    } else {
        jinja_fail(task, "formatting with %% supports only %%s, %%d and %%f");
    }
    size_t start = out->length;
    jinja_write_text(task, out, digits);
    jinja_mark(task, out, start, value.origin);
}

struct value jinja_percent(struct task *task, struct span format, struct value values) {
    struct items all = values.kind == VALUE_TUPLE ? *values.items : (struct items){&values, 1, 1};
    struct writer out = {0};
    size_t n_used = 0;
    for (size_t offset = 0; copy_until(task, format, &offset, "%", &out);) {
        if (take(format, &offset, '%')) {
            jinja_write(task, &out, jinja_cut(format, offset - 1, offset));
            continue;
        }
        struct field field = {.pads_with_zeros = take(format, &offset, '0')};
        field.width = read_number(format, &offset);
        field.precision = take(format, &offset, '.') ? read_number(format, &offset) : -1;
        if (offset < format.length) {
            field.letter = format.data[offset++];
        }
        if (n_used == all.count) {
            jinja_fail(task, "the format has more fields than values");
        }
        write_field(task, &out, field, all.at[n_used++]);
    }
    if (n_used < all.count) {
        jinja_fail(task, "the format has fewer fields than values");
    }
    return jinja_string(jinja_written(&out));
}

static struct value find_argument(struct task *task, struct span name, struct arguments arguments,
                                  size_t *n_unnamed) {
    size_t n_digits = 0;
    size_t index = name.length == 0 ? (*n_unnamed)++ : (size_t)read_number(name, &n_digits);
    struct value value = n_digits == name.length && index < arguments.positional.count
                             ? arguments.positional.at[index]
                             : jinja_lookup(task, &arguments.named, jinja_string(name));
    if (value.kind == VALUE_ABSENT) {
        jinja_fail(task, "the field {%.*s} has no argument, or is not supported",
                   SPAN_ARGUMENTS(name));
    }
    return value;
}

struct value jinja_format(struct task *task, struct span format, struct arguments arguments) {
    struct writer out = {0};
    size_t n_unnamed = 0;
    jinja_spend(task, format.length / DECODED_BYTES_PER_STEP);
    for (size_t offset = 0; offset < format.length;) {
        char byte = format.data[offset++];
        if ((byte != '{' && byte != '}') || take(format, &offset, byte)) {
            jinja_write(task, &out, jinja_cut(format, offset - 1, offset));
            continue;
        }
        size_t stop = jinja_find(task, format, jinja_span("}"), offset);
        if (byte == '}' || stop == SIZE_MAX) {
            jinja_fail(task, "the format has a single '%c'", byte);
        }
        struct value value =
            find_argument(task, jinja_cut(format, offset, stop), arguments, &n_unnamed);
        jinja_write(task, &out, jinja_text(task, value));
        offset = stop + 1;
    }
    return jinja_string(jinja_written(&out));
}
