#include "engine/model/spec/settings.h"

#include <strings.h>

bool settings_is_null(const cJSON *json, const char *key) {
    return cJSON_IsNull(cJSON_GetObjectItemCaseSensitive(json, key));
}

int settings_read_word(const cJSON *json, const char *key, const char *fallback,
                       const char *const *words, struct error *error) {
    const char *word = fallback;
    if (!json_string(json_get(json, key), &word, error)) {
        return -1;
    }
    for (int i = 0; words[i]; i++) {
        if (strcasecmp(word, words[i]) == 0) {
            return i;
        }
    }
    struct buffer known = {0};
    for (int i = 0; words[i]; i++) {
        buffer_format(&known, "%s%s", i > 0 ? ", " : "", words[i]);
    }
    error_set(error, "%s \"%s\" is not supported (only %s)", key, word, known.data);
    buffer_free(&known);
    return -1;
}

bool settings_check_word(const cJSON *json, const char *key, const char *fallback,
                         const char *supported, struct error *error) {
    const char *const words[] = {supported, NULL};
    return settings_read_word(json, key, fallback, words, error) == 0;
}

bool settings_check_switch(const cJSON *json, const char *key, bool supported,
                           struct error *error) {
    bool value = supported;
    return json_bool(json_get(json, key), &value, error) &&
           (value == supported ||
            error_set(error, "%s: %s is not supported", key, value ? "true" : "false"));
}
