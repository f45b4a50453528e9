#include "server/api/openai/openai_format.h"

#include <string.h>

#include "base/memory.h"
#include "server/api/fields.h"

static const cJSON *find_schema(const cJSON *format, bool is_wrapped) {
    const cJSON *value = json_get(format, "value");
    const cJSON *places[] = {
        json_get(json_get(format, "json_schema"), "schema"),
        json_get(format, "schema"),
        is_wrapped ? json_get(value, "schema") : NULL,
    };
    for (size_t i = 0; i < COUNT_OF(places); i++) {
        if (places[i] != NULL) {
            return places[i];
        }
    }
    return value;
}

static bool read_format(const cJSON *format, struct constraint *constraint, struct error *error) {
    const char *type = cJSON_GetStringValue(json_get(format, "type"));
    if (type == NULL) {
        return error_set(error, "give an object whose type is a string");
    }
    if (strcmp(type, "text") == 0) {
        return true;
    }
    if (strcmp(type, "regex") == 0) {
        const cJSON *pattern = json_get(format, "value");
        return pattern != NULL ? fields_read_constraint(constraint, format->string,
                                                        CONSTRAINT_REGEX, pattern, error)
                               : error_set(error, "the type regex needs a pattern in value");
    }
    bool needs_schema = strcmp(type, "json_schema") == 0;
    if (!needs_schema && strcmp(type, "json_object") != 0 && strcmp(type, "json") != 0) {
        return error_set(error,
                         "the type \"%.64s\" is not supported, only text, json_object, json_schema "
                         "and regex",
                         type);
    }
    const cJSON *schema = find_schema(format, needs_schema);
    if (schema != NULL) {
        return fields_read_constraint(constraint, format->string, CONSTRAINT_SCHEMA, schema, error);
    }
    return needs_schema ? error_set(error, "the type json_schema needs json_schema.schema")
                        : fields_read_constraint(constraint, format->string, CONSTRAINT_ANY_OBJECT,
                                                 format, error);
}

bool openai_format_read(const cJSON *format, struct constraint *constraint, struct error *error) {
    return format == NULL || read_format(format, constraint, error) ||
           error_within(error, format->string);
}

/* The pattern goes back into a tree, so U+0000 keeps the spelling that json_parse gave it. */
static bool join_choices(const cJSON *choices, struct buffer *pattern) {
    if (!cJSON_IsArray(choices) || choices->child == NULL) {
        return false;
    }
    for (const cJSON *choice = choices->child; choice != NULL; choice = choice->next) {
        if (!cJSON_IsString(choice)) {
            return false;
        }
        buffer_append_text(pattern, choice != choices->child ? "|" : "");
        for (const char *next = choice->valuestring; *next != '\0'; next++) {
            buffer_append_text(pattern, strchr("\\^$.|?*+()[]{}", *next) != NULL ? "\\" : "");
            buffer_append(pattern, next, 1);
        }
    }
    return true;
}

bool openai_format_read_choices(const cJSON *choices, const char *option,
                                struct constraint *constraint, struct error *error) {
    if (choices == NULL) {
        return true;
    }
    struct buffer pattern = {0};
    bool ok = join_choices(choices, &pattern) ||
              error_set_param(error, option, "%s must be an array of at least one string",
                              choices->string);
    if (ok) {
        cJSON member = {
            .type = cJSON_String, .string = choices->string, .valuestring = pattern.data};
        ok = fields_read_constraint(constraint, option, CONSTRAINT_REGEX, &member, error);
    }
    buffer_free(&pattern);
    return ok;
}
