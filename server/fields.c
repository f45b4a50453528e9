#include "server/fields.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

enum {
    MAX_WARNINGS = 16,
    MAX_WARNED_KEY_BYTES = 64,
    MAX_ID_DIGITS = 9,
    MAX_BIAS = 100,
};

static void warn_unknown(struct warnings *warnings, const cJSON *member) {
    warnings->count++;
    if (warnings->count > MAX_WARNINGS) {
        return;
    }
    struct buffer key = {0};
    struct buffer text = {0};
    json_key(member, &key);
    buffer_append_text(&text, "unknown key ignored: ");
    buffer_append(&text, key.data,
                  key.length < MAX_WARNED_KEY_BYTES ? key.length : MAX_WARNED_KEY_BYTES);
    buffer_append_text(&warnings->json, warnings->count > 1 ? "," : "");
    json_write_string(&warnings->json, text.data, text.length);
    buffer_free(&key);
    buffer_free(&text);
}

void fields_write_warnings(const struct warnings *warnings, struct buffer *out) {
    if (warnings->count == 0) {
        return;
    }
    buffer_format(out, ",\"warnings\":[%s", warnings->json.data);
    if (warnings->count > MAX_WARNINGS) {
        buffer_format(out, ",\"%d more unknown keys ignored\"", warnings->count - MAX_WARNINGS);
    }
    buffer_append_text(out, "]");
}

/* cJSON_Compare would take two large seeds for one, and its time doubles with each level of nested
 * objects. */
static bool are_same(const cJSON *first, const cJSON *second) {
    uint64_t first_integer = 0;
    uint64_t second_integer = 0;
    struct error no_integer;
    if (json_uint64(first, &first_integer, &no_integer) &&
        json_uint64(second, &second_integer, &no_integer)) {
        return first_integer == second_integer;
    }
    char *first_text = cJSON_PrintUnformatted(first);
    char *second_text = cJSON_PrintUnformatted(second);
    REQUIRE(first_text != NULL && second_text != NULL);
    bool same = strcmp(first_text, second_text) == 0;
    cJSON_free(first_text);
    cJSON_free(second_text);
    return same;
}

bool fields_add(const struct fields *fields, const cJSON *member, struct error *error) {
    if (cJSON_IsNull(member)) {
        return true;
    }
    for (size_t i = 0; i < fields->n_names; i++) {
        if (strcmp(fields->names[i].name, member->string) != 0) {
            continue;
        }
        const cJSON **value = &fields->values[fields->names[i].field];
        if (*value != NULL && !are_same(*value, member)) {
            return error_set(error, "one option is given twice with two values, as %s and as %s",
                             (*value)->string, member->string);
        }
        *value = member;
        return true;
    }
    warn_unknown(fields->warnings, member);
    return true;
}

bool fields_read_float(const cJSON *value, double min, double max, float *out,
                       struct error *error) {
    double number = *out;
    bool ok = json_double(value, min, max, &number, error);
    *out = (float)number;
    return ok;
}

static bool count_items(const cJSON *value, int max_count, size_t *count, struct error *error) {
    int n_items = cJSON_GetArraySize(value);
    *count = (size_t)n_items;
    return n_items <= max_count || error_set(error, "%s has %d entries, and the limit is %d",
                                             value->string, n_items, max_count);
}

bool fields_read_tokens(const cJSON *value, int max_count, struct token_list *out,
                        struct error *error) {
    if (value == NULL) {
        return true;
    }
    if (!cJSON_IsArray(value)) {
        return error_set(error, "%s must be an array of token ids", value->string);
    }
    size_t count = 0;
    if (!count_items(value, max_count, &count, error)) {
        return false;
    }
    out->ids = memory_new(count, sizeof(int32_t));
    for (const cJSON *item = value->child; item != NULL; item = item->next) {
        if (!cJSON_IsNumber(item) || !json_int(item, 0, INT_MAX, &out->ids[out->count], error)) {
            return error_set(error, "%s[%d] must be a token id: an integer from 0", value->string,
                             out->count);
        }
        out->count++;
    }
    return true;
}

bool fields_read_prompt(const cJSON *value, struct completion *completion, struct error *error) {
    if (value == NULL || cJSON_IsString(value)) {
        return json_text(value, &completion->text, error);
    }
    if (!cJSON_IsArray(value) || cJSON_IsString(value->child)) {
        return error_set(error, "%s must be one string, or an array of token ids", value->string);
    }
    return fields_read_tokens(value, INT_MAX, &completion->prompt, error);
}

static bool add_stop(const cJSON *item, const char *key, struct completion *completion,
                     struct error *error) {
    struct buffer *stop = &completion->stops[completion->n_stops++];
    if (!cJSON_IsString(item) || !json_text(item, stop, error)) {
        return error_set(error, "%s must be a string or an array of strings", key);
    }
    if (stop->length == 0 || stop->length > COMPLETION_MAX_STOP_BYTES) {
        return error_set(error, "a string in %s has %zu bytes, and must have from 1 to %d", key,
                         stop->length, COMPLETION_MAX_STOP_BYTES);
    }
    return true;
}

bool fields_read_stops(const cJSON *value, struct completion *completion, struct error *error) {
    if (value == NULL) {
        return true;
    }
    if (!cJSON_IsArray(value)) {
        completion->stops = memory_new(1, sizeof(struct buffer));
        return add_stop(value, value->string, completion, error);
    }
    size_t count = 0;
    if (!count_items(value, COMPLETION_MAX_STOPS, &count, error)) {
        return false;
    }
    completion->stops = memory_new(count, sizeof(struct buffer));
    for (const cJSON *item = value->child; item != NULL; item = item->next) {
        if (!add_stop(item, value->string, completion, error)) {
            return false;
        }
    }
    return true;
}

static bool read_bias(const cJSON *member, struct token_bias *bias, struct error *error) {
    const char *key = member->string;
    size_t n_digits = strspn(key, "0123456789");
    if (n_digits == 0 || n_digits > MAX_ID_DIGITS || key[n_digits] != '\0') {
        return error_set(error, "the key \"%s\" is not a token id", key);
    }
    bias->token = (int32_t)strtol(key, NULL, 10);
    return fields_read_float(member, -MAX_BIAS, MAX_BIAS, &bias->bias, error);
}

bool fields_read_biases(const cJSON *value, struct completion *completion, struct error *error) {
    if (value == NULL) {
        return true;
    }
    if (!cJSON_IsObject(value)) {
        return error_set(error, "%s must be an object from token ids to numbers", value->string);
    }
    size_t count = 0;
    if (!count_items(value, REQUEST_MAX_BIASES, &count, error)) {
        return false;
    }
    completion->biases = memory_new(count, sizeof(struct token_bias));
    for (const cJSON *member = value->child; member != NULL; member = member->next) {
        if (!cJSON_IsNull(member) &&
            !read_bias(member, &completion->biases[completion->n_biases++], error)) {
            return error_prefix(error, "%s", value->string);
        }
    }
    return true;
}
