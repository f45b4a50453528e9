#include "text/tokenizer/split/section.h"

#include <string.h>

#include "text/unicode/characters.h"

struct walk {
    const struct section *section;
    void *target;
    int n_steps;
};

/* The JSON parser limits the depth of the recursion. */
static bool read_step(struct walk *walk, const cJSON *step, struct error *error) {
    const char *type = "";
    if (!section_string(step, "type", &type, error)) {
        return false;
    }
    if (strcmp(type, "Sequence") == 0) {
        const cJSON *list = NULL;
        if (!section_array(step, walk->section->list_key, &list, error)) {
            return false;
        }
        for (const cJSON *item = list->child; item; item = item->next) {
            if (!read_step(walk, item, error)) {
                return false;
            }
        }
        return true;
    }
    if (++walk->n_steps > SECTION_MAX_STEPS) {
        return error_set(error, "more than %d steps are not supported", SECTION_MAX_STEPS);
    }
    for (size_t i = 0; i < walk->section->n_types; i++) {
        const struct section_step_type *known = &walk->section->types[i];
        if (strcmp(type, known->name) == 0) {
            return known->read(walk->target, step, error) || error_prefix(error, "%s", type);
        }
    }
    return error_set(error, "the type \"%s\" is not supported", type);
}

bool section_read(const struct section *section, const cJSON *root, void *target,
                  struct error *error) {
    const cJSON *step = json_get(root, section->key);
    struct walk walk = {section, target, 0};
    return !step || read_step(&walk, step, error) || error_prefix(error, "%s", section->key);
}

bool section_string(const cJSON *object, const char *key, const char **out, struct error *error) {
    const cJSON *value = json_get(object, key);
    return value ? json_string(value, out, error) : error_set(error, "\"%s\" is missing", key);
}

bool section_array(const cJSON *object, const char *key, const cJSON **out, struct error *error) {
    *out = json_get(object, key);
    if (!*out || !cJSON_IsArray(*out)) {
        error_set(error, "\"%s\" must be an array", key);
        return false;
    }
    return true;
}

bool section_short_string(const cJSON *object, const char *key, struct short_string *out,
                          struct error *error) {
    const char *text = "";
    if (!section_string(object, key, &text, error)) {
        return false;
    }
    size_t length = strlen(text);
    if (length > SECTION_MAX_STRING_BYTES) {
        return error_set(error, "\"%s\" is longer than %d bytes", key, SECTION_MAX_STRING_BYTES);
    }
    memcpy(out->text, text, length + 1);
    return true;
}

bool section_character(const cJSON *object, const char *key, struct short_string *out,
                       struct error *error) {
    if (!section_short_string(object, key, out, error)) {
        return false;
    }
    return character_stop(out->text, 0) == strlen(out->text) ||
           error_set(error, "\"%s\" must be one character", key);
}

bool section_replacement(const cJSON *step, struct replacement *out, struct error *error) {
    const cJSON *pattern = json_get(step, "pattern");
    if (json_get(pattern, "Regex")) {
        return error_set(error, "a Regex pattern is not supported");
    }
    if (!section_short_string(pattern, "String", &out->pattern, error) ||
        !section_short_string(step, "content", &out->content, error)) {
        return false;
    }
    return out->pattern.text[0] != '\0' || error_set(error, "the pattern is empty");
}

bool section_metaspace(const cJSON *step, struct metaspace *out, struct error *error) {
    const char *scheme = "always";
    bool add_prefix_space = true; /* older files have this in place of a scheme */
    out->split = true;
    if (!section_character(step, "replacement", &out->mark, error) ||
        !json_string(json_get(step, "prepend_scheme"), &scheme, error) ||
        !json_bool(json_get(step, "add_prefix_space"), &add_prefix_space, error) ||
        !json_bool(json_get(step, "split"), &out->split, error)) {
        return false;
    }
    if (!add_prefix_space || strcmp(scheme, "never") == 0) {
        out->scheme = PREPEND_NEVER;
    } else if (strcmp(scheme, "first") == 0) {
        out->scheme = PREPEND_FIRST;
    } else if (strcmp(scheme, "always") == 0) {
        out->scheme = PREPEND_ALWAYS;
    } else {
        return error_set(error, "the prepend_scheme \"%s\" is not supported", scheme);
    }
    return true;
}
