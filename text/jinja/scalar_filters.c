/* Jinja's filters of one text or one number. */
#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "text/jinja/builtin.h"

enum {
    DEFAULT_INDENT = 4,
    STEPS_PER_NUMBER = 16,
};

static struct value string(const struct call *call) {
    return call->self.kind == VALUE_STRING ? call->self
                                           : jinja_string(jinja_text(call->task, call->self));
}

static struct value safe(const struct call *call) {
    struct value text = string(call);
    text.is_markup = true;
    return text;
}

static struct value escape(const struct call *call) {
    return jinja_escape(call->task, call->self);
}

static struct value call_method(const struct call *call, const char *name) {
    return jinja_invoke(call->task, jinja_find_method(VALUE_STRING, jinja_span(name)), string(call),
                        call->arguments);
}

static struct value trim(const struct call *call) {
    struct value text = call_method(call, "strip");
    text.is_markup = call->self.is_markup;
    return text;
}

static struct value replace(const struct call *call) {
    return call_method(call, "replace");
}

static struct value change_case(const struct call *call) {
    struct value text = string(call);
    text.text = jinja_change_case(call->task, text.text, call->variant);
    text.is_markup &= call->variant != CASING_HEADING;
    return text;
}

static struct value format(const struct call *call) {
    if (call->arguments.named.count > 0) {
        jinja_fail(call->task, "the format filter supports no named arguments");
    }
    struct value values = jinja_collection(call->task, VALUE_TUPLE);
    *values.items = call->arguments.positional;
    return jinja_percent(call->task, string(call).text, values);
}

static struct value indent(const struct call *call) {
    struct task *task = call->task;
    struct value margin =
        call->at[0].kind == VALUE_ABSENT ? jinja_int(DEFAULT_INDENT) : call->at[0];
    if (margin.kind != VALUE_STRING) {
        margin = jinja_operate(task, OPERATION_MULTIPLY, jinja_string(jinja_span(" ")), margin);
    }
    jinja_need_string(task, call->self);
    struct value text =
        jinja_operate(task, OPERATION_ADD, call->self, jinja_string(jinja_span("\n")));
    struct items lines = jinja_lines(task, text.text);
    struct writer out = {0};
    for (size_t i = 0; i < lines.count; i++) {
        jinja_write_text(task, &out, i > 0 ? "\n" : "");
        if (i == 0 ? jinja_is_true(call->at[1])
                   : jinja_is_true(call->at[2]) || jinja_is_true(lines.at[i])) {
            jinja_write(task, &out, margin.text);
        }
        jinja_write(task, &out, lines.at[i].text);
    }
    text.text = jinja_written(&out);
    return text;
}

/* A C string without the spaces and the underscores between digits that Python allows. */
static const char *bare_number(struct task *task, struct span text) {
    text = jinja_strip(task, text, NULL, SIDE_BOTH);
    jinja_spend(task, STEPS_PER_NUMBER + text.length);
    char *bare = jinja_allocate(task, text.length + 1);
    for (size_t i = 0, length = 0; i < text.length; i++) {
        const unsigned char *byte = (const unsigned char *)text.data + i;
        /* strtod reads these further than Python does. */
        if (strchr("xX(", *byte)) {
            return "";
        }
        if (*byte != '_' || i == 0 || i + 1 == text.length || !isdigit(byte[-1]) ||
            !isdigit(byte[1])) {
            bare[length++] = text.data[i];
        }
    }
    return bare;
}

/* Absent if the value is no number and spells none. */
static struct value as_number(struct task *task, struct value value) {
    if (value.kind == VALUE_UNDEFINED || value.kind == VALUE_HUGE_INT) {
        jinja_refuse(task, "convert", value);
    }
    if (value.kind != VALUE_STRING) {
        return jinja_is_number(value) ? value : (struct value){0};
    }
    const char *bare = bare_number(task, value.text);
    char *end = NULL;
    errno = 0;
    value = jinja_int(strtoll(bare, &end, 10));
    if (errno || *end != '\0') {
        value = jinja_float(strtod(bare, &end));
    }
    return end > bare && *end == '\0' ? value : (struct value){0};
}

static struct value to_int(const struct call *call) {
    struct value number = as_number(call->task, call->self);
    if (jinja_is_integer(number)) {
        return jinja_int(number.integer);
    }
    if (number.kind == VALUE_ABSENT || !isfinite(number.real)) {
        return call->at[0].kind == VALUE_ABSENT ? jinja_int(0) : call->at[0];
    }
    if (fabs(number.real) >= -(double)INT64_MIN) {
        jinja_fail(call->task, "an integer does not fit in 64 signed bits");
    }
    return jinja_int((int64_t)number.real);
}

static struct value to_float(const struct call *call) {
    struct value number = as_number(call->task, call->self);
    if (number.kind == VALUE_ABSENT) {
        return call->at[0].kind == VALUE_ABSENT ? jinja_float(0) : call->at[0];
    }
    return jinja_float(jinja_need_real(call->task, number));
}

static struct value absolute(const struct call *call) {
    double real = jinja_need_real(call->task, call->self);
    if (call->self.kind == VALUE_FLOAT) {
        return jinja_float(fabs(real));
    }
    return jinja_operate(call->task, OPERATION_MULTIPLY, call->self, jinja_int(real < 0 ? -1 : 1));
}

/* Python rounds the exact decimal expansion, as printing does. */
static struct value round_number(const struct call *call) {
    struct task *task = call->task;
    int64_t precision = call->at[0].kind == VALUE_ABSENT ? 0 : jinja_need_int(task, call->at[0]);
    if (precision < 0) {
        jinja_fail(task, "a negative precision is not supported");
    }
    if (jinja_is_integer(call->self)) {
        return jinja_int(call->self.integer);
    }
    struct value form = jinja_percent(task, jinja_span("%%.%df"), jinja_int(precision));
    return jinja_float(
        strtod(bare_number(task, jinja_percent(task, form.text, call->self).text), NULL));
}

static const struct builtin FILTERS[] = {
    {"abs", absolute, 0, {0}},
    {"capitalize", change_case, CASING_CAPITALIZE, {0}},
    {"e", escape, 0, {0}},
    {"escape", escape, 0, {0}},
    {"float", to_float, 0, {"default"}},
    {"format", format, 0, {"*"}},
    {"indent", indent, 0, {"width", "first", "blank"}},
    {"int", to_int, 0, {"default"}},
    {"lower", change_case, CASING_LOWER, {0}},
    {"replace", replace, 0, {"*"}},
    {"round", round_number, 0, {"precision"}},
    {"safe", safe, 0, {0}},
    {"string", string, 0, {0}},
    {"title", change_case, CASING_HEADING, {0}},
    {"trim", trim, 0, {"*"}},
    {"upper", change_case, CASING_UPPER, {0}},
    {0},
};

const struct builtin *jinja_find_scalar_filter(struct span name) {
    return jinja_find_row(FILTERS, name);
}
