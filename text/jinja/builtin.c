/* The binding of arguments, and the global functions. */
#include "text/jinja/builtin.h"

#include <string.h>
#include <time.h>

enum {
    MAX_RANGE_ITEMS = 100000,
    DATE_BYTES = 256,
    STEPS_PER_DATE = 256
};

const struct builtin *jinja_find_row(const struct builtin *table, struct span name) {
    for (; table->name; table++) {
        if (jinja_spells(name, table->name)) {
            return table;
        }
    }
    return NULL;
}

bool jinja_is_given(struct value value) {
    return value.kind != VALUE_ABSENT && value.kind != VALUE_NONE;
}

struct value jinja_invoke(struct task *task, const struct builtin *row, struct value self,
                          struct arguments arguments) {
    struct call call = {
        .task = task, .variant = row->variant, .self = self, .arguments = arguments};
    if (!row->parameters[0] || *row->parameters[0] != '*') {
        size_t n_used = 0;
        for (size_t i = 0; i < BUILTIN_MAX_PARAMETERS && row->parameters[i]; i++) {
            call.at[i] = i < arguments.positional.count
                             ? arguments.positional.at[i]
                             : jinja_lookup(task, &arguments.named,
                                            jinja_string(jinja_span(row->parameters[i])));
            n_used += call.at[i].kind != VALUE_ABSENT;
        }
        if (n_used != arguments.positional.count + arguments.named.count / 2) {
            jinja_fail(task, "'%s' does not support these arguments", row->name);
        }
    }
    jinja_enter(task);
    struct value result = row->run(&call);
    jinja_leave(task);
    return result;
}

static struct value raise_exception(const struct call *call) {
    struct span message = jinja_text(call->task, call->at[0]);
    if (message.length == 0 || message.data[0] == '\0') {
        jinja_fail(call->task, "raise_exception was called with no message");
    }
    call->task->line = 0;
    jinja_fail(call->task, "%.*s", SPAN_ARGUMENTS(message));
}

static struct value strftime_now(const struct call *call) {
    struct writer format = {0};
    jinja_write(call->task, &format, jinja_need_string(call->task, call->at[0]));
    jinja_write_character(call->task, &format, 0);
    jinja_spend(call->task, STEPS_PER_DATE);
    /* Python fills in these three itself. */
    if (strstr(format.data, "%f") || strstr(format.data, "%z") || strstr(format.data, "%Z")) {
        jinja_fail(call->task, "strftime_now does not support %%f, %%z or %%Z");
    }
    time_t now = time(NULL);
    struct tm local = {0};
    localtime_r(&now, &local);
    char date[DATE_BYTES];
    size_t n_bytes =
        strftime(date, DATE_BYTES, format.data, call->task->date ? call->task->date : &local);
    if (n_bytes == 0 && *format.data != '\0') {
        jinja_fail(call->task, "strftime_now makes at most %d bytes", DATE_BYTES - 1);
    }
    struct writer out = {0};
    jinja_write(call->task, &out, (struct span){date, n_bytes, NULL});
    jinja_mark(call->task, &out, 0, jinja_origin(call->at[0].text));
    return jinja_string(jinja_written(&out));
}

static struct value range(const struct call *call) {
    bool has_start = call->at[1].kind != VALUE_ABSENT;
    int64_t i = has_start ? jinja_need_int(call->task, call->at[0]) : 0;
    int64_t stop = jinja_need_int(call->task, call->at[has_start]);
    int64_t step = call->at[2].kind != VALUE_ABSENT ? jinja_need_int(call->task, call->at[2]) : 1;
    struct value result = jinja_collection(call->task, VALUE_RANGE);
    while (step == 0 || (step > 0 ? i < stop : i > stop)) {
        if (step == 0 || result.items->count == MAX_RANGE_ITEMS) {
            jinja_fail(call->task, "a range has more than %d items", MAX_RANGE_ITEMS);
        }
        jinja_push(call->task, result.items, jinja_int(i));
        if (__builtin_add_overflow(i, step, &i)) {
            break;
        }
    }
    return result;
}

static void store_all(struct task *task, struct items *pairs, const struct items *more) {
    for (size_t i = 0; i < more->count; i += 2) {
        jinja_store(task, pairs, more->at[i], more->at[i + 1]);
    }
}

static struct value mapping(const struct call *call) {
    struct value result = jinja_collection(call->task, call->variant);
    for (size_t i = 0; i < call->arguments.positional.count; i++) {
        struct value source = call->arguments.positional.at[i];
        if (i > 0 || source.kind != VALUE_DICT) {
            jinja_refuse(call->task, "fill a dict or namespace from", source);
        }
        store_all(call->task, result.items, source.items);
    }
    store_all(call->task, result.items, &call->arguments.named);
    return result;
}

static const struct builtin FUNCTIONS[] = {
    {"dict", mapping, VALUE_DICT, {"*"}},
    {"namespace", mapping, VALUE_NAMESPACE, {"*"}},
    {"raise_exception", raise_exception, 0, {"message"}},
    {"range", range, 0, {"start", "stop", "step"}},
    {"strftime_now", strftime_now, 0, {"format"}},
    {0},
};

const struct builtin *jinja_find_function(struct span name) {
    return jinja_find_row(FUNCTIONS, name);
}
