#include "text/chat/tool_prompt.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "text/chat/chat_prompt.h"
#include "text/chat/tool_use.h"
#include "text/jinja/jinja.h"

static void append(struct buffer *out, const char *text) {
    buffer_append_text(out, text != NULL ? text : "");
}

bool tool_prompt_write_json(const cJSON *value, struct buffer *out, struct error *error) {
    static const char SOURCE[] = "{{ value | tojson }}";
    struct jinja *jinja = jinja_compile(SOURCE, strlen(SOURCE), error);
    cJSON *variables = cJSON_CreateObject();
    REQUIRE(jinja != NULL && cJSON_AddItemReferenceToObject(variables, "value", (cJSON *)value));
    struct rendered json = {0};
    bool ok = jinja_render(jinja, variables, (struct render_options){0}, &json, error);
    append(out, ok ? json.text.data : "");
    rendered_free(&json);
    cJSON_Delete(variables);
    jinja_free(jinja);
    return ok;
}

/* Calls go into an assistant's text, where markers become tokens. Those in a name or an argument
 * must not, so they get JSON's escape for their bracket. */
static void escape_markers(struct buffer *out, size_t start) {
    char *text = memory_format("%s", out->data + start);
    out->length = start;
    for (const char *at = text; *at != '\0'; at++) {
        if (chat_prompt_begins_with_marker(at)) {
            buffer_format(out, "\\u%04x", *at);
        } else {
            buffer_append(out, at, 1);
        }
    }
    free(text);
}

static void append_text(struct buffer *out, const char *text) {
    size_t start = out->length;
    append(out, text);
    escape_markers(out, start);
}

static bool append_json(struct buffer *out, const cJSON *value, struct error *error) {
    size_t start = out->length;
    bool ok = tool_prompt_write_json(value, out, error);
    escape_markers(out, start);
    return ok;
}

static bool write_arguments(const struct argument_syntax *syntax, const cJSON *arguments,
                            struct buffer *out, struct error *error) {
    if (!cJSON_IsObject(arguments)) {
        append_text(out, cJSON_IsString(arguments) ? arguments->valuestring : "{}");
        return true;
    }
    if (syntax == NULL) {
        return append_json(out, arguments, error);
    }
    append(out, syntax->open);
    for (const cJSON *member = arguments->child; member != NULL; member = member->next) {
        append(out, member != arguments->child ? syntax->separator : NULL);
        append(out, syntax->before_key);
        append_text(out, member->string);
        append(out, syntax->after_key);
        if (cJSON_IsString(member)) {
            append(out, syntax->quote);
            append_text(out, member->valuestring);
            append(out, syntax->quote);
        } else if (!append_json(out, member, error)) {
            return false;
        }
        append(out, syntax->after_value);
    }
    append(out, syntax->close);
    return true;
}

bool tool_prompt_write_calls(const struct tool_format *format, const cJSON *calls,
                             struct buffer *out, struct error *error) {
    const struct call_spelling *spelling = &format->spelling;
    append(out, spelling->openings[0]);
    for (const cJSON *call = calls->child; call != NULL; call = call->next) {
        const char *name = tool_name(call);
        if (call != calls->child && spelling->separator == NULL) {
            append(out, "\n");
            append(out, spelling->openings[0]);
        } else if (call != calls->child) {
            append(out, spelling->separator);
        }
        append(out, spelling->before_name);
        size_t start = out->length;
        if (spelling->quotes_name) {
            json_write_string(out, name, strlen(name));
        } else {
            append(out, name);
        }
        escape_markers(out, start);
        append(out, spelling->after_name);
        if (!write_arguments(spelling->arguments, json_get(tool_function(call), "arguments"), out,
                             error)) {
            return false;
        }
        append(out, spelling->after_arguments);
    }
    append(out, spelling->closing);
    return true;
}

void tool_prompt_write_example(const struct tool_format *format, struct buffer *out) {
    cJSON *calls =
        cJSON_Parse("[{\"name\": \"TOOL_NAME\", \"arguments\": {\"PARAMETER\": \"VALUE\"}}]");
    struct error error;
    append(out, "To call a tool, write its name and its arguments in exactly this form:\n");
    REQUIRE(calls != NULL && tool_prompt_write_calls(format, calls, out, &error));
    cJSON_Delete(calls);
}

bool tool_prompt_describe(const struct tool_format *format, const cJSON *tools, struct buffer *out,
                          struct error *error) {
    append(out, "# Tools\n\nYou can call these tools, each described by a line of JSON:\n");
    for (const cJSON *tool = tools->child; tool != NULL; tool = tool->next) {
        if (!tool_prompt_write_json(tool_function(tool), out, error)) {
            return false;
        }
        append(out, "\n");
    }
    append(out, "\n");
    tool_prompt_write_example(format, out);
    append(out, "\nThen stop and wait for the result. If you need no tool, just answer.");
    return true;
}

void tool_prompt_escape(const char *text, struct buffer *out) {
    static const char *const TAGS[] = {"tool_call>", "tool_response>"};
    for (const char *bracket; (bracket = strchr(text, '<')) != NULL; text = bracket + 1) {
        const char *name = bracket + 1 + (bracket[1] == '/');
        bool is_tag = false;
        for (size_t i = 0; i < COUNT_OF(TAGS); i++) {
            is_tag |= strncmp(name, TAGS[i], strlen(TAGS[i])) == 0;
        }
        buffer_append(out, text, (size_t)(bracket - text));
        append(out, is_tag ? "&lt;" : "<");
    }
    append(out, text);
}

void tool_prompt_write_result(const char *text, struct buffer *out) {
    append(out, "<tool_response>\n");
    tool_prompt_escape(text, out);
    append(out, "\n</tool_response>");
}
