#include "server/api/anthropic/anthropic_request.h"

#include <limits.h>
#include <string.h>

#include "base/memory.h"
#include "server/api/dialogue.h"
#include "server/api/messages.h"
#include "server/api/tools.h"

enum {
    MODEL = N_SHARED_FIELDS,
    SYSTEM,
    MAX_TOKENS,
    THINKING,
    OUTPUT_CONFIG,
    THREAD,
    N_FIELDS,
};

static const struct field_name NAMES[] = {
    {"model", MODEL},
    {"system", SYSTEM},
    {"max_tokens", MAX_TOKENS},
    {"stop_sequences", FIELD_STOP},
    {"thinking", THINKING},
    {"output_config", OUTPUT_CONFIG},
    {"thread", THREAD},
    {"metadata", FIELD_IGNORED},
    {"cache_control", FIELD_IGNORED},
    {"context_management", FIELD_IGNORED},
    {"service_tier", FIELD_IGNORED},
    {"inference_geo", FIELD_IGNORED},
};

/* Claude Code begins its system text with this block, which varies and so would defeat the prefix
 * cache. */
static const char BILLING_HEADER[] = "x-anthropic-billing-header";

/* ---- Blocks ---- */

static bool refuse_block(const cJSON *block, struct error *error) {
    const char *type = NULL;
    return fields_require_text(block, "type", &type, error) &&
           error_set(error, "a block of type \"%.64s\" is not supported here", type);
}

static bool add_member_text(const cJSON *block, const char *key, struct dialogue *dialogue,
                            struct error *error) {
    const char *text = NULL;
    if (!fields_require_text(block, key, &text, error)) {
        return false;
    }
    dialogue_add_text(dialogue, text);
    return true;
}

static bool check_content(const cJSON *content, struct error *error) {
    return cJSON_IsString(content) || cJSON_IsArray(content) ||
           error_set(error, "content must be a string or an array of blocks");
}

static bool read_result_block(const cJSON *block, struct dialogue *dialogue, struct error *error) {
    if (fields_has_type(block, "image") || fields_has_type(block, "document")) {
        dialogue_add_omission(dialogue, json_get(block, "type")->valuestring);
        return true;
    }
    if (fields_has_type(block, "tool_reference")) {
        return add_member_text(block, "tool_name", dialogue, error);
    }
    return fields_has_type(block, "text") ? add_member_text(block, "text", dialogue, error)
                                          : refuse_block(block, error);
}

static bool read_result(const cJSON *result, struct dialogue *dialogue, struct error *error) {
    const char *id = NULL;
    const cJSON *content = json_get(result, "content");
    if (!fields_require_text(result, "tool_use_id", &id, error)) {
        return false;
    }
    dialogue_begin_result(dialogue, id);
    if (content == NULL || !check_content(content, error)) {
        return content == NULL;
    }
    if (cJSON_IsString(content)) {
        dialogue_add_text(dialogue, content->valuestring);
    }
    const cJSON *block;
    cJSON_ArrayForEach(block, content) {
        if (!read_result_block(block, dialogue, error)) {
            return false;
        }
    }
    return true;
}

static bool read_call(const cJSON *block, struct dialogue *dialogue, struct error *error) {
    const char *id = NULL;
    const char *name = NULL;
    const cJSON *input = json_get(block, "input");
    dialogue_continue(dialogue, "assistant");
    return fields_require_text(block, "id", &id, error) &&
           fields_require_text(block, "name", &name, error) && fields_check_object(input, error) &&
           dialogue_add_call(dialogue, id, name, input, error);
}

static bool read_thinking_block(const cJSON *block, struct dialogue *dialogue,
                                struct error *error) {
    const char *text = NULL;
    if (!fields_require_text(block, "thinking", &text, error)) {
        return false;
    }
    dialogue_continue(dialogue, "assistant");
    dialogue_add_reasoning(dialogue, text);
    return true;
}

/* Neighbouring messages of one role are one turn, as in Anthropic's API. */
static bool read_block(const cJSON *block, const char *role, struct dialogue *dialogue,
                       struct error *error) {
    if (fields_has_type(block, "text")) {
        dialogue_continue(dialogue, role);
        return add_member_text(block, "text", dialogue, error);
    }
    if (strcmp(role, "user") == 0) {
        return fields_has_type(block, "tool_result") ? read_result(block, dialogue, error)
                                                     : refuse_block(block, error);
    }
    if (fields_has_type(block, "tool_use")) {
        return read_call(block, dialogue, error);
    }
    if (fields_has_type(block, "thinking")) {
        return read_thinking_block(block, dialogue, error);
    }
    return fields_has_type(block, "redacted_thinking") || refuse_block(block, error);
}

/* ---- Messages ---- */

static void add_system_text(const char *text, bool *has_begun, struct dialogue *dialogue) {
    if (text[0] == '\0' || strncmp(text, BILLING_HEADER, strlen(BILLING_HEADER)) == 0) {
        return;
    }
    if (!*has_begun) {
        dialogue_begin_instructions(dialogue, "system");
        *has_begun = true;
    }
    dialogue_add_text(dialogue, text);
}

static bool read_system(const cJSON *content, struct dialogue *dialogue, struct error *error) {
    bool has_begun = false;
    if (!check_content(content, error)) {
        return false;
    }
    if (cJSON_IsString(content)) {
        add_system_text(content->valuestring, &has_begun, dialogue);
    }
    for (const cJSON *block = content->child; block != NULL; block = block->next) {
        const char *text = NULL;
        if (!fields_has_type(block, "text")) {
            return refuse_block(block, error);
        }
        if (!fields_require_text(block, "text", &text, error)) {
            return false;
        }
        add_system_text(text, &has_begun, dialogue);
    }
    return true;
}

static bool read_message(const cJSON *message, struct dialogue *dialogue, struct error *error) {
    const char *role = NULL;
    const cJSON *content = json_get(message, "content");
    if (!fields_require_text(message, "role", &role, error) || !check_content(content, error)) {
        return false;
    }
    if (strcmp(role, "system") == 0) {
        return read_system(content, dialogue, error);
    }
    if (strcmp(role, "user") != 0 && strcmp(role, "assistant") != 0) {
        return error_set(error, "role must be user, assistant or system");
    }
    if (cJSON_IsString(content)) {
        dialogue_continue(dialogue, role);
        dialogue_add_text(dialogue, content->valuestring);
    }
    for (const cJSON *block = content->child; block != NULL; block = block->next) {
        if (!read_block(block, role, dialogue, error)) {
            return false;
        }
    }
    return true;
}

static bool read_messages(const cJSON *messages, struct dialogue *dialogue, struct error *error) {
    int index = 0;
    for (const cJSON *message = cJSON_IsArray(messages) ? messages->child : NULL; message != NULL;
         message = message->next, index++) {
        if (!read_message(message, dialogue, error)) {
            return error_prefix(error, "messages[%d]", index);
        }
    }
    return (index > 0 && dialogue->open.role != NULL) ||
           error_set(error, "messages must be an array of at least one {role, content}");
}

/* An assistant's text at the end is a prefill, which the reply continues. */
static bool read_conversation(const cJSON *const *values, struct chat *chat, struct error *error) {
    struct dialogue dialogue = {0};
    bool ok = (values[SYSTEM] == NULL || read_system(values[SYSTEM], &dialogue, error) ||
               error_within(error, "system")) &&
              read_messages(values[FIELD_MESSAGES], &dialogue, error);
    const struct message *last = &dialogue.open;
    if (last->role != NULL && strcmp(last->role, "assistant") == 0 && last->calls == NULL &&
        last->content.bytes.length > 0) {
        chat->continue_final_message = true;
        chat->add_generation_prompt = false;
    }
    dialogue_finish(&dialogue, chat);
    return ok;
}

/* ---- Tools ---- */

/* A tool with a type of its own has a schema that only Anthropic's models know. */
static bool add_tool(const cJSON *tool, struct chat *chat, struct warnings *warnings,
                     struct error *error) {
    const char *type = "custom";
    const char *name = NULL;
    if (!json_string(json_get(tool, "type"), &type, error)) {
        return false;
    }
    if (strcmp(type, "function") == 0) {
        return error_set(error, "a tool must be {name, description, input_schema}");
    }
    if (strcmp(type, "custom") != 0) {
        fields_warn(warnings, "hosted tool dropped", type, strlen(type));
        return true;
    }
    if (!fields_require_text(tool, "name", &name, error) || name[0] == '\0') {
        return error_set(error, "a tool must have a name");
    }
    tools_add(chat, (struct tool){name, json_get(tool, "description"),
                                  json_get(tool, "input_schema"), json_get(tool, "strict")});
    return true;
}

static bool add_tools(const cJSON *tools, struct chat *chat, struct warnings *warnings,
                      struct error *error) {
    if (tools != NULL && !cJSON_IsArray(tools)) {
        return error_set(error, "tools must be an array");
    }
    int index = 0;
    const cJSON *tool;
    cJSON_ArrayForEach(tool, tools) {
        if (!fields_check_tool_count(index + 1, error) || !add_tool(tool, chat, warnings, error)) {
            return error_prefix(error, "tools[%d]", index);
        }
        index++;
    }
    return true;
}

static bool read_choice(const cJSON *choice, struct tool_selection *selection, struct chat *chat,
                        struct error *error) {
    bool allows_one = false;
    const char *name = cJSON_GetStringValue(json_get(choice, "name"));
    if (!json_bool(json_get(choice, "disable_parallel_tool_use"), &allows_one, error)) {
        return false;
    }
    chat->allows_many_calls &= !allows_one;
    if (choice == NULL || fields_has_type(choice, "auto")) {
        selection->choice = TOOL_CHOICE_AUTO;
    } else if (fields_has_type(choice, "any")) {
        selection->choice = TOOL_CHOICE_REQUIRED;
    } else if (fields_has_type(choice, "none")) {
        selection->choice = TOOL_CHOICE_NONE;
    } else if (fields_has_type(choice, "tool") && name != NULL) {
        tools_force(selection, name, chat);
    } else {
        return error_set(error, "tool_choice must be an object whose type is auto, any, none, or "
                                "tool with a name");
    }
    return true;
}

static bool read_tools(const cJSON *const *values, struct chat *chat, struct warnings *warnings,
                       struct error *error) {
    struct tool_selection selection = {0};
    bool ok = add_tools(values[FIELD_TOOLS], chat, warnings, error) &&
              read_choice(values[FIELD_TOOL_CHOICE], &selection, chat, error) &&
              tools_select(chat, &selection, error);
    tools_free_selection(&selection);
    return ok;
}

/* ---- The body ---- */

static bool read_thinking(const cJSON *thinking, struct completion *completion,
                          struct error *error) {
    if (thinking == NULL) {
        return true;
    }
    bool is_on = fields_has_type(thinking, "enabled") || fields_has_type(thinking, "adaptive");
    if (!is_on && !fields_has_type(thinking, "disabled")) {
        return error_set(error,
                         "thinking must be an object whose type is enabled, adaptive or disabled");
    }
    messages_offer_variable(&completion->chat, "enable_thinking", cJSON_CreateBool(is_on));
    const cJSON *budget = json_get(thinking, "budget_tokens");
    struct token_rules *rules = &completion->token_rules;
    if (budget != NULL) {
        rules->has_reasoning_budget = true;
        rules->is_budget_a_hint = true;
    }
    return json_int(budget, 0, INT_MAX, &rules->reasoning_budget, error);
}

static bool read_output_config(const cJSON *config, struct completion *completion,
                               struct error *error) {
    const char *effort = NULL;
    if (!fields_check_object(config, error) ||
        !json_string(json_get(config, "effort"), &effort, error)) {
        return false;
    }
    if (effort != NULL) {
        messages_offer_variable(&completion->chat, "reasoning_effort", cJSON_CreateString(effort));
    }
    const cJSON *format = json_get(config, "format");
    const cJSON *schema = json_get(format, "schema");
    if (format != NULL && (schema == NULL || !fields_has_type(format, "json_schema"))) {
        return error_set(error, "output_config.format must be {\"type\": \"json_schema\", "
                                "\"schema\": ...}");
    }
    return format == NULL || fields_read_constraint(&completion->constraint, "output_config",
                                                    CONSTRAINT_SCHEMA, schema, error);
}

bool anthropic_request_read(const cJSON *body, const struct served_model *model,
                            struct completion *completion, struct warnings *warnings,
                            struct error *error) {
    const cJSON *values[N_FIELDS] = {0};
    struct fields fields = {NAMES, COUNT_OF(NAMES), values, warnings, .is_inner = false};
    struct chat *chat = &completion->chat;
    const char *any_model = NULL;
    completion->sampling = model->default_sampling;
    completion_expect_chat(completion);
    return fields_add_all(&fields, body, error) &&
           (values[THREAD] == NULL ||
            error_set_param(error, "thread",
                            "thread is not supported: this server stores nothing, so send the "
                            "whole conversation")) &&
           json_string(values[MODEL], &any_model, error) &&
           messages_read_options(values, chat, error) && read_conversation(values, chat, error) &&
           read_tools(values, chat, warnings, error) &&
           fields_read_max_tokens(values[MAX_TOKENS], 1, &completion->max_tokens, error) &&
           fields_read_options(values, completion, error) &&
           read_thinking(values[THINKING], completion, error) &&
           read_output_config(values[OUTPUT_CONFIG], completion, error);
}
