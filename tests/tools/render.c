/* Drives the template renderer for tests: answers each JSON line on standard input with
 * {"text": rendered} or {"error": message}. With "masked": true, each byte of the text that is not
 * the template's own is a #. A line is {"template": T, "variables": {...}} or, given
 * a model's folder as the argument, a conversation under the names of a chat request. */
#include <stdio.h>
#include <stdlib.h>

#include "text/chat/chat_template.h"
#include "text/jinja/jinja.h"

static const struct json_limits LIMITS = {.max_depth = 64, .max_values = 1 << 20};

static bool render(const cJSON *request, struct rendered *out, struct error *error) {
    struct buffer source = {0};
    struct jinja *jinja = NULL;
    if (json_text(json_get(request, "template"), &source, error)) {
        jinja = jinja_compile(source.data, source.length, error);
    }
    buffer_free(&source);
    bool ok = jinja && jinja_render(jinja, json_get(request, "variables"),
                                    (struct render_options){0}, out, error);
    jinja_free(jinja);
    return ok;
}

static bool render_chat(const struct chat_template *chat, const cJSON *request,
                        struct rendered *out, struct error *error) {
    const struct conversation conversation = {
        .messages = json_get(request, "messages"),
        .tools = json_get(request, "tools"),
        .arguments = json_get(request, "chat_template_kwargs"),
        .add_generation_prompt = cJSON_IsTrue(json_get(request, "add_generation_prompt")),
        .continues_last = cJSON_IsTrue(json_get(request, "continue_final_message")),
    };
    struct chat_prompt prompt;
    bool ok = chat_template_render(chat, &conversation, &prompt, error);
    *out = prompt.rendered;
    return ok;
}

static void mask(struct rendered *rendered) {
    for (size_t i = 0; i < rendered->text.length; i++) {
        if (origin_of_range(rendered->origins, i, i + 1) != ORIGIN_TEMPLATE) {
            rendered->text.data[i] = '#';
        }
    }
}

int main(int argc, char **argv) {
    struct error error;
    struct chat_template *chat = argc > 1 ? chat_template_open(argv[1], NULL, &error) : NULL;
    char *line = NULL;
    size_t capacity = 0;
    for (ssize_t n_bytes; (n_bytes = getline(&line, &capacity, stdin)) > 0;) {
        struct rendered out = {0};
        struct buffer quoted = {0};
        cJSON *request = json_parse(line, (size_t)n_bytes, LIMITS, &error);
        bool ok = request &&
                  (chat ? render_chat(chat, request, &out, &error) : render(request, &out, &error));
        if (!ok) {
            buffer_append_text(&out.text, error.message);
        } else if (cJSON_IsTrue(json_get(request, "masked"))) {
            mask(&out);
        }
        json_write_string(&quoted, out.text.data, out.text.length);
        printf("{\"%s\":%s}\n", ok ? "text" : "error", quoted.data);
        buffer_free(&quoted);
        rendered_free(&out);
        cJSON_Delete(request);
    }
    free(line);
    if (chat) {
        chat_template_close(chat);
    }
    return 0;
}
