#include "server/api/dialogue.h"

#include <string.h>

#include "server/api/fields.h"

enum {
    /* Strings may spell more values than the body that holds them is allowed. */
    MAX_ARGUMENT_BYTES = 1 << 20
};

static void add_member(cJSON *object, const char *key, cJSON *value) {
    REQUIRE(cJSON_AddItemToObject(object, key, value));
}

static cJSON *take_text(struct message_text *text) {
    cJSON *string = cJSON_CreateString(text->bytes.length > 0 ? text->bytes.data : "");
    buffer_free(&text->bytes);
    return string;
}

/* The content is null only beside calls, as in OpenAI's replies. */
static void close_message(struct dialogue *dialogue) {
    struct message *open = &dialogue->open;
    if (dialogue->closed == NULL) {
        dialogue->closed = cJSON_CreateArray();
    }
    if (open->role == NULL) {
        return;
    }
    cJSON *message = cJSON_CreateObject();
    REQUIRE(cJSON_AddItemToArray(dialogue->closed, message));
    add_member(message, "role", cJSON_CreateString(open->role));
    bool has_content = open->content.is_given || open->calls == NULL;
    add_member(message, "content", has_content ? take_text(&open->content) : cJSON_CreateNull());
    if (open->reasoning.is_given) {
        add_member(message, "reasoning_content", take_text(&open->reasoning));
    }
    if (open->calls != NULL) {
        add_member(message, "tool_calls", open->calls);
    }
    while (open->extras != NULL && open->extras->child != NULL) {
        cJSON *member = cJSON_DetachItemViaPointer(open->extras, open->extras->child);
        REQUIRE(cJSON_AddItemToArray(message, member)); /* it keeps its key */
    }
    cJSON_Delete(open->extras);
    *open = (struct message){0};
}

void dialogue_begin(struct dialogue *dialogue, const char *role) {
    close_message(dialogue);
    dialogue->open.role = role;
}

static bool has_role(const struct message *message, const char *role) {
    return message->role != NULL && strcmp(message->role, role) == 0;
}

void dialogue_continue(struct dialogue *dialogue, const char *role) {
    if (!has_role(&dialogue->open, role)) {
        dialogue_begin(dialogue, role);
    }
}

void dialogue_begin_instructions(struct dialogue *dialogue, const char *role) {
    struct message *open = &dialogue->open;
    if (open->role == NULL) {
        dialogue_begin(dialogue, "system");
    } else if (dialogue->closed->child != NULL || !has_role(open, "system")) {
        dialogue_begin(dialogue, role);
    } else if (open->content.is_given) {
        buffer_append_text(&open->content.bytes, "\n");
    }
}

static void add_extra(struct message *message, const char *key, cJSON *value) {
    if (message->extras == NULL) {
        message->extras = cJSON_CreateObject();
    }
    add_member(message->extras, key, value);
}

void dialogue_begin_result(struct dialogue *dialogue, const char *call_id) {
    dialogue_begin(dialogue, "tool");
    add_extra(&dialogue->open, "tool_call_id", cJSON_CreateString(call_id));
}

void dialogue_copy_member(struct dialogue *dialogue, const char *key, const cJSON *value) {
    add_extra(&dialogue->open, key, cJSON_Duplicate(value, true));
}

static void add_piece(struct message_text *text, const char *piece) {
    buffer_append_text(&text->bytes, text->is_given ? "\n" : "");
    buffer_append_text(&text->bytes, piece);
    text->is_given = true;
}

void dialogue_add_text(struct dialogue *dialogue, const char *text) {
    add_piece(&dialogue->open.content, text);
}

void dialogue_add_reasoning(struct dialogue *dialogue, const char *text) {
    add_piece(&dialogue->open.reasoning, text);
}

void dialogue_add_omission(struct dialogue *dialogue, const char *what) {
    dialogue_add_text(dialogue, "");
    buffer_format(&dialogue->open.content.bytes, "[%s omitted: this model reads only text]", what);
}

/* Clients spell the arguments in a string, and templates write them with tojson. A string that is
 * no JSON object, as from a call that was cut short, stays as it is. */
static bool open_arguments(cJSON *function, size_t *n_bytes, struct error *error) {
    const cJSON *arguments = json_get(function, "arguments");
    if (arguments == NULL) {
        cJSON_DeleteItemFromObjectCaseSensitive(function, "arguments");
        add_member(function, "arguments", cJSON_CreateObject());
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
        REQUIRE(cJSON_ReplaceItemInObjectCaseSensitive(function, "arguments", parsed));
    } else {
        cJSON_Delete(parsed);
    }
    return true;
}

static bool take_call(struct dialogue *dialogue, cJSON *call, struct error *error) {
    if (dialogue->open.calls == NULL) {
        dialogue->open.calls = cJSON_CreateArray();
    }
    REQUIRE(cJSON_AddItemToArray(dialogue->open.calls, call));
    cJSON *function = (cJSON *)json_get(call, "function");
    function = function != NULL ? function : call; /* transformers allows both */
    if (!cJSON_IsString(json_get(function, "name"))) {
        return error_set(error, "each of tool_calls must have a function with a name");
    }
    return open_arguments(function, &dialogue->n_argument_bytes, error);
}

bool dialogue_copy_call(struct dialogue *dialogue, const cJSON *call, struct error *error) {
    return take_call(dialogue, cJSON_Duplicate(call, true), error);
}

bool dialogue_add_call(struct dialogue *dialogue, const char *id, const char *name,
                       const cJSON *arguments, struct error *error) {
    cJSON *function = cJSON_CreateObject();
    add_member(function, "name", cJSON_CreateString(name));
    if (arguments != NULL) {
        add_member(function, "arguments", cJSON_Duplicate(arguments, true));
    }
    cJSON *call = cJSON_CreateObject();
    add_member(call, "id", cJSON_CreateString(id));
    add_member(call, "type", cJSON_CreateString("function"));
    add_member(call, "function", function);
    return take_call(dialogue, call, error);
}

void dialogue_finish(struct dialogue *dialogue, struct chat *chat) {
    close_message(dialogue);
    chat->messages = dialogue->closed;
    *dialogue = (struct dialogue){0};
}
