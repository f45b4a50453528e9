#include "server/api/openai/responses_request.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "server/api/dialogue.h"
#include "server/api/messages.h"
#include "server/api/openai/openai_format.h"

enum {
    MODEL = N_SHARED_FIELDS,
    INSTRUCTIONS,
    INPUT,
    MAX_OUTPUT_TOKENS,
    REASONING,
    TEXT,
    TOP_LOGPROBS,
    BACKGROUND,
    /* These three name stored state. */
    PREVIOUS_RESPONSE_ID,
    CONVERSATION,
    PROMPT,
    N_FIELDS,
};

static const struct field_name NAMES[] = {
    {"model", MODEL},
    {"instructions", INSTRUCTIONS},
    {"input", INPUT},
    {"max_output_tokens", MAX_OUTPUT_TOKENS},
    {"reasoning", REASONING},
    {"text", TEXT},
    {"top_logprobs", TOP_LOGPROBS},
    {"background", BACKGROUND},
    {"previous_response_id", PREVIOUS_RESPONSE_ID},
    {"conversation", CONVERSATION},
    {"prompt", PROMPT},
    {"store", FIELD_IGNORED},
    {"include", FIELD_IGNORED},
    {"user", FIELD_IGNORED},
    {"metadata", FIELD_IGNORED},
    {"client_metadata", FIELD_IGNORED},
    {"service_tier", FIELD_IGNORED},
    {"safety_identifier", FIELD_IGNORED},
    {"prompt_cache_key", FIELD_IGNORED},
    {"prompt_cache_options", FIELD_IGNORED},
    {"prompt_cache_retention", FIELD_IGNORED},
    {"stream_options", FIELD_IGNORED},
    {"max_tool_calls", FIELD_IGNORED},
    {"truncation", FIELD_IGNORED},
};

struct reader {
    struct dialogue dialogue;
    struct chat *chat;
    struct responses_reply_options *options;
};

/* ---- Items ---- */

static bool read_part(const cJSON *part, struct dialogue *dialogue, struct error *error) {
    bool is_result = strcmp(dialogue->open.role, "tool") == 0;
    bool is_image = fields_has_type(part, "input_image");
    if (is_result && (is_image || fields_has_type(part, "input_file"))) {
        dialogue_add_omission(dialogue, is_image ? "image" : "file");
        return true;
    }
    const char *type = NULL;
    const char *text = NULL;
    if (!fields_require_text(part, "type", &type, error)) {
        return false;
    }
    bool is_refusal = strcmp(type, "refusal") == 0;
    if (!is_refusal && strcmp(type, "input_text") != 0 && strcmp(type, "output_text") != 0 &&
        strcmp(type, "text") != 0) {
        return error_set(error, "content of type \"%.64s\" is not supported, only text", type);
    }
    if (!fields_require_text(part, is_refusal ? "refusal" : "text", &text, error)) {
        return false;
    }
    dialogue_add_text(dialogue, text);
    return true;
}

static bool read_content(const cJSON *item, const char *key, struct dialogue *dialogue,
                         struct error *error) {
    const cJSON *content = json_get(item, key);
    if (cJSON_IsString(content)) {
        dialogue_add_text(dialogue, content->valuestring);
        return true;
    }
    if (!cJSON_IsArray(content)) {
        return error_set(error, "%s must be a string or an array of parts", key);
    }
    for (const cJSON *part = content->child; part != NULL; part = part->next) {
        if (!read_part(part, dialogue, error)) {
            return false;
        }
    }
    return true;
}

static bool read_message(struct reader *reader, const cJSON *item, struct error *error) {
    const char *role = NULL;
    if (!fields_require_text(item, "role", &role, error)) {
        return false;
    }
    if (strcmp(role, "system") == 0 || strcmp(role, "developer") == 0) {
        dialogue_begin_instructions(&reader->dialogue, role);
    } else if (strcmp(role, "assistant") == 0) {
        dialogue_continue(&reader->dialogue, role);
    } else if (strcmp(role, "user") == 0) {
        dialogue_begin(&reader->dialogue, role);
    } else {
        return error_set(error, "role must be user, assistant, system or developer");
    }
    return read_content(item, "content", &reader->dialogue, error);
}

/* A summary or encrypted content is another model's, and is left out. */
static bool read_reasoning(struct reader *reader, const cJSON *item, struct error *error) {
    const cJSON *content = json_get(item, "content");
    if (content != NULL && !cJSON_IsArray(content)) {
        return error_set(error, "content must be an array of reasoning_text parts");
    }
    const cJSON *part;
    cJSON_ArrayForEach(part, content) {
        const char *text = NULL;
        if (!fields_require_text(part, "text", &text, error)) {
            return false;
        }
        dialogue_continue(&reader->dialogue, "assistant");
        dialogue_add_reasoning(&reader->dialogue, text);
    }
    return true;
}

static bool add_call(struct reader *reader, const cJSON *item, const cJSON *arguments,
                     struct error *error) {
    const char *id = NULL;
    char *name = responses_tools_show_name(item);
    dialogue_continue(&reader->dialogue, "assistant");
    bool ok = (name != NULL || error_set(error, "a call must have a name")) &&
              fields_require_text(item, "call_id", &id, error) &&
              dialogue_add_call(&reader->dialogue, id, name, arguments, error);
    free(name);
    return ok;
}

static bool read_call(struct reader *reader, const cJSON *item, struct error *error) {
    return add_call(reader, item, json_get(item, "arguments"), error);
}

static bool read_custom_call(struct reader *reader, const cJSON *item, struct error *error) {
    const char *input = NULL;
    if (!fields_require_text(item, "input", &input, error)) {
        return false;
    }
    cJSON *arguments = cJSON_CreateObject();
    REQUIRE(cJSON_AddStringToObject(arguments, "input", input) != NULL);
    bool ok = add_call(reader, item, arguments, error);
    cJSON_Delete(arguments);
    return ok;
}

static bool read_result(struct reader *reader, const cJSON *item, struct error *error) {
    const char *id = NULL;
    if (!fields_require_text(item, "call_id", &id, error)) {
        return false;
    }
    dialogue_begin_result(&reader->dialogue, id);
    return read_content(item, "output", &reader->dialogue, error);
}

static bool read_more_tools(struct reader *reader, const cJSON *item, struct error *error) {
    return responses_tools_add(&reader->options->tools, json_get(item, "tools"), reader->chat,
                               &reader->options->warnings, error);
}

static const struct {
    const char *type;
    bool (*read)(struct reader *reader, const cJSON *item, struct error *error);
} ITEM_READERS[] = {
    {"message", read_message},
    {"reasoning", read_reasoning},
    {"function_call", read_call},
    {"function_call_output", read_result},
    {"custom_tool_call", read_custom_call},
    {"custom_tool_call_output", read_result},
    {"additional_tools", read_more_tools},
};

static bool read_item(struct reader *reader, const cJSON *item, struct error *error) {
    const char *type = "message";
    if (!json_string(json_get(item, "type"), &type, error)) {
        return false;
    }
    for (size_t i = 0; i < COUNT_OF(ITEM_READERS); i++) {
        if (strcmp(ITEM_READERS[i].type, type) == 0) {
            return ITEM_READERS[i].read(reader, item, error);
        }
    }
    if (strcmp(type, "item_reference") == 0) {
        return error_set(error, "item_reference is not supported: this server stores nothing, so "
                                "send the item itself");
    }
    return error_set(error, "an item of type \"%.64s\" is not supported", type);
}

static bool read_input(struct reader *reader, const cJSON *input, struct error *error) {
    if (cJSON_IsString(input)) {
        dialogue_begin(&reader->dialogue, "user");
        dialogue_add_text(&reader->dialogue, input->valuestring);
        return true;
    }
    int index = 0;
    for (const cJSON *item = cJSON_IsArray(input) ? input->child : NULL; item != NULL;
         item = item->next, index++) {
        if (!read_item(reader, item, error)) {
            return error_prefix(error, "input[%d]", index);
        }
    }
    return (cJSON_IsArray(input) && reader->dialogue.open.role != NULL) ||
           error_set(error, "input must be a string, or an array with at least one message");
}

static bool read_conversation(const cJSON *const *values, struct chat *chat,
                              struct responses_reply_options *options, struct error *error) {
    const cJSON *instructions = values[INSTRUCTIONS];
    if (instructions != NULL && !cJSON_IsString(instructions)) {
        return error_set_param(error, "instructions", "instructions must be a string");
    }
    struct reader reader = {.chat = chat, .options = options};
    if (instructions != NULL && instructions->valuestring[0] != '\0') {
        dialogue_begin_instructions(&reader.dialogue, "system");
        dialogue_add_text(&reader.dialogue, instructions->valuestring);
    }
    bool ok = read_input(&reader, values[INPUT], error);
    dialogue_finish(&reader.dialogue, chat);
    return ok || error_blame(error, "input");
}

/* ---- The body ---- */

static bool check_unsupported(const cJSON *const *values, struct error *error) {
    if (values[FIELD_MESSAGES] != NULL) {
        return error_set_param(error, "messages",
                               "messages go to /v1/chat/completions; this route takes input");
    }
    for (int field = BACKGROUND; field < N_FIELDS; field++) {
        if (values[field] != NULL && !cJSON_IsFalse(values[field])) {
            return error_set_param(error, values[field]->string,
                                   "%s is not supported: this server stores nothing, so send the "
                                   "whole conversation as input, and wait for the reply",
                                   values[field]->string);
        }
    }
    return values[TOP_LOGPROBS] == NULL || cJSON_GetNumberValue(values[TOP_LOGPROBS]) == 0 ||
           error_set_param(error, "top_logprobs",
                           "top_logprobs is not supported here: use /v1/chat/completions");
}

static bool read_chat(const cJSON *const *values, struct chat *chat,
                      struct responses_reply_options *options, struct error *error) {
    struct responses_tools *tools = &options->tools;
    options->parallel_tool_calls = !cJSON_IsFalse(values[FIELD_PARALLEL_TOOL_CALLS]);
    return messages_read_options(values, chat, error) &&
           responses_tools_add(tools, values[FIELD_TOOLS], chat, &options->warnings, error) &&
           read_conversation(values, chat, options, error) &&
           responses_tools_choose(tools, values[FIELD_TOOLS], values[FIELD_TOOL_CHOICE], chat,
                                  error) &&
           fields_check_object(values[REASONING], error) &&
           (messages_read_effort(json_get(values[REASONING], "effort"), chat, error) ||
            error_within(error, "reasoning"));
}

bool responses_request_read(const cJSON *body, const struct served_model *model,
                            struct completion *completion, struct responses_reply_options *options,
                            struct error *error) {
    const cJSON *values[N_FIELDS] = {0};
    struct fields fields = {NAMES, COUNT_OF(NAMES), values, &options->warnings, .is_inner = false};
    const char *any_model = NULL;
    completion->sampling = model->default_sampling;
    completion_expect_chat(completion);
    return fields_add_all(&fields, body, error) && check_unsupported(values, error) &&
           json_string(values[MODEL], &any_model, error) &&
           read_chat(values, &completion->chat, options, error) &&
           fields_read_max_tokens(values[MAX_OUTPUT_TOKENS], 1, &completion->max_tokens, error) &&
           fields_read_options(values, completion, error) &&
           fields_check_object(values[TEXT], error) &&
           (openai_format_read(json_get(values[TEXT], "format"), &completion->constraint, error) ||
            error_within(error, "text"));
}
