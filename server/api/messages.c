#include "server/api/messages.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "server/api/fields.h"

enum {
    /* Strings may spell more values than the body that holds them is allowed. */
    MAX_ARGUMENT_BYTES = 1 << 20
};

static void replace_member(cJSON *object, const char *key, cJSON *value) {
    REQUIRE(cJSON_ReplaceItemInObjectCaseSensitive(object, key, value));
}

/* ---- Messages ---- */

static bool append_part(const cJSON *part, struct buffer *text, struct error *error) {
    const char *type = cJSON_GetStringValue(json_get(part, "type"));
    if (type != NULL && strcmp(type, "text") != 0) {
        return error_set(error, "content of type \"%.64s\" is not supported, only text", type);
    }
    const char *piece = cJSON_GetStringValue(json_get(part, "text"));
    if (type == NULL || piece == NULL) {
        return error_set(error,
                         "a part of content must be {\"type\": \"text\", \"text\": \"...\"}");
    }
    buffer_append_text(text, piece);
    return true;
}

/* The text goes back into a tree, so U+0000 keeps the spelling that json_parse gave it. */
static bool join_content(const cJSON *content, struct buffer *text, struct error *error) {
    if (content == NULL || cJSON_IsString(content)) {
        buffer_append_text(text, content != NULL ? content->valuestring : "");
        return true;
    }
    if (!cJSON_IsArray(content)) {
        return error_set(error, "content must be a string, an array of text parts or null");
    }
    for (const cJSON *part = content->child; part != NULL; part = part->next) {
        buffer_append_text(text, part != content->child ? "\n" : "");
        if (!append_part(part, text, error)) {
            return false;
        }
    }
    return true;
}

/* Clients spell the arguments in a string, and templates write them with tojson. A string that is
 * no JSON object, as from a call that was cut short, stays as it is. */
static bool open_arguments(cJSON *function, size_t *n_bytes, struct error *error) {
    cJSON *arguments = (cJSON *)json_get(function, "arguments");
    if (arguments == NULL) {
        cJSON_DeleteItemFromObjectCaseSensitive(function, "arguments");
        REQUIRE(cJSON_AddObjectToObject(function, "arguments") != NULL);
        return true;
    }
    if (!cJSON_IsString(arguments)) {
        return true;
    }
    *n_bytes += strlen(arguments->valuestring);
    if (*n_bytes > MAX_ARGUMENT_BYTES) {
        return error_set(error, "the arguments of all tool_calls are past the limit of %d bytes",
                         MAX_ARGUMENT_BYTES);
    }
    struct error not_json;
    cJSON *parsed = arguments->valuestring[0] == '\0' ? cJSON_CreateObject()
                                                      : fields_parse_string(arguments, &not_json);
    if (cJSON_IsObject(parsed)) {
        replace_member(function, "arguments", parsed);
    } else {
        cJSON_Delete(parsed);
    }
    return true;
}

static bool open_calls(const cJSON *calls, size_t *n_bytes, struct error *error) {
    if (!cJSON_IsArray(calls)) {
        return error_set(error, "tool_calls must be an array");
    }
    for (cJSON *call = calls->child; call != NULL; call = call->next) {
        cJSON *function = (cJSON *)json_get(call, "function");
        function = function != NULL ? function : call; /* transformers allows both */
        if (!cJSON_IsString(json_get(function, "name"))) {
            return error_set(error, "each of tool_calls must have a function with a name");
        }
        if (!open_arguments(function, n_bytes, error)) {
            return false;
        }
    }
    return true;
}

/* Templates ask whether a message has tool_calls, so an empty list is none. */
static bool is_extra(const cJSON *member) {
    if (strcmp(member->string, "tool_calls") == 0 && cJSON_IsArray(member)) {
        return member->child != NULL;
    }
    return !cJSON_IsNull(member) && strcmp(member->string, "role") != 0 &&
           strcmp(member->string, "content") != 0;
}

static void copy_extras(const cJSON *message, cJSON *copy) {
    for (const cJSON *member = message->child; member != NULL; member = member->next) {
        if (is_extra(member)) {
            REQUIRE(cJSON_AddItemToObject(copy, member->string, cJSON_Duplicate(member, true)));
        }
    }
    const cJSON *reasoning = json_get(copy, "reasoning");
    if (reasoning != NULL && json_get(copy, "reasoning_content") == NULL) {
        REQUIRE(cJSON_AddItemToObject(copy, "reasoning_content", cJSON_Duplicate(reasoning, true)));
    }
}

/* A missing key is more often a misspelt one than an empty message. Clients that drop nulls leave
 * it out of an assistant's turn that held only calls or reasoning. */
static bool check_content(const cJSON *message, const cJSON *copy, struct error *error) {
    return cJSON_GetObjectItemCaseSensitive(message, "content") != NULL ||
           json_get(copy, "tool_calls") != NULL || json_get(copy, "reasoning_content") != NULL ||
           error_set(error,
                     "content is missing: give the text as {\"role\": ..., \"content\": \"text\"}");
}

static bool add_message(cJSON *messages, const cJSON *message, size_t *n_argument_bytes,
                        struct error *error) {
    const char *role = cJSON_GetStringValue(json_get(message, "role"));
    if (role == NULL) {
        return error_set(error, "a message must be an object whose role is a string");
    }
    cJSON *copy = cJSON_CreateObject();
    REQUIRE(cJSON_AddItemToArray(messages, copy));
    struct buffer text = {0};
    bool ok = join_content(json_get(message, "content"), &text, error);
    REQUIRE(cJSON_AddStringToObject(copy, "role", role) != NULL);
    REQUIRE(cJSON_AddStringToObject(copy, "content", text.length > 0 ? text.data : "") != NULL);
    buffer_free(&text);
    copy_extras(message, copy);
    const cJSON *calls = json_get(copy, "tool_calls");
    if (calls != NULL && json_get(message, "content") == NULL) {
        replace_member(copy, "content", cJSON_CreateNull());
    }
    return ok && check_content(message, copy, error) &&
           (calls == NULL || open_calls(calls, n_argument_bytes, error));
}

static bool read_messages(const cJSON *value, struct chat *chat, struct error *error) {
    if (!cJSON_IsArray(value) || value->child == NULL) {
        return error_set_param(error, "messages",
                               "messages must be an array of at least one {role, content}");
    }
    chat->messages = cJSON_CreateArray();
    size_t n_argument_bytes = 0;
    int index = 0;
    for (const cJSON *message = value->child; message != NULL; message = message->next) {
        if (!add_message(chat->messages, message, &n_argument_bytes, error)) {
            error_blame(error, "messages");
            return error_prefix(error, "messages[%d]", index);
        }
        index++;
    }
    return true;
}

/* ---- Tools ---- */

/* Of a tool, or of a tool_choice that names one. NULL if it has another shape. */
static const char *function_name(const cJSON *tool) {
    const cJSON *type = json_get(tool, "type");
    if (type != NULL && (!cJSON_IsString(type) || strcmp(type->valuestring, "function") != 0)) {
        return NULL;
    }
    const char *name = cJSON_GetStringValue(json_get(json_get(tool, "function"), "name"));
    return name != NULL && name[0] != '\0' ? name : NULL;
}

static bool read_tool_choice(const cJSON *value, struct chat *chat, struct error *error) {
    static const char *const WORDS[] = {
        [TOOL_CHOICE_NONE] = "none",
        [TOOL_CHOICE_AUTO] = "auto",
        [TOOL_CHOICE_REQUIRED] = "required",
    };
    const char *word = value != NULL ? cJSON_GetStringValue(value) : "auto";
    for (size_t i = 0; word != NULL && i < COUNT_OF(WORDS); i++) {
        if (strcmp(word, WORDS[i]) == 0) {
            chat->tool_choice = (enum tool_choice)i;
            return true;
        }
    }
    const char *name = function_name(value);
    if (name == NULL) {
        return error_set_param(error, "tool_choice",
                               "tool_choice must be \"auto\", \"none\", \"required\" or {\"type\": "
                               "\"function\", \"function\": {\"name\": ...}}");
    }
    chat->tool_choice = TOOL_CHOICE_REQUIRED;
    chat->tool_name = memory_format("%s", name);
    chat->allows_many_calls = false;
    return true;
}

static bool read_tools(const cJSON *value, struct chat *chat, struct error *error) {
    if (value != NULL && !cJSON_IsArray(value)) {
        return error_set_param(error, "tools", "tools must be an array");
    }
    int count = 0;
    bool has_named = chat->tool_name == NULL;
    for (const cJSON *tool = value != NULL ? value->child : NULL; tool != NULL; tool = tool->next) {
        const char *name = function_name(tool);
        if (name == NULL) {
            return error_set_param(
                error, "tools",
                "tools[%d] must be {\"type\": \"function\", \"function\": {\"name\": "
                "...}}; no other type is supported",
                count);
        }
        has_named = has_named || strcmp(name, chat->tool_name) == 0;
        count++;
    }
    if (!has_named) {
        return error_set_param(error, "tool_choice",
                               "tool_choice names \"%.64s\", which is not among the tools",
                               chat->tool_name);
    }
    if (count == 0 && chat->tool_choice == TOOL_CHOICE_REQUIRED) {
        return error_set_param(error, "tool_choice",
                               "tool_choice is \"required\", but there are no tools");
    }
    if (count == 0) {
        chat->tool_choice = TOOL_CHOICE_NONE;
    }
    if (chat->tool_choice != TOOL_CHOICE_NONE) {
        chat->tools = cJSON_Duplicate(value, true);
    }
    return true;
}

/* ---- The whole chat ---- */

static bool read_template_options(const cJSON *const *values, struct chat *chat,
                                  struct error *error) {
    const cJSON *variables = values[FIELD_CHAT_TEMPLATE_KWARGS];
    if (variables != NULL && !cJSON_IsObject(variables)) {
        return error_set_param(error, "chat_template_kwargs",
                               "chat_template_kwargs must be an object");
    }
    chat->variables = cJSON_Duplicate(variables, true);
    if (!json_bool(values[FIELD_CONTINUE_FINAL_MESSAGE], &chat->continue_final_message, error)) {
        return false;
    }
    chat->add_generation_prompt = !chat->continue_final_message;
    if (!json_bool(values[FIELD_ADD_GENERATION_PROMPT], &chat->add_generation_prompt, error)) {
        return false;
    }
    return !(chat->continue_final_message && chat->add_generation_prompt) ||
           error_set_param(error, "continue_final_message",
                           "continue_final_message and add_generation_prompt cannot both be true");
}

bool messages_read(const cJSON *const *values, struct chat *chat, struct error *error) {
    if (values[FIELD_MESSAGES] == NULL) {
        for (int field = FIELD_MESSAGES; field < N_SHARED_FIELDS; field++) {
            if (values[field] != NULL) {
                return error_set_param(error, values[field]->string, "%s needs messages",
                                       values[field]->string);
            }
        }
        return true;
    }
    chat->allows_many_calls = true;
    return read_messages(values[FIELD_MESSAGES], chat, error) &&
           json_bool(values[FIELD_PARALLEL_TOOL_CALLS], &chat->allows_many_calls, error) &&
           read_tool_choice(values[FIELD_TOOL_CHOICE], chat, error) &&
           read_tools(values[FIELD_TOOLS], chat, error) &&
           read_template_options(values, chat, error);
}
