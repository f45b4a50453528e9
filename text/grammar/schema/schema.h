/* Compiles a JSON Schema to a term, all of whose texts are JSON that the schema accepts. A keyword
 * that cannot be enforced is refused by name. Any thread. */
#ifndef GANNET_TEXT_GRAMMAR_SCHEMA_SCHEMA_H
#define GANNET_TEXT_GRAMMAR_SCHEMA_SCHEMA_H

#include "base/json.h"
#include "text/grammar/rules.h"

/* `schema` is an object or a boolean, and the root that its `$ref`s start from. */
bool schema_read(struct rules *rules, const cJSON *schema, term *out, struct error *error);
/* Any JSON object. */
term schema_any_object(struct rules *rules);

#endif
