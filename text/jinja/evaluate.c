/* Walks the tree. Each turn of a loop, each macro call and each captured block has its own scope,
 * so only a namespace carries an assignment out of one. */
#include "text/jinja/builtin.h"
#include "text/jinja/syntax.h"

struct scope {
    struct items variables;
    struct scope *parent;
};

enum flow {
    FLOW_ON,
    FLOW_BREAK,
    FLOW_CONTINUE
};

static struct value evaluate(struct task *task, struct scope *scope, const struct node *node);
static enum flow execute(struct task *task, struct scope *scope, const struct node *statements,
                         struct writer *out);

static struct scope *open_scope(struct task *task, struct scope *parent) {
    struct scope *scope = jinja_allocate(task, sizeof *scope);
    scope->parent = parent;
    return scope;
}

static struct value resolve(struct task *task, const struct scope *scope, struct span name) {
    for (; scope; scope = scope->parent) {
        struct value value = jinja_lookup(task, &scope->variables, jinja_string(name));
        if (value.kind != VALUE_ABSENT) {
            return value;
        }
    }
    const struct builtin *row = jinja_find_function(name);
    return row ? (struct value){.kind = VALUE_BUILTIN, .builtin = {row, NULL}}
               : jinja_undefined(name);
}

static void add_named(struct task *task, struct items *named, struct value key,
                      struct value value) {
    struct span name = jinja_need_string(task, key);
    if (jinja_lookup(task, named, key).kind != VALUE_ABSENT) {
        jinja_fail(task, "the argument '%.*s' is given twice", SPAN_ARGUMENTS(name));
    }
    jinja_store(task, named, key, value);
}

static void spread_named(struct task *task, struct items *named, struct value dict) {
    if (dict.kind != VALUE_DICT) {
        jinja_refuse(task, "**", dict);
    }
    for (size_t i = 0; i < dict.items->count; i += 2) {
        add_named(task, named, dict.items->at[i], dict.items->at[i + 1]);
    }
}

static struct arguments evaluate_arguments(struct task *task, struct scope *scope,
                                           const struct node *node) {
    struct arguments arguments = {0};
    for (; node; node = node->next) {
        if (node->kind == NODE_KEYWORD) {
            add_named(task, &arguments.named, jinja_string(node->name),
                      evaluate(task, scope, node->first));
        } else if (node->kind == NODE_SPREAD_NAMED) {
            spread_named(task, &arguments.named, evaluate(task, scope, node->first));
        } else if (node->kind == NODE_SPREAD) {
            struct items items = jinja_iterate(task, evaluate(task, scope, node->first));
            for (size_t i = 0; i < items.count; i++) {
                jinja_push(task, &arguments.positional, items.at[i]);
            }
        } else {
            jinja_push(task, &arguments.positional, evaluate(task, scope, node));
        }
    }
    return arguments;
}

static void bind_unless_declared(struct task *task, struct items *variables, const char *name,
                                 struct value value) {
    struct value key = jinja_string(jinja_span(name));
    if (jinja_lookup(task, variables, key).kind == VALUE_ABSENT) {
        jinja_store(task, variables, key, value);
    }
}

/* Binds the arguments that no parameter took, if the macro's body names a variable for them.
 * Returns their count. */
static size_t bind_others(struct task *task, const struct node *macro, struct arguments arguments,
                          size_t n_parameters, struct items *variables) {
    size_t n_bound = 0;
    if (macro->uses_kwargs) {
        struct value others = jinja_collection(task, VALUE_DICT);
        for (size_t i = 0; i < arguments.named.count; i += 2) {
            if (jinja_lookup(task, variables, arguments.named.at[i]).kind == VALUE_ABSENT) {
                jinja_store(task, others.items, arguments.named.at[i], arguments.named.at[i + 1]);
                n_bound++;
            }
        }
        bind_unless_declared(task, variables, "kwargs", others);
    }
    if (macro->uses_varargs) {
        struct value others = jinja_collection(task, VALUE_TUPLE);
        for (size_t i = n_parameters; i < arguments.positional.count; i++, n_bound++) {
            jinja_push(task, others.items, arguments.positional.at[i]);
        }
        bind_unless_declared(task, variables, "varargs", others);
    }
    return n_bound;
}

static struct value call_macro(struct task *task, struct value macro, struct arguments arguments) {
    const struct node *node = macro.macro.node;
    struct scope *scope = open_scope(task, macro.macro.scope);
    size_t n_used = 0;
    size_t index = 0;
    for (const struct node *parameter = node->first; parameter;
         parameter = parameter->next, index++) {
        struct value name = jinja_string(parameter->name);
        struct value value = index < arguments.positional.count
                                 ? arguments.positional.at[index]
                                 : jinja_lookup(task, &arguments.named, name);
        if (value.kind != VALUE_ABSENT) {
            n_used++;
        } else {
            value = parameter->first ? evaluate(task, scope, parameter->first)
                                     : jinja_undefined(parameter->name);
        }
        jinja_store(task, &scope->variables, name, value);
    }
    n_used += bind_others(task, node, arguments, index, &scope->variables);
    if (n_used != arguments.positional.count + arguments.named.count / 2) {
        jinja_fail(task, "the macro '%.*s' does not take these arguments",
                   SPAN_ARGUMENTS(node->name));
    }
    return evaluate(task, scope, node->second);
}

static struct value evaluate_call(struct task *task, struct scope *scope, const struct node *node) {
    struct value subject = evaluate(task, scope, node->first);
    struct arguments arguments = evaluate_arguments(task, scope, node->second);
    if (node->kind == NODE_FILTER) {
        return jinja_filter(task, node->name, subject, arguments);
    }
    if (node->kind == NODE_TEST) {
        return jinja_test(task, node->name, subject, arguments);
    }
    if (subject.kind == VALUE_MACRO) {
        return call_macro(task, subject, arguments);
    }
    if (subject.kind == VALUE_UNDEFINED) {
        jinja_fail(task, "the function or method '%.*s' is undefined or not supported",
                   SPAN_ARGUMENTS(subject.text));
    }
    if (subject.kind != VALUE_BUILTIN) {
        jinja_refuse(task, "call", subject);
    }
    const struct value *self = subject.builtin.self;
    return jinja_invoke(task, subject.builtin.row, self ? *self : (struct value){0}, arguments);
}

static struct value evaluate_collection(struct task *task, struct scope *scope,
                                        const struct node *node) {
    struct items items = evaluate_arguments(task, scope, node->first).positional;
    if (node->kind != NODE_DICT) {
        struct value sequence =
            jinja_collection(task, node->kind == NODE_LIST ? VALUE_LIST : VALUE_TUPLE);
        *sequence.items = items;
        return sequence;
    }
    struct value dict = jinja_collection(task, VALUE_DICT);
    for (size_t i = 0; i < items.count; i += 2) {
        jinja_store(task, dict.items, items.at[i], items.at[i + 1]);
    }
    return dict;
}

/* For the nodes that start by evaluating `first`. */
static struct value evaluate_operator(struct task *task, struct scope *scope,
                                      const struct node *node) {
    struct value first = evaluate(task, scope, node->first);
    switch (node->kind) {
    case NODE_ATTRIBUTE:
        return jinja_attribute(task, first, node->name);
    case NODE_ITEM:
        return jinja_item(task, first, evaluate(task, scope, node->second));
    case NODE_SLICE:
        return jinja_slice(task, first,
                           evaluate_arguments(task, scope, node->second).positional.at);
    case NODE_NOT:
        return jinja_bool(!jinja_is_true(first));
    case NODE_AND:
        return jinja_is_true(first) ? evaluate(task, scope, node->second) : first;
    case NODE_OR:
        return jinja_is_true(first) ? first : evaluate(task, scope, node->second);
    case NODE_CHOICE:
        return evaluate(task, scope, jinja_is_true(first) ? node->second : node->third);
    default:
        return jinja_operate(task, node->operation, first, evaluate(task, scope, node->second));
    }
}

static struct value evaluate(struct task *task, struct scope *scope, const struct node *node) {
    struct value value = node->value;
    struct writer captured = {0};
    int outer_line = task->line;
    task->line = node->line;
    jinja_enter(task);
    switch (node->kind) {
    case NODE_LITERAL:
        break;
    case NODE_NAME:
        value = resolve(task, scope, node->name);
        break;
    case NODE_LIST:
    case NODE_TUPLE:
    case NODE_DICT:
        value = evaluate_collection(task, scope, node);
        break;
    case NODE_CALL:
    case NODE_FILTER:
    case NODE_TEST:
        value = evaluate_call(task, scope, node);
        break;
    case NODE_CAPTURE:
        execute(task, open_scope(task, scope), node->first, &captured);
        value = jinja_string(jinja_written(&captured));
        break;
    default:
        value = evaluate_operator(task, scope, node);
    }
    jinja_leave(task);
    task->line = outer_line;
    return value;
}

static void assign(struct task *task, struct scope *scope, const struct node *target,
                   struct value value) {
    if (target->kind == NODE_NAME) {
        jinja_store(task, &scope->variables, jinja_string(target->name), value);
        return;
    }
    if (target->kind == NODE_ATTRIBUTE) {
        struct value object = evaluate(task, scope, target->first);
        if (object.kind != VALUE_NAMESPACE) {
            jinja_refuse(task, "set an attribute of", object);
        }
        jinja_store(task, object.items, jinja_string(target->name), value);
        return;
    }
    struct items items = jinja_iterate(task, value);
    const struct node *part = target->first;
    size_t index = 0;
    for (; part && index < items.count; part = part->next) {
        assign(task, scope, part, items.at[index++]);
    }
    if (part || index < items.count) {
        jinja_fail(task, "the number of names does not match the %zu values", items.count);
    }
}

static struct items *choose_items(struct task *task, struct scope *scope, const struct node *each) {
    struct items all = jinja_iterate(task, evaluate(task, scope, each->second));
    struct items *chosen = jinja_allocate(task, sizeof *chosen);
    if (!each->third) {
        *chosen = all;
        return chosen;
    }
    struct scope *inner = open_scope(task, scope);
    for (size_t i = 0; i < all.count; i++) {
        assign(task, inner, each->first, all.at[i]);
        if (jinja_is_true(evaluate(task, inner, each->third))) {
            jinja_push(task, chosen, all.at[i]);
        }
    }
    return chosen;
}

static enum flow execute_for(struct task *task, struct scope *scope, const struct node *node,
                             struct writer *out) {
    const struct items *items = choose_items(task, scope, node->first);
    struct scope *inner = open_scope(task, scope);
    /* Jinja runs the else part unless some turn reached the end of the body. */
    bool completed = false;
    enum flow flow = FLOW_ON;
    for (size_t i = 0; i < items->count && flow != FLOW_BREAK; i++) {
        inner->variables.count = 0;
        assign(task, inner, node->first->first, items->at[i]);
        struct value loop = {.kind = VALUE_LOOP, .loop = {items, i}};
        jinja_store(task, &inner->variables, jinja_string(jinja_span("loop")), loop);
        flow = execute(task, inner, node->second, out);
        completed = completed || flow == FLOW_ON;
    }
    return completed ? FLOW_ON : execute(task, open_scope(task, scope), node->third, out);
}

static enum flow execute(struct task *task, struct scope *scope, const struct node *statements,
                         struct writer *out) {
    enum flow flow = FLOW_ON;
    jinja_enter(task);
    for (const struct node *node = statements; node && flow == FLOW_ON; node = node->next) {
        task->line = node->line;
        switch (node->kind) {
        case NODE_PRINT:
            jinja_write(task, out, jinja_text(task, evaluate(task, scope, node->first)));
            break;
        case NODE_IF:
            flow = execute(task, scope,
                           jinja_is_true(evaluate(task, scope, node->first)) ? node->second
                                                                             : node->third,
                           out);
            break;
        case NODE_FOR:
            flow = execute_for(task, scope, node, out);
            break;
        case NODE_SET:
            assign(task, scope, node->first, evaluate(task, scope, node->second));
            break;
        case NODE_MACRO:
            jinja_store(task, &scope->variables, jinja_string(node->name),
                        (struct value){.kind = VALUE_MACRO, .macro = {node, scope}});
            break;
        default:
            flow = node->kind == NODE_BREAK ? FLOW_BREAK : FLOW_CONTINUE;
        }
    }
    jinja_leave(task);
    return flow;
}

struct span jinja_run(struct task *task, const struct node *statements, struct items variables) {
    struct scope *scope = open_scope(task, NULL);
    scope->variables = variables;
    struct writer out = {0};
    execute(task, scope, statements, &out);
    return jinja_written(&out);
}
