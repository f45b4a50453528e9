#include "server/generate/constraint.h"

#include <stdlib.h>

#include "text/chat/chat_grammar.h"
#include "text/grammar/regex/regex.h"
#include "text/grammar/schema/schema.h"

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
        bool is_read = constraint->allows_unlisted_properties
                           ? schema_read_open(rules, constraint->value, out, error)
                           : schema_read(rules, constraint->value, out, error);
        return is_read || error_prefix(error, "JSON schema");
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
                                   struct chat_format format, const struct served_model *model,
                                   const atomic_bool *cancel, struct error *error) {
    struct rules *rules = rules_new();
    rules_set_cancel_flag(rules, cancel);
    term content = TERM_NOTHING;
    term reply = TERM_NOTHING;
    struct tool_use use = chat_tool_use(chat);
    bool has_content = constraint->kind != CONSTRAINT_NONE && use.choice != TOOL_CHOICE_REQUIRED;
    const char *option = has_content ? constraint->option : "tools";
    bool ok = (!has_content || read_content(constraint, rules, &content, error) ||
               error_within(error, option)) &&
              chat_grammar_build(format, &use, has_content ? &content : NULL, rules,
                                 model->tokenizer, &reply, error);
    if (!ok) {
        rules_free(rules);
        return NULL;
    }
    struct grammar *grammar = grammar_new(rules, reply, model->lexicon, error);
    if (grammar == NULL) {
        error_within(error, option);
    }
    return grammar;
}
