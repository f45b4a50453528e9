/* The names of a request's tools and the JSON types of their parameters, kept after the schemas are
 * freed. Formats that write values without quotes need them to tell "12" from 12. Any thread. */
#ifndef GANNET_TEXT_CHAT_CALLS_TOOL_TYPES_H
#define GANNET_TEXT_CHAT_CALLS_TOOL_TYPES_H

#include "base/json.h"

enum value_type {
    VALUE_TYPE_STRING = 1 << 0,
    VALUE_TYPE_NUMBER = 1 << 1,
    VALUE_TYPE_BOOLEAN = 1 << 2,
    VALUE_TYPE_NULL = 1 << 3,
    VALUE_TYPE_ARRAY = 1 << 4,
    VALUE_TYPE_OBJECT = 1 << 5,
    VALUE_TYPE_ANY = (1 << 6) - 1,
};

unsigned value_type_of(const cJSON *value);
/* The types that a subschema of `root` may have: all, unless it says otherwise. */
unsigned value_types_of_schema(const cJSON *root, const cJSON *schema);
/* What the "$ref" of `schema` names, if that is a member of the root's "$defs" or "definitions". */
const cJSON *tool_schema_target(const cJSON *root, const cJSON *schema);

/* Appends the table of `tools`, which may be NULL. */
void tool_types_build(const cJSON *tools, struct buffer *table);
bool tool_types_has(const struct buffer *table, const struct buffer *name);
/* All types, for a tool or a parameter that is not in the table. */
unsigned tool_types_find(const struct buffer *table, const struct buffer *name,
                         const struct buffer *key);

#endif
