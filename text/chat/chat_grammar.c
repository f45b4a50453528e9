/* Calls are spelled as the templates spell them. reply_parser reads back whatever these allow. */
#include "text/chat/chat_grammar.h"

#include <string.h>

#include "text/grammar/schema/schema.h"

enum {
    /* Enough for the blank line that models leave; more would let one stall. */
    MAX_SPACES_AFTER_REASONING = 2
};

static term literal(struct rules *rules, const char *text) {
    return rules_bytes(rules, text, strlen(text));
}

static term optional(struct rules *rules, term item) {
    return rules_either(rules, TERM_EMPTY, item);
}

static term enclose(struct rules *rules, term before, term inside, term after) {
    return rules_join(rules, before, rules_join(rules, inside, after));
}

/* The special token of that spelling, if there is one, and else the text. */
static term marker(struct rules *rules, const struct tokenizer *tokenizer, const char *text) {
    size_t length = strlen(text);
    struct encoding encoding;
    struct error error;
    term found = literal(rules, text);
    if (!tokenizer_encode(tokenizer, text, length, (struct encode_options){0}, &encoding, &error)) {
        return found;
    }
    for (size_t i = 0; i < encoding.n_tokens; i++) {
        size_t n_bytes;
        const char *bytes = tokenizer_bytes(tokenizer, encoding.ids[i], &n_bytes);
        if (tokenizer_is_special(tokenizer, encoding.ids[i]) && n_bytes == length &&
            memcmp(bytes, text, length) == 0) {
            found = rules_token(rules, encoding.ids[i]);
        }
    }
    encoding_free(&encoding);
    return found;
}

/* Arguments are an object, whether or not the schema says so. */
static bool read_arguments(struct rules *rules, const cJSON *parameters, term *out,
                           struct error *error) {
    if (parameters == NULL) {
        *out = literal(rules, "{}");
        return true;
    }
    const cJSON *type = json_get(parameters, "type");
    bool says_object = cJSON_IsString(type) && strcmp(type->valuestring, "object") == 0;
    if (says_object) {
        return schema_read_arguments(rules, parameters, out, error);
    }
    if (type != NULL || !cJSON_IsObject(parameters)) {
        return error_set(error, "must be a schema whose type is \"object\"");
    }
    cJSON *typed = cJSON_Duplicate(parameters, true);
    REQUIRE(cJSON_AddStringToObject(typed, "type", "object") != NULL);
    bool is_read = schema_read_arguments(rules, typed, out, error);
    cJSON_Delete(typed);
    return is_read;
}

static term call_object(struct chat_format format, struct rules *rules, const char *name,
                        term arguments) {
    struct buffer head = {0};
    buffer_append_text(&head, "{\"name\": ");
    json_write_string(&head, name, strlen(name));
    buffer_format(&head,
                  ", \"%s\": ", format.tools == TOOL_CALLS_LLAMA ? "parameters" : "arguments");
    term call = enclose(rules, literal(rules, head.data), arguments, literal(rules, "}"));
    buffer_free(&head);
    return call;
}

static bool has_bare_names(struct chat_format format) {
    return format.tools == TOOL_CALLS_MISTRAL && format.marks_arguments;
}

static bool read_call(struct chat_format format, struct rules *rules,
                      const struct tokenizer *tokenizer, const char *name, const cJSON *parameters,
                      term *out, struct error *error) {
    if (has_bare_names(format) && strpbrk(name, "[]{ \t\n\v\f\r") != NULL) {
        return error_set(error, "this model cannot write a name with a space or a bracket in it");
    }
    term arguments = TERM_NOTHING;
    if (!read_arguments(rules, parameters, &arguments, error)) {
        return error_prefix(error, "parameters");
    }
    if (has_bare_names(format)) {
        term between = marker(rules, tokenizer, MARKER_MISTRAL_ARGUMENTS);
        *out = enclose(rules, literal(rules, name), between, arguments);
    } else {
        *out = call_object(format, rules, name, arguments);
    }
    return true;
}

static term series(struct rules *rules, term item, const char *separator, bool allows_many) {
    if (!allows_many) {
        return item;
    }
    term next = rules_join(rules, literal(rules, separator), item);
    return rules_join(rules, item, rules_repeat(rules, next, 0, REPEAT_UNBOUNDED));
}

static term mark_calls(struct chat_format format, struct rules *rules,
                       const struct tokenizer *tokenizer, term call, bool allows_many) {
    if (format.tools == TOOL_CALLS_LLAMA) {
        /* Only one: Llama's templates refuse a turn with more when it is sent back. */
        return rules_join(rules, optional(rules, marker(rules, tokenizer, MARKER_LLAMA)), call);
    }
    if (format.tools == TOOL_CALLS_MISTRAL) {
        term start = marker(rules, tokenizer, MARKER_MISTRAL);
        if (has_bare_names(format)) {
            return series(rules, rules_join(rules, start, call), "", allows_many);
        }
        term array = enclose(rules, literal(rules, "["), series(rules, call, ", ", allows_many),
                             literal(rules, "]"));
        return enclose(rules, start, optional(rules, literal(rules, " ")), array);
    }
    term line = enclose(rules, literal(rules, "\n"), call, literal(rules, "\n"));
    term tagged = enclose(rules, marker(rules, tokenizer, MARKER_HERMES), line,
                          marker(rules, tokenizer, MARKER_HERMES_END));
    return series(rules, tagged, "\n", allows_many);
}

bool chat_grammar_calls(struct chat_format format, struct rules *rules,
                        const struct tokenizer *tokenizer, const cJSON *tools, const char *name,
                        bool allows_many, term *out, struct error *error) {
    term any_call = TERM_NOTHING;
    bool is_found = false;
    int index = 0;
    for (const cJSON *tool = tools == NULL ? NULL : tools->child; tool != NULL;
         tool = tool->next, index++) {
        const cJSON *function = json_get(tool, "function");
        const char *own_name = "";
        if (!json_string(json_get(function, "name"), &own_name, error) || own_name[0] == '\0') {
            return error_set(error, "tools[%d].function.name must be a string, not empty", index);
        }
        if (name != NULL && strcmp(name, own_name) != 0) {
            continue;
        }
        term call = TERM_NOTHING;
        if (!read_call(format, rules, tokenizer, own_name, json_get(function, "parameters"), &call,
                       error)) {
            return error_prefix(error, "tools[%d] (%s)", index, own_name);
        }
        any_call = rules_either(rules, any_call, call);
        is_found = true;
    }
    if (!is_found) {
        return name == NULL ? error_set(error, "tool_choice needs at least one of `tools`")
                            : error_set(error, "tool_choice names %s, which is not a tool", name);
    }
    *out = mark_calls(format, rules, tokenizer, any_call, allows_many);
    return true;
}

term chat_grammar_after_reasoning(struct chat_format format, struct rules *rules,
                                  const struct tokenizer *tokenizer, term answer) {
    if (format.reasoning == REASONING_NONE) {
        return answer;
    }
    struct character_range all = {0, LAST_CHARACTER};
    term character = rules_character(rules, &all, 1, SPELLING_PLAIN);
    term text = rules_repeat(rules, character, 0, REPEAT_UNBOUNDED);
    term ended = enclose(rules, text, literal(rules, MARKER_THINK_END), text);
    term space = rules_either(rules, literal(rules, "\n"), literal(rules, " "));
    term reasoning =
        enclose(rules, rules_except(rules, text, ended), marker(rules, tokenizer, MARKER_THINK_END),
                rules_repeat(rules, space, 0, MAX_SPACES_AFTER_REASONING));
    if (format.reasoning == REASONING_POSSIBLE) {
        term start = marker(rules, tokenizer, MARKER_THINK);
        reasoning = optional(rules, rules_join(rules, start, reasoning));
    }
    return rules_join(rules, reasoning, answer);
}
