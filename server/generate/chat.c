#include "server/generate/chat.h"

#include <string.h>

#include "base/memory.h"

static const char *const NULL_TESTS[] = {
    "content is none",
    "content'] is none",
    "content\"] is none",
};

void chat_free(struct chat *chat) {
    cJSON_Delete(chat->messages);
    cJSON_Delete(chat->callable);
    cJSON_Delete(chat->tools);
    cJSON_Delete(chat->variables);
}

static void replace_text(cJSON *message, const char *key, const char *text) {
    REQUIRE(cJSON_ReplaceItemInObjectCaseSensitive(message, key, cJSON_CreateString(text)));
}

void chat_fit_template(struct chat *chat, const char *source) {
    bool knows_developer =
        strstr(source, "'developer'") != NULL || strstr(source, "\"developer\"") != NULL;
    bool knows_null = false;
    for (size_t i = 0; i < COUNT_OF(NULL_TESTS); i++) {
        knows_null |= strstr(source, NULL_TESTS[i]) != NULL;
    }
    for (cJSON *message = chat->messages->child; message != NULL; message = message->next) {
        if (!knows_developer && strcmp(json_get(message, "role")->valuestring, "developer") == 0) {
            replace_text(message, "role", "system");
        }
        if (!knows_null && json_get(message, "content") == NULL) {
            replace_text(message, "content", "");
        }
    }
}
