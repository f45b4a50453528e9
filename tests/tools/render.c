/* Drives the template renderer for tests: answers each JSON line on standard input with
 * {"text": rendered} or {"error": message}. With "masked": true, each byte of the text that is not
 * the template's own is a #. A line is {"template": T, "variables": {...}} or, given
 * a model's folder as the argument, a conversation under the names of a chat request. With "fit":
 * true it is first rewritten as the server does. With "reply": R, the answer is how R is parsed, as
 * "format name", and "\\x1e", a letter of RCFA and the text for each part. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "text/chat/chat_template.h"
#include "text/chat/reply_parser.h"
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

struct parts {
    struct buffer text;
    char last_letter;
};

static void take_text(void *context, enum reply_part part, struct text_view text) {
    struct parts *parts = context;
    if ("RCFA"[part] != parts->last_letter || part == REPLY_CALL) {
        parts->last_letter = "RCFA"[part];
        buffer_format(&parts->text, "\x1e%c", parts->last_letter);
    }
    buffer_append(&parts->text, text.data, text.length);
}

static void take_marker(void *context, struct text_view marker) {
    (void)context;
    (void)marker;
}

/* Cuts the reply at every byte in turn, where a copy of the parser takes over. */
static bool parse_reply(struct chat_format format, const struct tool_use *use, const char *reply,
                        struct buffer *out, struct error *error) {
    bool is_same = true;
    for (size_t cut = 0; cut <= strlen(reply); cut++) {
        struct parts parts = {0};
        buffer_append_text(&parts.text, format.tools->name);
        struct reply_sink sink = {take_text, take_marker, &parts};
        struct reply_parser *first = reply_parser_new(format, use, (struct text_view){"", 0});
        reply_parser_push(first, (struct text_view){reply, cut}, sink);
        struct reply_parser *second = reply_parser_copy(first);
        reply_parser_free(first);
        reply_parser_push(second, (struct text_view){reply + cut, strlen(reply + cut)}, sink);
        reply_parser_finish(second, false, sink);
        reply_parser_free(second);
        is_same = is_same && (cut == 0 || strcmp(out->data, parts.text.data) == 0);
        buffer_free(out);
        *out = parts.text;
    }
    return is_same || error_set(error, "the parts depend on the cut");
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
    struct tool_use use = {.tools = (cJSON *)conversation.tools, .choice = TOOL_CHOICE_AUTO};
    if (cJSON_IsTrue(json_get(request, "fit")) &&
        !chat_template_fit(chat, (cJSON *)conversation.messages, &use, error)) {
        return false;
    }
    struct chat_prompt prompt;
    bool ok = chat_template_render(chat, &conversation, &prompt, error);
    *out = prompt.rendered;
    const char *reply = cJSON_GetStringValue(json_get(request, "reply"));
    if (ok && reply != NULL) {
        ok = parse_reply(prompt.format, &use, reply, &out->text, error);
    }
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
