/* Typed reads from a tree that json_parse built, and the writing of single values. */
#include "base/json.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/escape.h"
#include "base/json_tree.h"
#include "base/memory.h"

const cJSON *json_get(const cJSON *object, const char *key) {
    if (!cJSON_IsObject(object)) {
        return NULL;
    }
    const cJSON *found = NULL;
    for (const cJSON *member = object->child; member; member = member->next) {
        if (strcmp(member->string, key) == 0) {
            found = member;
        }
    }
    return cJSON_IsNull(found) ? NULL : found;
}

static const char *kind_of(const cJSON *value) {
    if (cJSON_IsString(value)) {
        return "a string";
    }
    if (cJSON_IsArray(value)) {
        return "an array";
    }
    if (cJSON_IsObject(value)) {
        return "an object";
    }
    if (cJSON_IsBool(value)) {
        return cJSON_IsTrue(value) ? "true" : "false";
    }
    return "null";
}

/* Fails with "`key` must be <formatted>, not <what it is>". */
__attribute__((format(printf, 3, 4))) static bool refuse(const cJSON *value, struct error *error,
                                                         const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    char *wanted = memory_vformat(format, arguments);
    va_end(arguments);
    /* The key is cut so that a long one cannot crowd out the cause. */
    char *name = value->string ? memory_format("`%.100s`", value->string) : NULL;
    char number[32];
    const char *found = kind_of(value);
    if (cJSON_IsNumber(value)) {
        snprintf(number, sizeof number, "%.15g", value->valuedouble);
        found = value->valuestring ? value->valuestring : number;
    }
    error_set_param(error, value->string ? value->string : "", "%s must be %s, not %s",
                    name ? name : "an item", wanted, found);
    free(name);
    free(wanted);
    return false;
}

static bool is_number_within(const cJSON *value, double min, double max) {
    return cJSON_IsNumber(value) && isfinite(value->valuedouble) && value->valuedouble >= min &&
           value->valuedouble <= max;
}

bool json_bool(const cJSON *value, bool *out, struct error *error) {
    if (!value) {
        return true;
    }
    if (!cJSON_IsBool(value)) {
        return refuse(value, error, "true or false");
    }
    *out = cJSON_IsTrue(value);
    return true;
}

bool json_int(const cJSON *value, int min, int max, int *out, struct error *error) {
    if (!value) {
        return true;
    }
    if (!is_number_within(value, min, max) || value->valuedouble != floor(value->valuedouble)) {
        return refuse(value, error, "an integer from %d to %d", min, max);
    }
    *out = (int)value->valuedouble;
    return true;
}

bool json_uint64(const cJSON *value, uint64_t *out, struct error *error) {
    _Static_assert(LDBL_MANT_DIG >= 64, "a long double holds every uint64_t");
    if (!value) {
        return true;
    }
    long double number = -1;
    if (cJSON_IsNumber(value)) {
        number = value->valuestring ? strtold(value->valuestring, NULL) : value->valuedouble;
    }
    if (number < 0 || number > UINT64_MAX || number != floorl(number)) {
        return refuse(value, error, "an integer from 0 to %" PRIu64, UINT64_MAX);
    }
    *out = (uint64_t)number;
    return true;
}

bool json_double(const cJSON *value, double min, double max, double *out, struct error *error) {
    if (!value) {
        return true;
    }
    if (!is_number_within(value, min, max)) {
        return refuse(value, error, "a number from %g to %g", min, max);
    }
    *out = value->valuedouble;
    return true;
}

bool json_string(const cJSON *value, const char **out, struct error *error) {
    if (!value) {
        return true;
    }
    if (!cJSON_IsString(value)) {
        return refuse(value, error, "a string");
    }
    if (strchr(value->valuestring, JSON_NUL_MASK)) {
        refuse(value, error, "plain text");
        return error_set_param(error, error->param, "%s that holds U+0000", error->message);
    }
    *out = value->valuestring;
    return true;
}

static void append_unmasked(struct buffer *out, const char *text) {
    for (const char *mask = strchr(text, JSON_NUL_MASK); mask; mask = strchr(text, JSON_NUL_MASK)) {
        buffer_append(out, text, (size_t)(mask - text));
        buffer_append(out, "", 1);
        text = mask + JSON_ESCAPE_BYTES;
    }
    buffer_append_text(out, text);
}

bool json_text(const cJSON *value, struct buffer *out, struct error *error) {
    if (!value) {
        return true;
    }
    if (!cJSON_IsString(value)) {
        return refuse(value, error, "a string");
    }
    append_unmasked(out, value->valuestring);
    return true;
}

cJSON *json_new_text(const char *text, size_t n_bytes) {
    char mask[JSON_ESCAPE_BYTES];
    memset(mask, JSON_NUL_MASK, sizeof(mask));
    struct buffer masked = {0};
    const char *end = text + n_bytes;
    for (const char *nul; (nul = memchr(text, '\0', end - text)); text = nul + 1) {
        buffer_append(&masked, text, nul - text);
        buffer_append(&masked, mask, sizeof(mask));
    }
    buffer_append(&masked, text, end - text);
    cJSON *value = cJSON_CreateString(masked.data);
    REQUIRE(value != NULL);
    buffer_free(&masked);
    return value;
}

void json_key(const cJSON *member, struct buffer *out) {
    REQUIRE(member->string);
    append_unmasked(out, member->string);
}

void json_write_string(struct buffer *out, const char *text, size_t n_bytes) {
    buffer_append_text(out, "\"");
    escape_append(out, text, n_bytes, "\"\\");
    buffer_append_text(out, "\"");
}

void json_write_float(struct buffer *out, float value) {
    REQUIRE(isfinite(value));
    char digits[32];
    for (int n_digits = FLT_DIG; n_digits <= FLT_DECIMAL_DIG; n_digits++) {
        snprintf(digits, sizeof digits, "%.*g", n_digits, value);
        if (strtof(digits, NULL) == value) {
            break;
        }
    }
    buffer_append_text(out, digits);
    /* Typed clients tell 1 from 1.0. */
    if (!strpbrk(digits, ".e")) {
        buffer_append_text(out, ".0");
    }
}

static void write_masked_string(struct buffer *out, const char *masked) {
    struct buffer text = {0};
    append_unmasked(&text, masked);
    json_write_string(out, text.data, text.length);
    buffer_free(&text);
}

/* cJSON's printer settles for digits that read back as a neighbouring double. */
static void write_double(struct buffer *out, double value) {
    char *digits = memory_format("%.*g", DBL_DIG, value);
    if (strtod(digits, NULL) == value) {
        buffer_append_text(out, digits);
    } else {
        buffer_format(out, "%.*g", DBL_DECIMAL_DIG, value);
    }
    free(digits);
}

static void write_children(struct buffer *out, const cJSON *value) {
    bool is_object = cJSON_IsObject(value);
    buffer_append_text(out, is_object ? "{" : "[");
    for (const cJSON *child = value->child; child != NULL; child = child->next) {
        buffer_append_text(out, child != value->child ? "," : "");
        if (is_object) {
            write_masked_string(out, child->string);
            buffer_append_text(out, ":");
        }
        json_write_tree(out, child);
    }
    buffer_append_text(out, is_object ? "}" : "]");
}

void json_write_tree(struct buffer *out, const cJSON *value) {
    if (cJSON_IsObject(value) || cJSON_IsArray(value)) {
        write_children(out, value);
    } else if (cJSON_IsString(value)) {
        write_masked_string(out, value->valuestring);
    } else if (cJSON_IsNumber(value) && value->valuestring != NULL) {
        buffer_append_text(out, value->valuestring);
    } else if (cJSON_IsNumber(value)) {
        write_double(out, value->valuedouble);
    } else if (cJSON_IsBool(value)) {
        buffer_append_text(out, cJSON_IsTrue(value) ? "true" : "false");
    } else {
        buffer_append_text(out, "null");
    }
}
