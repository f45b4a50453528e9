/* Jinja templates, rendered as transformers renders chat templates: trim_blocks and lstrip_blocks,
 * loop controls, its tojson, raise_exception and strftime_now. A template is read-only once
 * compiled, so any number of threads may render it. Depth, steps and output are capped. */
#ifndef GANNET_TEXT_JINJA_JINJA_H
#define GANNET_TEXT_JINJA_JINJA_H

#include <stdatomic.h>
#include <time.h>

#include "text/jinja/origin.h"

struct jinja;

/* `source` is UTF-8. Syntax that is wrong or not supported is refused with its line and column. */
struct jinja *jinja_compile(const char *source, size_t n_bytes, struct error *error);
void jinja_free(struct jinja *jinja);

/* Rendered text, and where each of its bytes came from. A zeroed struct is empty. */
struct rendered {
    struct buffer text;
    struct origin_runs origins;
};

void rendered_free(struct rendered *rendered);

struct render_options {
    struct origin_rule origins;
    const atomic_bool *cancel; /* optional: once another thread sets it, the rendering fails */
    size_t max_steps;          /* optional: a lower cap than the usual */
    const struct tm *date;     /* optional: what strftime_now gives in place of the local time */
};

/* Fills an empty `out`. `variables` is an object from json_parse, or built from such values.
 * A failure's message is that of raise_exception, or names the cause and its line. */
bool jinja_render(const struct jinja *jinja, const cJSON *variables, struct render_options options,
                  struct rendered *out, struct error *error);

/* How many bytes of UTF-8 Python's lstrip and rstrip would drop. */
size_t jinja_leading_space(const char *text, size_t n_bytes);
size_t jinja_trailing_space(const char *text, size_t n_bytes);

#endif
