#include "server/messages.h"

#include <string.h>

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

static bool is_extra(const cJSON *member) {
    return !cJSON_IsNull(member) && strcmp(member->string, "role") != 0 &&
           strcmp(member->string, "content") != 0;
}

static bool add_message(cJSON *messages, const cJSON *message, struct error *error) {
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
    for (const cJSON *member = message->child; member != NULL; member = member->next) {
        if (is_extra(member)) {
            REQUIRE(cJSON_AddItemToObject(copy, member->string, cJSON_Duplicate(member, true)));
        }
    }
    return ok;
}

cJSON *messages_read(const cJSON *value, struct error *error) {
    if (!cJSON_IsArray(value) || value->child == NULL) {
        error_set(error, "messages must be an array of at least one {role, content}");
        return NULL;
    }
    cJSON *messages = cJSON_CreateArray();
    int index = 0;
    for (const cJSON *message = value->child; message != NULL; message = message->next) {
        if (!add_message(messages, message, error)) {
            error_prefix(error, "messages[%d]", index);
            cJSON_Delete(messages);
            return NULL;
        }
        index++;
    }
    return messages;
}
