#include "server/generate/constraint.h"

#include <stdlib.h>

#include "base/memory.h"
#include "server/api/fields.h"
#include "text/grammar/regex/regex.h"
#include "text/grammar/schema/schema.h"

static bool keep_schema(struct constraint *constraint, const cJSON *value, struct error *error) {
    constraint->value =
        cJSON_IsString(value) ? fields_parse_string(value, error) : cJSON_Duplicate(value, true);
    if (constraint->value == NULL) {
        return error_prefix(error, "cannot read the schema in %s", value->string);
    }
    return cJSON_IsObject(constraint->value) || cJSON_IsBool(constraint->value) ||
           error_set(error, "%s must be a JSON Schema, or a string that holds one", value->string);
}

bool constraint_set(struct constraint *constraint, const char *option, enum constraint_kind kind,
                    const cJSON *value, struct error *error) {
    if (constraint->kind != CONSTRAINT_NONE) {
        return error_set_param(error, option,
                               "a request may have only one constraint on its output");
    }
    constraint->kind = kind;
    constraint->option = memory_format("%s", option);
    if (kind == CONSTRAINT_SCHEMA) {
        return keep_schema(constraint, value, error) || error_blame(error, option);
    }
    if (kind == CONSTRAINT_REGEX) {
        constraint->value = cJSON_Duplicate(value, true);
        return cJSON_IsString(value) ||
               error_set_param(error, option, "%s must be a string: a regular expression",
                               value->string);
    }
    return true;
}

void constraint_free(struct constraint *constraint) {
    cJSON_Delete(constraint->value);
    free(constraint->option);
}

static bool read_content(const struct constraint *constraint, struct rules *rules, term *out,
                         struct error *error) {
    if (constraint->kind == CONSTRAINT_ANY_OBJECT) {
        *out = schema_any_object(rules);
        return true;
    }
    if (constraint->kind == CONSTRAINT_SCHEMA) {
        return schema_read(rules, constraint->value, out, error) ||
               error_prefix(error, "JSON schema");
    }
    struct regex_options options = {.spelling = SPELLING_PLAIN};
    struct buffer pattern = {0};
    bool ok = json_text(constraint->value, &pattern, error) &&
              regex_read(rules, pattern.length > 0 ? pattern.data : "", pattern.length, options,
                         out, error);
    buffer_free(&pattern);
    return ok;
}

struct grammar *constraint_compile(const struct constraint *constraint, const struct chat *chat,
                                   struct reply_form form, const struct served_model *model,
                                   struct error *error) {
    struct rules *rules = rules_new();
    term content = TERM_NOTHING;
    term calls = TERM_NOTHING;
    bool is_call = chat->tool_choice == TOOL_CHOICE_REQUIRED;
    const char *option = is_call ? "tools" : constraint->option;
    bool ok = is_call || read_content(constraint, rules, &content, error) ||
              fields_fail_inside(option, error);
    if (ok && chat->tool_choice != TOOL_CHOICE_NONE) {
        ok = reply_form_calls(form, rules, model->tokenizer, chat->tools, chat->tool_name,
                              chat->allows_many_calls, &calls, error) ||
             error_blame(error, "tools");
    }
    if (!ok) {
        rules_free(rules);
        return NULL;
    }
    term answer = rules_either(rules, content, calls);
    term reply = reply_form_after_reasoning(form, rules, model->tokenizer, answer);
    struct grammar *grammar = grammar_new(rules, reply, model->lexicon, error);
    if (grammar == NULL) {
        fields_fail_inside(option, error);
    }
    return grammar;
}
