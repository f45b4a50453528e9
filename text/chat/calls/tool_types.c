/* The table is TOOL name END for each tool, and after it KEY key END types for each parameter. */
#include "text/chat/calls/tool_types.h"

#include <string.h>

#include "base/memory.h"
#include "text/chat/tool_use.h"

/* UTF-8 has none of these. */
#define TOOL "\xFC"
#define KEY "\xFD"
#define END "\xFE"

enum {
    /* References can lead in circles, or to one schema by very many ways. */
    MAX_REFERENCE_DEPTH = 8,
    MAX_SCHEMA_STEPS = 1 << 14,
    MAX_TABLE_STEPS = 1 << 23,
    MAX_DEFINITIONS = 1024,
};

static const struct {
    const char *name;
    unsigned type;
} TYPE_NAMES[] = {
    {"string", VALUE_TYPE_STRING},   {"integer", VALUE_TYPE_NUMBER}, {"number", VALUE_TYPE_NUMBER},
    {"boolean", VALUE_TYPE_BOOLEAN}, {"null", VALUE_TYPE_NULL},      {"array", VALUE_TYPE_ARRAY},
    {"object", VALUE_TYPE_OBJECT},
};

unsigned value_type_of(const cJSON *value) {
    return (cJSON_IsString(value) ? VALUE_TYPE_STRING : 0) |
           (cJSON_IsNumber(value) ? VALUE_TYPE_NUMBER : 0) |
           (cJSON_IsBool(value) ? VALUE_TYPE_BOOLEAN : 0) |
           (cJSON_IsNull(value) ? VALUE_TYPE_NULL : 0) |
           (cJSON_IsArray(value) ? VALUE_TYPE_ARRAY : 0) |
           (cJSON_IsObject(value) ? VALUE_TYPE_OBJECT : 0);
}

const cJSON *tool_schema_target(const cJSON *root, const cJSON *schema) {
    static const char *const PLACES[][2] = {{"#/$defs/", "$defs"},
                                            {"#/definitions/", "definitions"}};
    const char *reference = cJSON_GetStringValue(json_get(schema, "$ref"));
    for (size_t i = 0; reference != NULL && i < COUNT_OF(PLACES); i++) {
        size_t length = strlen(PLACES[i][0]);
        const cJSON *definitions = json_get(root, PLACES[i][1]);
        if (strncmp(reference, PLACES[i][0], length) == 0 &&
            strpbrk(reference + length, "/~%") == NULL &&
            cJSON_GetArrayItem(definitions, MAX_DEFINITIONS) == NULL) {
            return json_get(definitions, reference + length);
        }
    }
    return NULL;
}

static unsigned type_named(const cJSON *name) {
    for (size_t i = 0; cJSON_IsString(name) && i < COUNT_OF(TYPE_NAMES); i++) {
        if (strcmp(name->valuestring, TYPE_NAMES[i].name) == 0) {
            return TYPE_NAMES[i].type;
        }
    }
    return VALUE_TYPE_ANY;
}

static unsigned unite(const cJSON *list, unsigned (*type_of)(const cJSON *item)) {
    unsigned types = 0;
    const cJSON *item;
    cJSON_ArrayForEach(item, list) {
        types |= type_of(item);
    }
    return types != 0 ? types : VALUE_TYPE_ANY;
}

struct walk {
    const cJSON *root;
    int64_t n_steps_left; /* once they are spent, no reference is followed */
};

static unsigned visit(struct walk *walk, const cJSON *schema, int depth) {
    if (!cJSON_IsObject(schema)) {
        return VALUE_TYPE_ANY;
    }
    for (const cJSON *member = schema->child; member != NULL; member = member->next) {
        walk->n_steps_left -= 1 + cJSON_GetArraySize(member);
    }
    const cJSON *type = json_get(schema, "type");
    if (type != NULL) {
        return (cJSON_IsArray(type) ? unite(type, type_named) : type_named(type)) |
               (cJSON_IsTrue(json_get(schema, "nullable")) ? VALUE_TYPE_NULL : 0);
    }
    if (json_get(schema, "const") != NULL) {
        return value_type_of(json_get(schema, "const"));
    }
    unsigned types = unite(json_get(schema, "enum"), value_type_of);
    if (json_get(schema, "$ref") != NULL && depth < MAX_REFERENCE_DEPTH && walk->n_steps_left > 0) {
        walk->n_steps_left -= MAX_DEFINITIONS + cJSON_GetArraySize(walk->root);
        types &= visit(walk, tool_schema_target(walk->root, schema), depth + 1);
    }
    const cJSON *all = json_get(schema, "allOf");
    const cJSON *choices = json_get(schema, json_get(schema, "anyOf") ? "anyOf" : "oneOf");
    const cJSON *part;
    cJSON_ArrayForEach(part, all) {
        types &= visit(walk, part, depth);
    }
    unsigned chosen = choices != NULL ? 0 : VALUE_TYPE_ANY;
    cJSON_ArrayForEach(part, choices) {
        chosen |= visit(walk, part, depth);
    }
    return types & chosen;
}

unsigned value_types_of_schema(const cJSON *root, const cJSON *schema) {
    return visit(&(struct walk){root, MAX_SCHEMA_STEPS}, schema, 0);
}

void tool_types_build(const cJSON *tools, struct buffer *table) {
    struct walk walk = {.n_steps_left = MAX_TABLE_STEPS};
    const cJSON *tool;
    cJSON_ArrayForEach(tool, tools) {
        buffer_format(table, TOOL "%s" END, tool_name(tool));
        const cJSON *root = json_get(tool_function(tool), "parameters");
        walk.root = root;
        const cJSON *target = tool_schema_target(root, root);
        const cJSON *properties = json_get(target != NULL ? target : root, "properties");
        for (const cJSON *property = cJSON_IsObject(properties) ? properties->child : NULL;
             property != NULL; property = property->next) {
            char types = (char)visit(&walk, property, 0);
            buffer_format(table, KEY "%s" END, property->string);
            buffer_append(table, &types, 1);
        }
    }
}

/* What follows the entry, or NULL. */
static const char *find_entry(const char *start, const char *end, const char *kind,
                              const struct buffer *name) {
    struct buffer entry = {0};
    buffer_append_text(&entry, kind);
    buffer_append(&entry, name->length > 0 ? name->data : "", name->length);
    buffer_append_text(&entry, END);
    const char *found = memmem(start, (size_t)(end - start), entry.data, entry.length);
    found = found != NULL ? found + entry.length : NULL;
    buffer_free(&entry);
    return found;
}

static const char *find_tool(const struct buffer *table, const struct buffer *name) {
    return table->length > 0 ? find_entry(table->data, table->data + table->length, TOOL, name)
                             : NULL;
}

bool tool_types_has(const struct buffer *table, const struct buffer *name) {
    return find_tool(table, name) != NULL;
}

unsigned tool_types_find(const struct buffer *table, const struct buffer *name,
                         const struct buffer *key) {
    const char *start = find_tool(table, name);
    if (start == NULL) {
        return VALUE_TYPE_ANY;
    }
    const char *end = table->data + table->length;
    const char *next = memchr(start, TOOL[0], (size_t)(end - start));
    const char *types = find_entry(start, next != NULL ? next : end, KEY, key);
    return types != NULL ? (unsigned)*types : VALUE_TYPE_ANY;
}
