#include "text/jinja/jinja.h"

#include <stdlib.h>

#include "base/memory.h"
#include "text/jinja/syntax.h"

enum {
    MAX_SOURCE_BYTES = 1 << 20
};

struct jinja {
    struct task compilation; /* Owns the tree. */
    const struct node *statements;
};

struct compiling {
    struct jinja *jinja;
    struct span source;
};

struct rendering {
    const struct jinja *jinja;
    const cJSON *variables;
    struct origin_rule rule;
    struct rendered *out;
};

static void compile(struct task *task, void *context) {
    struct compiling *compiling = context;
    if (compiling->source.length > MAX_SOURCE_BYTES) {
        jinja_fail(task, "the template is longer than %d bytes", MAX_SOURCE_BYTES);
    }
    compiling->jinja->statements = jinja_parse(task, jinja_lex(task, compiling->source));
}

struct jinja *jinja_compile(const char *source, size_t n_bytes, struct error *error) {
    struct jinja *jinja = memory_new(1, sizeof *jinja);
    struct compiling compiling = {jinja, {source, n_bytes, NULL}};
    if (!jinja_attempt(&jinja->compilation, compile, &compiling, error)) {
        jinja_free(jinja);
        return NULL;
    }
    return jinja;
}

void jinja_free(struct jinja *jinja) {
    if (jinja) {
        jinja_release(&jinja->compilation);
        free(jinja);
    }
}

static void render(struct task *task, void *context) {
    struct rendering *rendering = context;
    struct value variables = jinja_from_json(task, rendering->variables, rendering->rule);
    if (variables.kind != VALUE_DICT) {
        jinja_refuse(task, "take variables from", variables);
    }
    struct span text = jinja_run(task, rendering->jinja->statements, *variables.items);
    buffer_append(&rendering->out->text, text.data, text.length);
    if (text.origins) {
        struct origin_runs runs = text.origins->runs;
        runs.at = memory_copy(runs.at, runs.count, sizeof *runs.at);
        rendering->out->origins = runs;
    }
}

void rendered_free(struct rendered *rendered) {
    buffer_free(&rendered->text);
    free(rendered->origins.at);
    *rendered = (struct rendered){0};
}

bool jinja_render(const struct jinja *jinja, const cJSON *variables, struct render_options options,
                  struct rendered *out, struct error *error) {
    struct task task = {
        .cancel = options.cancel, .max_steps = options.max_steps, .date = options.date};
    struct rendering rendering = {jinja, variables, options.origins, out};
    bool ok = jinja_attempt(&task, render, &rendering, error);
    jinja_release(&task);
    return ok;
}
