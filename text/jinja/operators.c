/* Comparison and arithmetic. Integers have 64 bits, and fail rather than wrap. */
#include <math.h>
#include <string.h>

#include "text/jinja/value.h"

enum {
    COMPARED_BYTES_PER_STEP = 64
};

static bool is_sequence(struct value value) {
    return value.kind == VALUE_LIST || value.kind == VALUE_TUPLE;
}

static int compare_text(struct task *task, struct span left, struct span right) {
    size_t shared = left.length < right.length ? left.length : right.length;
    jinja_spend(task, shared / COMPARED_BYTES_PER_STEP);
    int order = memcmp(left.data, right.data, shared);
    return order != 0 ? order : (left.length > shared) - (right.length > shared);
}

static bool equal_items(struct task *task, const struct items *left, const struct items *right,
                        bool keyed) {
    bool same = left->count == right->count;
    jinja_enter(task);
    for (size_t i = 0; same && i < left->count; i += keyed ? 2 : 1) {
        same = keyed ? jinja_equal(task, left->at[i + 1], jinja_lookup(task, right, left->at[i]))
                     : jinja_equal(task, left->at[i], right->at[i]);
    }
    jinja_leave(task);
    return same;
}

bool jinja_equal(struct task *task, struct value left, struct value right) {
    jinja_spend(task, 1);
    if (jinja_is_integer(left) && jinja_is_integer(right)) {
        return left.integer == right.integer;
    }
    if (jinja_is_number(left) && jinja_is_number(right)) {
        return jinja_need_real(task, left) == jinja_need_real(task, right);
    }
    if (left.kind != right.kind) {
        return false;
    }
    switch (left.kind) {
    case VALUE_UNDEFINED:
    case VALUE_NONE:
        return true;
    case VALUE_HUGE_INT:
    case VALUE_STRING:
        return left.text.length == right.text.length &&
               compare_text(task, left.text, right.text) == 0;
    case VALUE_LIST:
    case VALUE_TUPLE:
    case VALUE_RANGE:
    case VALUE_DICT:
        return equal_items(task, left.items, right.items, left.kind == VALUE_DICT);
    default:
        jinja_refuse(task, "compare", left);
    }
}

static bool is_less(struct task *task, struct value left, struct value right) {
    jinja_spend(task, 1);
    if (jinja_is_integer(left) && jinja_is_integer(right)) {
        return left.integer < right.integer;
    }
    if (left.kind == VALUE_STRING) {
        return compare_text(task, left.text, jinja_need_string(task, right)) < 0;
    }
    if (!jinja_is_number(left) || !jinja_is_number(right)) {
        jinja_refuse(task, "order", jinja_is_number(left) ? right : left);
    }
    return jinja_need_real(task, left) < jinja_need_real(task, right);
}

void jinja_sort(struct task *task, struct items items, struct items keys, bool reverse) {
    for (size_t i = 1; i < keys.count; i++) {
        struct value item = items.at[i];
        struct value key = keys.at[i];
        size_t j = i;
        for (; j > 0 &&
               (reverse ? is_less(task, keys.at[j - 1], key) : is_less(task, key, keys.at[j - 1]));
             j--) {
            items.at[j] = items.at[j - 1];
            keys.at[j] = keys.at[j - 1];
        }
        items.at[j] = item;
        keys.at[j] = key;
    }
}

static bool contains(struct task *task, struct value whole, struct value part) {
    if (whole.kind == VALUE_STRING) {
        return jinja_find(task, whole.text, jinja_need_string(task, part), 0) != SIZE_MAX;
    }
    if (whole.kind == VALUE_DICT) {
        return jinja_lookup(task, whole.items, part).kind != VALUE_ABSENT;
    }
    struct items items = jinja_iterate(task, whole);
    for (size_t i = 0; i < items.count; i++) {
        if (jinja_equal(task, items.at[i], part)) {
            return true;
        }
    }
    return false;
}

static struct value concatenate(struct task *task, struct span left, struct span right) {
    struct writer out = {.capacity = left.length + right.length};
    out.data = jinja_allocate(task, out.capacity);
    jinja_write(task, &out, left);
    jinja_write(task, &out, right);
    return jinja_string(jinja_written(&out));
}

static struct value add_text(struct task *task, struct value left, struct value right) {
    jinja_need_string(task, right);
    if (!left.is_markup && !right.is_markup) {
        return concatenate(task, left.text, right.text);
    }
    struct value sum =
        concatenate(task, jinja_escape(task, left).text, jinja_escape(task, right).text);
    sum.is_markup = true;
    return sum;
}

static void extend(struct task *task, struct items *items, const struct items *more) {
    for (size_t i = 0; i < more->count; i++) {
        jinja_push(task, items, more->at[i]);
    }
}

static struct value repeat(struct task *task, struct value value, int64_t n_times) {
    struct value result = jinja_collection(task, value.kind);
    struct writer out = {0};
    jinja_spend(task, n_times > 0 ? (size_t)n_times : 0);
    for (int64_t i = 0; i < n_times; i++) {
        if (value.kind == VALUE_STRING) {
            jinja_write(task, &out, value.text);
        } else {
            extend(task, result.items, value.items);
        }
    }
    return value.kind == VALUE_STRING ? jinja_string(jinja_written(&out)) : result;
}

static int64_t on_integers(struct task *task, enum operation operation, int64_t left,
                           int64_t right) {
    int64_t result = 1;
    bool overflow = false;
    if (operation == OPERATION_ADD) {
        overflow = __builtin_add_overflow(left, right, &result);
    } else if (operation == OPERATION_SUBTRACT) {
        overflow = __builtin_sub_overflow(left, right, &result);
    } else if (operation == OPERATION_MULTIPLY) {
        overflow = __builtin_mul_overflow(left, right, &result);
    } else if (operation == OPERATION_POWER) {
        for (int64_t i = 0; i < right && !overflow; i++) {
            jinja_spend(task, 1);
            overflow = __builtin_mul_overflow(result, left, &result);
        }
    } else if (right == 0) {
        jinja_fail(task, "division by zero");
    } else if (left == INT64_MIN && right == -1) {
        overflow = true;
    } else {
        bool rounded_up = left % right != 0 && (left < 0) != (right < 0);
        result = operation == OPERATION_MODULO ? left % right + (rounded_up ? right : 0)
                                               : left / right - rounded_up;
    }
    if (overflow) {
        jinja_fail(task, "an integer does not fit in 64 signed bits");
    }
    return result;
}

static double on_reals(struct task *task, enum operation operation, double left, double right) {
    switch (operation) {
    case OPERATION_ADD:
        return left + right;
    case OPERATION_SUBTRACT:
        return left - right;
    case OPERATION_MULTIPLY:
        return left * right;
    case OPERATION_DIVIDE:
        if (right == 0) {
            jinja_fail(task, "division by zero");
        }
        return left / right;
    default:
        jinja_fail(task, "//, %% and ** are not supported where the result is a float");
    }
}

static struct value calculate(struct task *task, enum operation operation, struct value left,
                              struct value right) {
    if (operation == OPERATION_ADD && left.kind == VALUE_STRING) {
        return add_text(task, left, right);
    }
    if (operation == OPERATION_ADD && is_sequence(left) && left.kind == right.kind) {
        struct value result = jinja_collection(task, left.kind);
        extend(task, result.items, left.items);
        extend(task, result.items, right.items);
        return result;
    }
    if (operation == OPERATION_MULTIPLY && (left.kind == VALUE_STRING || is_sequence(left))) {
        return repeat(task, left, jinja_need_int(task, right));
    }
    if (operation == OPERATION_MULTIPLY && (right.kind == VALUE_STRING || is_sequence(right))) {
        return repeat(task, right, jinja_need_int(task, left));
    }
    if (operation == OPERATION_MODULO && left.kind == VALUE_STRING) {
        return jinja_percent(task, left.text, right);
    }
    if (jinja_is_integer(left) && jinja_is_integer(right) && operation != OPERATION_DIVIDE &&
        (operation != OPERATION_POWER || right.integer >= 0)) {
        return jinja_int(on_integers(task, operation, left.integer, right.integer));
    }
    double first = jinja_need_real(task, left);
    return jinja_float(on_reals(task, operation, first, jinja_need_real(task, right)));
}

struct value jinja_operate(struct task *task, enum operation operation, struct value left,
                           struct value right) {
    switch (operation) {
    case OPERATION_JOIN:
        return concatenate(task, jinja_text(task, left), jinja_text(task, right));
    case OPERATION_EQUAL:
    case OPERATION_UNEQUAL:
        return jinja_bool(jinja_equal(task, left, right) == (operation == OPERATION_EQUAL));
    case OPERATION_LESS:
    case OPERATION_AT_LEAST:
        return jinja_bool(is_less(task, left, right) == (operation == OPERATION_LESS));
    case OPERATION_GREATER:
    case OPERATION_AT_MOST:
        return jinja_bool(is_less(task, right, left) == (operation == OPERATION_GREATER));
    case OPERATION_IN:
    case OPERATION_NOT_IN:
        return jinja_bool(contains(task, right, left) == (operation == OPERATION_IN));
    default:
        break;
    }
    struct value result = calculate(task, operation, left, right);
    return jinja_is_number(result) ? jinja_derive(jinja_derive(result, left), right) : result;
}
