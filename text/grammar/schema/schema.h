/* Compiles a JSON Schema to a term, all of whose texts are JSON that the schema accepts. A keyword
 * that cannot be enforced is refused by name. Any thread. */
#ifndef GANNET_TEXT_GRAMMAR_SCHEMA_SCHEMA_H
#define GANNET_TEXT_GRAMMAR_SCHEMA_SCHEMA_H

#include "base/json.h"
#include "text/grammar/rules.h"

/* `schema` is an object or a boolean, and the root that its `$ref`s start from. An object that
 * lists properties and is silent on others gets none. They would be valid, but callers seldom read
 * them, and a small model invents them until its token limit. */
bool schema_read(struct rules *rules, const cJSON *schema, term *out, struct error *error);
/* The same, with unlisted properties wherever the standard allows them. */
bool schema_read_open(struct rules *rules, const cJSON *schema, term *out, struct error *error);

enum schema_form {
    SCHEMA_JSON,
    SCHEMA_JSON_BUT_STRINGS, /* the values that are not strings */
    SCHEMA_RAW_STRING,       /* the strings, with no quotes or escapes; rules_both can take it */
};

/* For one argument that is written apart. `part` lies inside `root`, which its `$ref`s start from.
 * If it has no value of that form, this succeeds with TERM_NOTHING. */
bool schema_read_part(struct rules *rules, const cJSON *root, const cJSON *part,
                      enum schema_form form, term *out, struct error *error);

/* Any JSON object. */
term schema_any_object(struct rules *rules);

#endif
