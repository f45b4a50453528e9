#include "server/api/messages.h"

#include <string.h>

#include "server/api/dialogue.h"
#include "server/api/fields.h"
#include "server/api/tools.h"

/* ---- Messages ---- */

/* Mistral's clients wrap the reasoning in text parts. */
static bool read_thinking(const cJSON *thinking, struct dialogue *dialogue, struct error *error) {
    if (cJSON_IsString(thinking)) {
        dialogue_add_reasoning(dialogue, thinking->valuestring);
        return true;
    }
    bool ok = cJSON_IsArray(thinking);
    for (const cJSON *part = ok ? thinking->child : NULL; ok && part != NULL; part = part->next) {
        const char *text = cJSON_GetStringValue(json_get(part, "text"));
        ok = text != NULL;
        dialogue_add_reasoning(dialogue, ok ? text : "");
    }
    return ok || error_set(error, "a thinking part must have its text in thinking");
}

static bool read_part(const cJSON *part, struct dialogue *dialogue, struct error *error) {
    const char *type = cJSON_GetStringValue(json_get(part, "type"));
    bool is_models = type != NULL && strcmp(dialogue->open.role, "assistant") == 0;
    if (is_models && strcmp(type, "thinking") == 0) {
        return read_thinking(json_get(part, "thinking"), dialogue, error);
    }
    if (type != NULL && strcmp(type, "text") != 0 && !(is_models && strcmp(type, "refusal") == 0)) {
        return error_set(error, "content of type \"%.64s\" is not supported, only text", type);
    }
    const char *text = type != NULL ? cJSON_GetStringValue(json_get(part, type)) : NULL;
    if (text == NULL) {
        return error_set(error,
                         "a part of content must be {\"type\": \"text\", \"text\": \"...\"}");
    }
    dialogue_add_text(dialogue, text);
    return true;
}

static bool read_content(const cJSON *content, struct dialogue *dialogue, struct error *error) {
    if (cJSON_IsString(content)) {
        dialogue_add_text(dialogue, content->valuestring);
        return true;
    }
    if (content != NULL && !cJSON_IsArray(content)) {
        return error_set(error, "content must be a string, an array of text parts or null");
    }
    const cJSON *part;
    cJSON_ArrayForEach(part, content) {
        if (!read_part(part, dialogue, error)) {
            return false;
        }
    }
    return true;
}

static bool read_calls(const cJSON *calls, struct dialogue *dialogue, struct error *error) {
    if (calls != NULL && !cJSON_IsArray(calls)) {
        return error_set(error, "tool_calls must be an array");
    }
    const cJSON *call;
    cJSON_ArrayForEach(call, calls) {
        if (!dialogue_copy_call(dialogue, call, error)) {
            return false;
        }
    }
    return true;
}

static bool is_extra(const cJSON *member) {
    const char *key = member->string;
    return !cJSON_IsNull(member) && strcmp(key, "role") != 0 && strcmp(key, "content") != 0 &&
           strcmp(key, "tool_calls") != 0 && strcmp(key, "reasoning_content") != 0;
}

/* A thinking part comes before a member that repeats it. */
static bool read_extras(const cJSON *message, struct dialogue *dialogue, struct error *error) {
    for (const cJSON *member = message->child; member != NULL; member = member->next) {
        if (is_extra(member)) {
            dialogue_copy_member(dialogue, member->string, member);
        }
    }
    const cJSON *reasoning = json_get(message, "reasoning_content");
    if (reasoning != NULL && !cJSON_IsString(reasoning)) {
        return error_set(error, "reasoning_content must be a string");
    }
    reasoning = reasoning != NULL ? reasoning : json_get(message, "reasoning");
    if (cJSON_IsString(reasoning) && !dialogue->open.reasoning.is_given) {
        dialogue_add_reasoning(dialogue, reasoning->valuestring);
    }
    return true;
}

/* A missing key is more often a misspelt one than an empty message. Clients that drop nulls leave
 * it out of an assistant's turn that held only calls or reasoning. */
static bool check_content(const cJSON *message, const struct message *read, struct error *error) {
    return cJSON_GetObjectItemCaseSensitive(message, "content") != NULL || read->calls != NULL ||
           read->reasoning.is_given ||
           error_set(error,
                     "content is missing: give the text as {\"role\": ..., \"content\": \"text\"}");
}

static bool read_message(const cJSON *message, struct dialogue *dialogue, struct error *error) {
    const char *role = cJSON_GetStringValue(json_get(message, "role"));
    if (role == NULL) {
        return error_set(error, "a message must be an object whose role is a string");
    }
    dialogue_begin(dialogue, role);
    return read_content(json_get(message, "content"), dialogue, error) &&
           read_calls(json_get(message, "tool_calls"), dialogue, error) &&
           read_extras(message, dialogue, error) && check_content(message, &dialogue->open, error);
}

static bool read_messages(const cJSON *value, struct chat *chat, struct error *error) {
    if (!cJSON_IsArray(value) || value->child == NULL) {
        return error_set_param(error, "messages",
                               "messages must be an array of at least one {role, content}");
    }
    struct dialogue dialogue = {0};
    bool ok = true;
    int index = 0;
    for (const cJSON *message = value->child; ok && message != NULL; message = message->next) {
        ok = read_message(message, &dialogue, error) || error_prefix(error, "messages[%d]", index);
        index++;
    }
    dialogue_finish(&dialogue, chat);
    return ok || error_blame(error, "messages");
}

/* ---- Tools ---- */

static bool read_allowed_tools(const cJSON *allowed, struct tool_selection *selection,
                               struct error *error) {
    const cJSON *tools = json_get(allowed, "tools");
    bool ok = tools_read_mode(cJSON_GetStringValue(json_get(allowed, "mode")), selection) &&
              selection->choice != TOOL_CHOICE_NONE && cJSON_IsArray(tools) && tools->child != NULL;
    for (const cJSON *tool = ok ? tools->child : NULL; ok && tool != NULL; tool = tool->next) {
        const char *name = tools_find_name(tool);
        ok = name != NULL;
        tools_allow(selection, ok ? name : "");
    }
    return ok || error_set_param(error, "tool_choice",
                                 "allowed_tools needs a mode, \"auto\" or \"required\", and tools: "
                                 "at least one {\"type\": \"function\", \"function\": {\"name\": "
                                 "...}}");
}

static bool read_tool_choice(const cJSON *value, struct tool_selection *selection,
                             struct chat *chat, struct error *error) {
    if (tools_read_mode(value != NULL ? cJSON_GetStringValue(value) : "auto", selection)) {
        return true;
    }
    if (fields_has_type(value, "allowed_tools")) {
        return read_allowed_tools(json_get(value, "allowed_tools"), selection, error);
    }
    const char *name = tools_find_name(value);
    if (name == NULL) {
        return error_set_param(error, "tool_choice",
                               "tool_choice must be \"auto\", \"none\", \"required\" or {\"type\": "
                               "\"function\", \"function\": {\"name\": ...}}");
    }
    tools_force(selection, name, chat);
    return true;
}

/* They are in the shape that templates read already. */
static bool copy_tools(const cJSON *value, struct chat *chat, struct error *error) {
    if (value != NULL && !cJSON_IsArray(value)) {
        return error_set_param(error, "tools", "tools must be an array");
    }
    int count = 0;
    const cJSON *tool;
    cJSON_ArrayForEach(tool, value) {
        if (tools_find_name(tool) == NULL) {
            return error_set_param(
                error, "tools",
                "tools[%d] must be {\"type\": \"function\", \"function\": {\"name\": "
                "...}}; no other type is supported",
                count);
        }
        count++;
    }
    chat->tools = count > 0 ? cJSON_Duplicate(value, true) : NULL;
    return true;
}

static bool read_tools(const cJSON *const *values, struct chat *chat, struct error *error) {
    struct tool_selection selection = {0};
    bool ok = read_tool_choice(values[FIELD_TOOL_CHOICE], &selection, chat, error) &&
              copy_tools(values[FIELD_TOOLS], chat, error) && tools_select(chat, &selection, error);
    tools_free_selection(&selection);
    return ok;
}

/* ---- The whole chat ---- */

bool messages_read_options(const cJSON *const *values, struct chat *chat, struct error *error) {
    const cJSON *variables = values[FIELD_CHAT_TEMPLATE_KWARGS];
    if (variables != NULL && !cJSON_IsObject(variables)) {
        return error_set_param(error, "chat_template_kwargs",
                               "chat_template_kwargs must be an object");
    }
    chat->variables = cJSON_Duplicate(variables, true);
    chat->allows_many_calls = true;
    if (!json_bool(values[FIELD_PARALLEL_TOOL_CALLS], &chat->allows_many_calls, error) ||
        !json_bool(values[FIELD_CONTINUE_FINAL_MESSAGE], &chat->continue_final_message, error)) {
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
    return read_messages(values[FIELD_MESSAGES], chat, error) &&
           messages_read_options(values, chat, error) && read_tools(values, chat, error);
}

void messages_offer_variable(struct chat *chat, const char *name, cJSON *value) {
    if (chat->variables == NULL) {
        chat->variables = cJSON_CreateObject();
    }
    if (cJSON_GetObjectItemCaseSensitive(chat->variables, name) != NULL) {
        cJSON_Delete(value);
    } else {
        REQUIRE(cJSON_AddItemToObject(chat->variables, name, value));
    }
}

bool messages_read_effort(const cJSON *value, struct chat *chat, struct error *error) {
    const char *effort = NULL;
    if (!json_string(value, &effort, error)) {
        return false;
    }
    if (effort != NULL) {
        messages_offer_variable(chat, "reasoning_effort", cJSON_CreateString(effort));
        messages_offer_variable(chat, "enable_thinking",
                                cJSON_CreateBool(strcmp(effort, "none") != 0));
    }
    return true;
}
