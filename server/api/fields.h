/* Request parsing that the dialects share: maps a body's keys to known fields, and reads the
 * sampling and stopping parameters. Any thread. Like json.h's readers, these leave their output
 * alone where a value is absent. */
#ifndef GANNET_SERVER_API_FIELDS_H
#define GANNET_SERVER_API_FIELDS_H

#include "base/json.h"
#include "base/json_writer.h"
#include "server/generate/completion.h"

extern const struct json_limits FIELDS_BODY_LIMITS;

/* Each is known by its name in lower case. A dialect numbers its own from N_SHARED_FIELDS. */
enum field {
    /* For fields_read_options. */
    FIELD_STREAM,
    FIELD_MIN_TOKENS,
    FIELD_TEMPERATURE,
    FIELD_TOP_K,
    FIELD_TOP_P,
    FIELD_MIN_P,
    FIELD_TYPICAL_P,
    FIELD_SEED,
    FIELD_REPETITION_PENALTY,
    FIELD_FREQUENCY_PENALTY,
    FIELD_PRESENCE_PENALTY,
    FIELD_LOGIT_BIAS,
    FIELD_STOP,
    FIELD_INCLUDE_STOP_STR_IN_OUTPUT,
    FIELD_STOP_TOKEN_IDS,
    FIELD_IGNORE_EOS,
    FIELD_SKIP_SPECIAL_TOKENS,
    FIELD_CACHE_SALT,
    FIELD_PRIORITY,
    FIELD_ALLOWED_TOKEN_IDS,
    FIELD_BAD_WORDS,
    FIELD_THINKING_TOKEN_BUDGET,
    FIELD_UNLISTED_PROPERTIES,
    /* For messages_read. */
    FIELD_MESSAGES,
    FIELD_TOOLS,
    FIELD_TOOL_CHOICE,
    FIELD_PARALLEL_TOOL_CALLS,
    FIELD_CHAT_TEMPLATE_KWARGS,
    FIELD_ADD_GENERATION_PROMPT,
    FIELD_CONTINUE_FINAL_MESSAGE,
    N_SHARED_FIELDS,
};

/* Stands for the field of a key that is accepted and has no effect. */
enum {
    FIELD_IGNORED = -2
};

/* Several names may lead to one field. */
struct field_name {
    const char *name;
    int field;
};

enum {
    FIELDS_MAX_WARNINGS = 16,
    FIELDS_MAX_WARNED_KEY_BYTES = 64,
};

/* What was ignored in one body: how many things, and the starts of the first few names. A zeroed
 * struct has none. */
struct warnings {
    struct {
        const char *what; /* lives for ever */
        char bytes[FIELDS_MAX_WARNED_KEY_BYTES];
        unsigned char length;
    } keys[FIELDS_MAX_WARNINGS];
    int count;
};

struct fields {
    const struct field_name *names; /* the dialect's own */
    size_t n_names;
    const cJSON **values; /* [field]; NULL where absent */
    struct warnings *warnings;
    bool is_inner; /* of an object inside the body, where the shared names mean nothing */
};

/* The field that a key stands for, or -1. Looks at no values. */
int fields_find(const struct fields *fields, const char *key);
/* Files one member of an object under its field, or among the warnings. Fails if the field already
 * has another value. */
bool fields_add(const struct fields *fields, const cJSON *member, struct error *error);
/* The same for all its members. */
bool fields_add_all(const struct fields *fields, const cJSON *object, struct error *error);
/* Adds the warning "WHAT: NAME". */
void fields_warn(struct warnings *warnings, const char *what, const char *name, size_t n_bytes);
/* The member `warnings`, if there are any. */
void fields_write_warnings(const struct warnings *warnings, struct json_writer *json);

/* Whether it is an object whose member `type` is this string. */
bool fields_has_type(const cJSON *value, const char *type);
/* Fails unless an optional member is an object. */
bool fields_check_object(const cJSON *member, struct error *error);
/* For dialects whose tools take far more memory in a chat than in the body. */
bool fields_check_tool_count(int count, struct error *error);
/* A string member that must be there, as the tree spells it: see dialogue.h. */
bool fields_require_text(const cJSON *object, const char *key, const char **out,
                         struct error *error);
/* The JSON that a string spells, for cJSON_Delete, under the limits of a body. */
cJSON *fields_parse_string(const cJSON *value, struct error *error);

/* Reads the shared options over the defaults that the dialect has set. A `stream` that is already
 * set stays set. */
bool fields_read_options(const cJSON *const *values, struct completion *completion,
                         struct error *error);
/* A limit on new tokens, from `min` up; -1 is the same as none. */
bool fields_read_max_tokens(const cJSON *value, int min, int *out, struct error *error);
/* A string, or an array of token ids. */
bool fields_read_prompt(const cJSON *value, struct completion *completion, struct error *error);
/* One prompt, or an array of them. */
bool fields_read_prompts(const cJSON *value, struct completion *completion, struct error *error);
bool fields_read_tokens(const cJSON *value, int max_count, struct token_list *out,
                        struct error *error);
/* Keeps a copy of `value`, which is not NULL: a schema, which may be spelled in a string, or a
 * pattern. CONSTRAINT_ANY_OBJECT ignores it. A second constraint is refused. */
bool fields_read_constraint(struct constraint *constraint, const char *option,
                            enum constraint_kind kind, const cJSON *value, struct error *error);

#endif
