/* Drives the template renderer for tests: answers each JSON line on standard input.
 *   {"template": T, "variables": {...}}  ->  {"text": rendered} or {"error": message} */
#include <stdio.h>
#include <stdlib.h>

#include "engine/jinja/jinja.h"

static const struct json_limits LIMITS = {.max_depth = 64, .max_values = 1 << 20};

static bool render(const cJSON *request, struct buffer *text, struct error *error) {
    struct buffer source = {0};
    struct jinja *jinja = NULL;
    if (json_text(json_get(request, "template"), &source, error)) {
        jinja = jinja_compile(source.data, source.length, error);
    }
    buffer_free(&source);
    bool ok = jinja && jinja_render(jinja, json_get(request, "variables"), text, error);
    jinja_free(jinja);
    return ok;
}

int main(void) {
    char *line = NULL;
    size_t capacity = 0;
    for (ssize_t n_bytes; (n_bytes = getline(&line, &capacity, stdin)) > 0;) {
        struct error error;
        struct buffer text = {0};
        struct buffer quoted = {0};
        cJSON *request = json_parse(line, (size_t)n_bytes, LIMITS, &error);
        bool ok = request && render(request, &text, &error);
        if (!ok) {
            buffer_append_text(&text, error.message);
        }
        json_write_string(&quoted, text.data, text.length);
        printf("{\"%s\":%s}\n", ok ? "text" : "error", quoted.data);
        buffer_free(&quoted);
        buffer_free(&text);
        cJSON_Delete(request);
    }
    free(line);
    return 0;
}
