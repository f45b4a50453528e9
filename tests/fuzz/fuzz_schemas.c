/* An input is a JSON Schema. Every whole text of its grammar must be JSON. */
#include "tests/fuzz/harness.h"
#include "tests/fuzz/walk.h"
#include "text/grammar/schema/schema.h"

void fuzz_input(struct text_view input) {
    cJSON *schema = fuzz_parse(input);
    if (cJSON_IsObject(schema) || cJSON_IsBool(schema)) {
        struct rules *rules = rules_new();
        struct error error = {0};
        term start;
        if (fuzz_seed(input) % 2 ? schema_read_open(rules, schema, &start, &error)
                                 : schema_read(rules, schema, &start, &error)) {
            walk_rules(rules, start, fuzz_seed(input), fuzz_check_json);
        } else {
            fuzz_check_error(&error);
            rules_free(rules);
        }
    }
    cJSON_Delete(schema);
}
