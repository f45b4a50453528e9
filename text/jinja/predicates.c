/* Jinja's tests: what follows `is`. */
#include "text/jinja/builtin.h"

enum {
    NUMBERS = 1 << VALUE_BOOL | 1 << VALUE_INT | 1 << VALUE_HUGE_INT | 1 << VALUE_FLOAT,
    /* Jinja's undefined value has a length and can be subscripted and called, if only to fail. */
    SEQUENCES = 1 << VALUE_UNDEFINED | 1 << VALUE_STRING | 1 << VALUE_LIST | 1 << VALUE_TUPLE |
                1 << VALUE_RANGE | 1 << VALUE_DICT,
    ITERABLES = SEQUENCES | 1 << VALUE_VIEW | 1 << VALUE_GENERATOR | 1 << VALUE_LOOP,
    CALLABLES = 1 << VALUE_UNDEFINED | 1 << VALUE_LOOP | 1 << VALUE_MACRO | 1 << VALUE_BUILTIN,
};

static struct value has_kind(const struct call *call) {
    return jinja_bool(call->variant & (1 << call->self.kind));
}

static struct value is_bool(const struct call *call) {
    return jinja_bool(call->self.kind == VALUE_BOOL && call->self.integer == call->variant);
}

/* Only these values have an identity that does not depend on Python's memory. */
static struct value is_same(const struct call *call) {
    struct value other = call->at[0];
    if (other.kind != VALUE_BOOL && other.kind != VALUE_NONE) {
        jinja_refuse(call->task, "use sameas with", other);
    }
    return jinja_bool(call->self.kind == other.kind && jinja_equal(call->task, call->self, other));
}

static struct value compares(const struct call *call) {
    if (call->at[0].kind == VALUE_ABSENT) {
        jinja_refuse(call->task, "compare with", call->at[0]);
    }
    return jinja_operate(call->task, call->variant, call->self, call->at[0]);
}

static struct value has_remainder(const struct call *call) {
    struct value divisor = call->at[0].kind == VALUE_ABSENT ? jinja_int(2) : call->at[0];
    return jinja_bool(jinja_operate(call->task, OPERATION_MODULO, call->self, divisor).integer ==
                      call->variant);
}

static const struct builtin TESTS[] = {
    {"defined", has_kind, ~(1 << VALUE_UNDEFINED), {0}},
    {"undefined", has_kind, 1 << VALUE_UNDEFINED, {0}},
    {"none", has_kind, 1 << VALUE_NONE, {0}},
    {"string", has_kind, 1 << VALUE_STRING, {0}},
    {"mapping", has_kind, 1 << VALUE_DICT, {0}},
    {"boolean", has_kind, 1 << VALUE_BOOL, {0}},
    {"integer", has_kind, 1 << VALUE_INT | 1 << VALUE_HUGE_INT, {0}},
    {"float", has_kind, 1 << VALUE_FLOAT, {0}},
    {"number", has_kind, NUMBERS, {0}},
    {"sequence", has_kind, SEQUENCES, {0}},
    {"iterable", has_kind, ITERABLES, {0}},
    {"callable", has_kind, CALLABLES, {0}},
    {"true", is_bool, true, {0}},
    {"false", is_bool, false, {0}},
    {"even", has_remainder, 0, {0}},
    {"odd", has_remainder, 1, {0}},
    {"divisibleby", has_remainder, 0, {"num"}},
    {"equalto", compares, OPERATION_EQUAL, {"other"}},
    {"eq", compares, OPERATION_EQUAL, {"other"}},
    {"==", compares, OPERATION_EQUAL, {"other"}},
    {"ne", compares, OPERATION_UNEQUAL, {"other"}},
    {"!=", compares, OPERATION_UNEQUAL, {"other"}},
    {"lt", compares, OPERATION_LESS, {"other"}},
    {"le", compares, OPERATION_AT_MOST, {"other"}},
    {"gt", compares, OPERATION_GREATER, {"other"}},
    {"ge", compares, OPERATION_AT_LEAST, {"other"}},
    {"<", compares, OPERATION_LESS, {"other"}},
    {"<=", compares, OPERATION_AT_MOST, {"other"}},
    {">", compares, OPERATION_GREATER, {"other"}},
    {">=", compares, OPERATION_AT_LEAST, {"other"}},
    {"lessthan", compares, OPERATION_LESS, {"other"}},
    {"greaterthan", compares, OPERATION_GREATER, {"other"}},
    {"sameas", is_same, 0, {"other"}},
    {"in", compares, OPERATION_IN, {"seq"}},
    {0},
};

struct value jinja_test(struct task *task, struct span name, struct value subject,
                        struct arguments arguments) {
    const struct builtin *row = jinja_find_row(TESTS, name);
    if (!row) {
        jinja_fail(task, "the test '%.*s' is not supported", SPAN_ARGUMENTS(name));
    }
    return jinja_invoke(task, row, subject, arguments);
}
