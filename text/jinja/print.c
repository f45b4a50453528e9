/* Values as text, in the manner of Python's str, repr and json.dumps. */
#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "text/jinja/value.h"

enum {
    NUMBER_BYTES = 48,
    STEPS_PER_CONVERSION = 16,
    STEPS_PER_ESCAPE = 2,
    LEAST_PLAIN_EXPONENT = -4,
    MOST_PLAIN_EXPONENT = 15
};

struct printer {
    struct task *task;
    const struct print_style *style;
    struct writer out;
    int level;
    enum origin origin; /* of the value being printed, and so of its digits and punctuation */
};

static void print_value(struct printer *printer, struct value value);

static void put_as(struct printer *printer, const char *text, enum origin origin) {
    size_t start = printer->out.length;
    jinja_write_text(printer->task, &printer->out, text);
    jinja_mark(printer->task, &printer->out, start, origin);
}

static void put(struct printer *printer, const char *text) {
    put_as(printer, text, printer->origin);
}

static void print_float(struct printer *printer, double real) {
    bool json = printer->style->json;
    if (!isfinite(real)) {
        put(printer, real < 0 ? "-" : "");
        put(printer, isnan(real) ? (json ? "NaN" : "nan") : (json ? "Infinity" : "inf"));
        return;
    }
    char digits[NUMBER_BYTES];
    int precision = -1;
    do {
        jinja_spend(printer->task, STEPS_PER_CONVERSION);
        snprintf(digits, sizeof digits, "%.*e", ++precision, real);
    } while (precision < DBL_DECIMAL_DIG - 1 && strtod(digits, NULL) != real);
    int exponent = (int)strtol(digits + strcspn(digits, "e") + 1, NULL, 10);
    if (exponent >= LEAST_PLAIN_EXPONENT && exponent <= MOST_PLAIN_EXPONENT) {
        snprintf(digits, sizeof digits, "%.*f", precision > exponent ? precision - exponent : 1,
                 real);
    }
    put(printer, digits);
}

static bool is_literal(const struct print_style *style, int character) {
    if (character < 0x7F || style->json) {
        return character >= ' ' && (character < 0x7F || !style->ascii);
    }
    utf8proc_category_t category = utf8proc_category(character);
    return category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS;
}

static void print_escape(struct printer *printer, int character, enum origin origin) {
    static const char CONTROLS[] = "\n\r\t\b\f";
    bool json = printer->style->json;
    const char *control = character < ' ' ? memchr(CONTROLS, character, json ? 5 : 3) : NULL;
    char escape[NUMBER_BYTES];
    jinja_spend(printer->task, STEPS_PER_ESCAPE);
    if (control) {
        snprintf(escape, sizeof escape, "\\%c", "nrtbf"[control - CONTROLS]);
    } else if (character > 0xFFFF && json) {
        snprintf(escape, sizeof escape, "\\u%04x\\u%04x", 0xD7C0 + (character >> 10),
                 0xDC00 + (character & 0x3FF));
    } else if (character > 0xFFFF) {
        snprintf(escape, sizeof escape, "\\U%08x", character);
    } else {
        snprintf(escape, sizeof escape, json || character > 0xFF ? "\\u%04x" : "\\x%02x",
                 character);
    }
    put_as(printer, escape, origin);
}

static void print_string(struct printer *printer, struct span text) {
    bool doubled = printer->style->json ||
                   (memchr(text.data, '\'', text.length) && !memchr(text.data, '"', text.length));
    const char *quote = doubled ? "\"" : "'";
    jinja_spend(printer->task, text.length / DECODED_BYTES_PER_STEP);
    put(printer, quote);
    for (size_t offset = 0; offset < text.length;) {
        size_t start = offset;
        int character = jinja_next_character(text, &offset);
        struct span source = jinja_cut(text, start, offset);
        if (character == '\\' || character == *quote) {
            put_as(printer, "\\", jinja_origin(source));
        }
        if (is_literal(printer->style, character)) {
            jinja_write(printer->task, &printer->out, source);
        } else {
            print_escape(printer, character, jinja_origin(source));
        }
    }
    put(printer, quote);
}

static void break_line(struct printer *printer) {
    if (printer->style->indent) {
        put(printer, "\n");
        jinja_spend(printer->task, (size_t)printer->level);
        for (int i = 0; i < printer->level; i++) {
            jinja_write(printer->task, &printer->out, *printer->style->indent);
        }
    }
}

static void print_member(struct printer *printer, struct value key, struct value value) {
    if (printer->style->json && key.kind != VALUE_STRING) {
        key = jinja_string(jinja_print(printer->task, key, printer->style));
    }
    print_value(printer, key);
    jinja_write(printer->task, &printer->out, printer->style->colon);
    print_value(printer, value);
}

static void print_collection(struct printer *printer, struct value value) {
    struct task *task = printer->task;
    bool dict = value.kind == VALUE_DICT;
    bool tuple = value.kind == VALUE_TUPLE && !printer->style->json;
    struct items items = dict ? *jinja_pairs(task, value, VALUE_LIST).items : *value.items;
    if (dict && printer->style->sort_keys) {
        jinja_sort(task, items, jinja_iterate(task, value), false);
    }
    put(printer, dict ? "{" : tuple ? "(" : "[");
    printer->level++;
    for (size_t i = 0; i < items.count; i++) {
        if (i > 0) {
            jinja_write(task, &printer->out, printer->style->comma);
        }
        break_line(printer);
        if (dict) {
            print_member(printer, items.at[i].items->at[0], items.at[i].items->at[1]);
        } else {
            print_value(printer, items.at[i]);
        }
    }
    printer->level--;
    if (items.count > 0) {
        break_line(printer);
    }
    put(printer, tuple && items.count == 1 ? "," : "");
    put(printer, dict ? "}" : tuple ? ")" : "]");
}

static void print_value(struct printer *printer, struct value value) {
    bool json = printer->style->json;
    char digits[NUMBER_BYTES];
    enum origin outer = printer->origin;
    printer->origin = value.origin;
    jinja_enter(printer->task);
    if (value.kind == VALUE_UNDEFINED && !json) {
        put(printer, "Undefined");
    } else if (value.kind == VALUE_NONE) {
        put(printer, json ? "null" : "None");
    } else if (value.kind == VALUE_BOOL) {
        put(printer, value.integer ? (json ? "true" : "True") : (json ? "false" : "False"));
    } else if (value.kind == VALUE_INT) {
        snprintf(digits, sizeof digits, "%" PRId64, value.integer);
        put(printer, digits);
    } else if (value.kind == VALUE_HUGE_INT) {
        put(printer, value.text.data);
    } else if (value.kind == VALUE_FLOAT) {
        print_float(printer, value.real);
    } else if (value.kind == VALUE_STRING) {
        print_string(printer, value.text);
    } else if (value.kind == VALUE_LIST || value.kind == VALUE_TUPLE || value.kind == VALUE_DICT) {
        print_collection(printer, value);
    } else {
        jinja_refuse(printer->task, "print", value);
    }
    jinja_leave(printer->task);
    printer->origin = outer;
}

struct span jinja_print(struct task *task, struct value value, const struct print_style *style) {
    struct printer printer = {.task = task, .style = style};
    print_value(&printer, value);
    return jinja_written(&printer.out);
}

struct span jinja_text(struct task *task, struct value value) {
    if (value.kind == VALUE_STRING) {
        return value.text;
    }
    if (value.kind == VALUE_UNDEFINED) {
        return jinja_span("");
    }
    struct print_style style = {.comma = jinja_span(", "), .colon = jinja_span(": ")};
    return jinja_print(task, value, &style);
}

struct value jinja_escape(struct task *task, struct value value) {
    static const char SIGNS[] = {'&', '<', '>', '\'', '"'};
    static const char *const ENTITIES[] = {"&amp;", "&lt;", "&gt;", "&#39;", "&#34;"};
    if (value.is_markup) {
        return value;
    }
    struct span text = jinja_text(task, value);
    struct writer out = {0};
    jinja_spend(task, text.length / DECODED_BYTES_PER_STEP);
    for (size_t i = 0; i < text.length; i++) {
        const char *sign = memchr(SIGNS, text.data[i], sizeof SIGNS);
        struct span byte = jinja_cut(text, i, i + 1);
        size_t start = out.length;
        jinja_write(task, &out, sign ? jinja_span(ENTITIES[sign - SIGNS]) : byte);
        if (sign) {
            jinja_mark(task, &out, start, jinja_origin(byte));
        }
    }
    return (struct value){.kind = VALUE_STRING, .is_markup = true, .text = jinja_written(&out)};
}
