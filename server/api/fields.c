#include "server/api/fields.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "base/memory.h"

enum {
    MAX_ID_DIGITS = 9,
    MAX_BIAS = 100,
    MAX_TOOLS = 4096,
    NO_TOKEN_LIMIT = -1, /* as the clients of llama.cpp, Ollama and LM Studio spell it */
};

static const double MAX_TEMPERATURE = 1e6;
static const double MIN_REPETITION_PENALTY = 0.001;
static const double MAX_REPETITION_PENALTY = 1000;
static const double MAX_PENALTY = 2;

const struct json_limits FIELDS_BODY_LIMITS = {.max_depth = 64, .max_values = 500000};

static const char *const SHARED_NAMES[N_SHARED_FIELDS] = {
    [FIELD_STREAM] = "stream",
    [FIELD_MIN_TOKENS] = "min_tokens",
    [FIELD_TEMPERATURE] = "temperature",
    [FIELD_TOP_K] = "top_k",
    [FIELD_TOP_P] = "top_p",
    [FIELD_MIN_P] = "min_p",
    [FIELD_TYPICAL_P] = "typical_p",
    [FIELD_SEED] = "seed",
    [FIELD_REPETITION_PENALTY] = "repetition_penalty",
    [FIELD_FREQUENCY_PENALTY] = "frequency_penalty",
    [FIELD_PRESENCE_PENALTY] = "presence_penalty",
    [FIELD_LOGIT_BIAS] = "logit_bias",
    [FIELD_STOP] = "stop",
    [FIELD_INCLUDE_STOP_STR_IN_OUTPUT] = "include_stop_str_in_output",
    [FIELD_STOP_TOKEN_IDS] = "stop_token_ids",
    [FIELD_IGNORE_EOS] = "ignore_eos",
    [FIELD_SKIP_SPECIAL_TOKENS] = "skip_special_tokens",
    [FIELD_CACHE_SALT] = "cache_salt",
    [FIELD_PRIORITY] = "priority",
    [FIELD_ALLOWED_TOKEN_IDS] = "allowed_token_ids",
    [FIELD_BAD_WORDS] = "bad_words",
    [FIELD_THINKING_TOKEN_BUDGET] = "thinking_token_budget",
    [FIELD_UNLISTED_PROPERTIES] = "unlisted_properties",
    [FIELD_MESSAGES] = "messages",
    [FIELD_TOOLS] = "tools",
    [FIELD_TOOL_CHOICE] = "tool_choice",
    [FIELD_PARALLEL_TOOL_CALLS] = "parallel_tool_calls",
    [FIELD_CHAT_TEMPLATE_KWARGS] = "chat_template_kwargs",
    [FIELD_ADD_GENERATION_PROMPT] = "add_generation_prompt",
    [FIELD_CONTINUE_FINAL_MESSAGE] = "continue_final_message",
};

/* ---- Keys ---- */

void fields_warn(struct warnings *warnings, const char *what, const char *name, size_t n_bytes) {
    int index = warnings->count++;
    if (index >= FIELDS_MAX_WARNINGS) {
        return;
    }
    size_t length = MIN(n_bytes, FIELDS_MAX_WARNED_KEY_BYTES);
    warnings->keys[index].what = what;
    memcpy(warnings->keys[index].bytes, name, length);
    warnings->keys[index].length = (unsigned char)length;
}

static void warn_unknown(struct warnings *warnings, const cJSON *member) {
    struct buffer key = {0};
    json_key(member, &key);
    fields_warn(warnings, "unknown key ignored", key.length > 0 ? key.data : "", key.length);
    buffer_free(&key);
}

void fields_write_warnings(const struct warnings *warnings, struct json_writer *json) {
    if (warnings->count == 0) {
        return;
    }
    struct buffer text = {0};
    json_open_array(json, "warnings");
    for (int i = 0; i < MIN(warnings->count, FIELDS_MAX_WARNINGS); i++) {
        buffer_format(&text, "%s: ", warnings->keys[i].what);
        buffer_append(&text, warnings->keys[i].bytes, warnings->keys[i].length);
        json_put_text(json, NULL, text.data, text.length);
        buffer_clear(&text);
    }
    if (warnings->count > FIELDS_MAX_WARNINGS) {
        buffer_format(&text, "%d more unknown keys ignored", warnings->count - FIELDS_MAX_WARNINGS);
        json_put_string(json, NULL, text.data);
    }
    json_close_array(json);
    buffer_free(&text);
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

int fields_find(const struct fields *fields, const char *key) {
    for (size_t i = 0; i < fields->n_names; i++) {
        if (strcmp(fields->names[i].name, key) == 0) {
            return fields->names[i].field;
        }
    }
    for (int i = 0; i < N_SHARED_FIELDS && !fields->is_inner; i++) {
        if (strcmp(SHARED_NAMES[i], key) == 0) {
            return i;
        }
    }
    return -1;
}

bool fields_add(const struct fields *fields, const cJSON *member, struct error *error) {
    if (cJSON_IsNull(member)) {
        return true;
    }
    int field = fields_find(fields, member->string);
    if (field == FIELD_IGNORED) {
        return true;
    }
    if (field < 0) {
        warn_unknown(fields->warnings, member);
        return true;
    }
    const cJSON **value = &fields->values[field];
    if (*value != NULL && !are_same(*value, member)) {
        return error_set_param(error, member->string,
                               "one option is given twice with two values, as %s and as %s",
                               (*value)->string, member->string);
    }
    *value = member;
    return true;
}

bool fields_add_all(const struct fields *fields, const cJSON *object, struct error *error) {
    for (const cJSON *member = object->child; member != NULL; member = member->next) {
        if (!fields_add(fields, member, error)) {
            return false;
        }
    }
    return true;
}

/* ---- Values ---- */

bool fields_check_object(const cJSON *member, struct error *error) {
    return member == NULL || cJSON_IsObject(member) ||
           error_set_param(error, member->string, "%s must be an object", member->string);
}

bool fields_check_tool_count(int count, struct error *error) {
    return count <= MAX_TOOLS || error_set(error, "there may be at most %d tools", MAX_TOOLS);
}

bool fields_require_text(const cJSON *object, const char *key, const char **out,
                         struct error *error) {
    *out = cJSON_GetStringValue(json_get(object, key));
    return *out != NULL || error_set(error, "%s is missing, or is not a string", key);
}

bool fields_has_type(const cJSON *value, const char *type) {
    const char *given = cJSON_GetStringValue(json_get(value, "type"));
    return given != NULL && strcmp(given, type) == 0;
}

cJSON *fields_parse_string(const cJSON *value, struct error *error) {
    struct buffer text = {0};
    cJSON *parsed = NULL;
    if (json_text(value, &text, error)) {
        parsed =
            json_parse(text.length > 0 ? text.data : "", text.length, FIELDS_BODY_LIMITS, error);
    }
    buffer_free(&text);
    return parsed;
}

static bool read_float(const cJSON *value, double min, double max, float *out,
                       struct error *error) {
    double number = *out;
    bool ok = json_double(value, min, max, &number, error);
    *out = (float)number;
    return ok;
}

static bool count_items(const cJSON *value, int max_count, size_t *count, struct error *error) {
    int n_items = cJSON_GetArraySize(value);
    *count = (size_t)n_items;
    return n_items <= max_count ||
           error_set_param(error, value->string, "%s has %d entries, and the limit is %d",
                           value->string, n_items, max_count);
}

static bool read_ids(const cJSON *array, const char *name, struct token_list *out,
                     struct error *error) {
    out->ids = memory_new((size_t)cJSON_GetArraySize(array), sizeof(int32_t));
    for (const cJSON *item = array->child; item != NULL; item = item->next) {
        if (!cJSON_IsNumber(item) || !json_int(item, 0, INT_MAX, &out->ids[out->count], error)) {
            return error_set(error, "%s[%d] must be a token id: an integer from 0", name,
                             out->count);
        }
        out->count++;
    }
    return true;
}

bool fields_read_tokens(const cJSON *value, int max_count, struct token_list *out,
                        struct error *error) {
    if (value == NULL) {
        return true;
    }
    if (!cJSON_IsArray(value)) {
        return error_set_param(error, value->string, "%s must be an array of token ids",
                               value->string);
    }
    size_t count = 0;
    return count_items(value, max_count, &count, error) &&
           (read_ids(value, value->string, out, error) || error_blame(error, value->string));
}

bool fields_read_max_tokens(const cJSON *value, int min, int *out, struct error *error) {
    return cJSON_GetNumberValue(value) == NO_TOKEN_LIMIT ||
           json_int(value, min, INT_MAX, out, error);
}

static bool add_prompt(const cJSON *value, const char *name, struct completion *completion,
                       struct error *error) {
    struct prompt *prompt = &completion->prompts[completion->n_prompts++];
    if (cJSON_IsString(value)) {
        return json_text(value, &prompt->text, error);
    }
    if (!cJSON_IsArray(value) || cJSON_IsString(value->child)) {
        return error_set(error, "%s must be one string, or an array of token ids", name);
    }
    return read_ids(value, name, &prompt->tokens, error);
}

bool fields_read_prompt(const cJSON *value, struct completion *completion, struct error *error) {
    if (value == NULL) {
        return true;
    }
    completion->prompts = memory_new(1, sizeof(struct prompt));
    return add_prompt(value, value->string, completion, error) || error_blame(error, value->string);
}

bool fields_read_prompts(const cJSON *value, struct completion *completion, struct error *error) {
    if (!cJSON_IsArray(value) || !(cJSON_IsString(value->child) || cJSON_IsArray(value->child))) {
        return fields_read_prompt(value, completion, error);
    }
    size_t count = 0;
    bool ok = count_items(value, COMPLETION_MAX_CHOICES, &count, error);
    completion->prompts = memory_new(ok ? count : 0, sizeof(struct prompt));
    for (const cJSON *item = value->child; ok && item != NULL; item = item->next) {
        char *name = memory_format("%s[%d]", value->string, completion->n_prompts);
        ok = add_prompt(item, name, completion, error);
        free(name);
    }
    return ok || error_blame(error, value->string);
}

/* The empty string, which a form sends for a blank field, is no stop. */
static bool add_stop(const cJSON *item, const char *key, struct completion *completion,
                     struct error *error) {
    if (!cJSON_IsString(item)) {
        return error_set_param(error, key, "%s must be a string or an array of strings", key);
    }
    if (item->valuestring[0] == '\0') {
        return true;
    }
    struct buffer *stop = &completion->stops[completion->n_stops++];
    REQUIRE(json_text(item, stop, error));
    return stop->length <= COMPLETION_MAX_STOP_BYTES ||
           error_set_param(error, key, "a string in %s has %zu bytes, and the limit is %d", key,
                           stop->length, COMPLETION_MAX_STOP_BYTES);
}

static bool read_stops(const cJSON *value, struct completion *completion, struct error *error) {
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
    return read_float(member, -MAX_BIAS, MAX_BIAS, &bias->bias, error);
}

static bool read_biases(const cJSON *value, struct completion *completion, struct error *error) {
    if (value == NULL) {
        return true;
    }
    if (!cJSON_IsObject(value)) {
        return error_set_param(error, value->string,
                               "%s must be an object from token ids to numbers", value->string);
    }
    size_t count = 0;
    if (!count_items(value, REQUEST_MAX_BIASES, &count, error)) {
        return false;
    }
    completion->biases = memory_new(count, sizeof(struct token_bias));
    for (const cJSON *member = value->child; member != NULL; member = member->next) {
        if (!cJSON_IsNull(member) &&
            !read_bias(member, &completion->biases[completion->n_biases++], error)) {
            return error_within(error, value->string);
        }
    }
    return true;
}

static bool keep_schema(struct constraint *constraint, const cJSON *value, struct error *error) {
    constraint->value =
        cJSON_IsString(value) ? fields_parse_string(value, error) : cJSON_Duplicate(value, true);
    if (constraint->value == NULL) {
        return error_prefix(error, "cannot read the schema in %s", value->string);
    }
    return cJSON_IsObject(constraint->value) || cJSON_IsBool(constraint->value) ||
           error_set(error, "%s must be a JSON Schema, or a string that holds one", value->string);
}

bool fields_read_constraint(struct constraint *constraint, const char *option,
                            enum constraint_kind kind, const cJSON *value, struct error *error) {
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

/* ---- The shared options ---- */

static bool read_sampling(const cJSON *const *values, struct completion *completion,
                          struct error *error) {
    struct sampling *sampling = &completion->sampling;
    if (!read_float(values[FIELD_TEMPERATURE], 0, MAX_TEMPERATURE, &sampling->temperature, error) ||
        !json_int(values[FIELD_TOP_K], -1, INT_MAX, &sampling->top_k, error) ||
        !read_float(values[FIELD_TOP_P], 0, 1, &sampling->top_p, error) ||
        !read_float(values[FIELD_MIN_P], 0, 1, &sampling->min_p, error) ||
        !read_float(values[FIELD_TYPICAL_P], 0, 1, &completion->typical_p, error) ||
        !json_uint64(values[FIELD_SEED], &sampling->seed, error)) {
        return false;
    }
    completion->has_seed = values[FIELD_SEED] != NULL;
    if (sampling->top_k < 0) {
        sampling->top_k = 0; /* vLLM's clients spell "off" as -1 */
    }
    return completion->typical_p > 0 ||
           error_set_param(error, "typical_p", "typical_p must be above 0");
}

static bool read_penalties(const cJSON *const *values, struct completion *completion,
                           struct error *error) {
    struct sampling *sampling = &completion->sampling;
    return read_float(values[FIELD_REPETITION_PENALTY], MIN_REPETITION_PENALTY,
                      MAX_REPETITION_PENALTY, &sampling->repetition_penalty, error) &&
           read_float(values[FIELD_FREQUENCY_PENALTY], -MAX_PENALTY, MAX_PENALTY,
                      &sampling->frequency_penalty, error) &&
           read_float(values[FIELD_PRESENCE_PENALTY], -MAX_PENALTY, MAX_PENALTY,
                      &sampling->presence_penalty, error) &&
           read_biases(values[FIELD_LOGIT_BIAS], completion, error);
}

static bool read_stopping(const cJSON *const *values, struct completion *completion,
                          struct error *error) {
    return json_int(values[FIELD_MIN_TOKENS], 0, INT_MAX, &completion->min_tokens, error) &&
           read_stops(values[FIELD_STOP], completion, error) &&
           json_bool(values[FIELD_INCLUDE_STOP_STR_IN_OUTPUT], &completion->keep_stop, error) &&
           fields_read_tokens(values[FIELD_STOP_TOKEN_IDS], COMPLETION_MAX_STOP_TOKENS,
                              &completion->stop_tokens, error) &&
           json_bool(values[FIELD_IGNORE_EOS], &completion->ignore_eos, error);
}

static bool read_salt(const cJSON *value, struct completion *completion, struct error *error) {
    const char *salt = "";
    if (!json_string(value, &salt, error)) {
        return false;
    }
    size_t n_bytes = strlen(salt);
    if (n_bytes > COMPLETION_MAX_SALT_BYTES) {
        return error_set_param(error, "cache_salt", "cache_salt has %zu bytes, and the limit is %d",
                               n_bytes, COMPLETION_MAX_SALT_BYTES);
    }
    completion->cache_salt = n_bytes > 0 ? memory_format("%s", salt) : NULL;
    return true;
}

static bool read_bad_words(const cJSON *value, struct token_rules *rules, struct error *error) {
    size_t count = 0;
    if (value == NULL || !count_items(value, TOKEN_RULES_MAX_BAD_WORDS, &count, error)) {
        return value == NULL;
    }
    rules->bad_words = memory_new(count, sizeof(*rules->bad_words));
    bool ok = cJSON_IsArray(value);
    for (const cJSON *item = value->child; ok && item != NULL; item = item->next) {
        struct buffer *word = &rules->bad_words[rules->n_bad_words++];
        ok = cJSON_IsString(item) && json_text(item, word, error) && word->length > 0 &&
             word->length <= TOKEN_RULES_MAX_BAD_WORD_BYTES;
    }
    return ok || error_set_param(error, "bad_words",
                                 "bad_words must be an array of strings of 1 to %d bytes",
                                 TOKEN_RULES_MAX_BAD_WORD_BYTES);
}

static bool read_token_rules(const cJSON *const *values, struct token_rules *rules,
                             struct error *error) {
    struct token_list allowed = {0};
    int budget = NO_TOKEN_LIMIT;
    bool ok =
        fields_read_tokens(values[FIELD_ALLOWED_TOKEN_IDS], INT_MAX, &allowed, error) &&
        read_bad_words(values[FIELD_BAD_WORDS], rules, error) &&
        json_int(values[FIELD_THINKING_TOKEN_BUDGET], NO_TOKEN_LIMIT, INT_MAX, &budget, error);
    rules->allowed_ids = allowed.ids;
    rules->n_allowed_ids = allowed.count;
    rules->has_reasoning_budget = budget != NO_TOKEN_LIMIT;
    rules->reasoning_budget = budget;
    return ok && (values[FIELD_ALLOWED_TOKEN_IDS] == NULL || allowed.count > 0 ||
                  error_set_param(error, "allowed_token_ids",
                                  "allowed_token_ids must hold at least one id"));
}

bool fields_read_options(const cJSON *const *values, struct completion *completion,
                         struct error *error) {
    bool stream = false;
    bool skips_special_tokens = true;
    bool ok = json_bool(values[FIELD_STREAM], &stream, error) &&
              json_bool(values[FIELD_SKIP_SPECIAL_TOKENS], &skips_special_tokens, error) &&
              read_sampling(values, completion, error) &&
              read_penalties(values, completion, error) &&
              read_stopping(values, completion, error) &&
              read_token_rules(values, &completion->token_rules, error) &&
              json_int(values[FIELD_PRIORITY], INT_MIN, INT_MAX, &completion->priority, error) &&
              json_bool(values[FIELD_UNLISTED_PROPERTIES],
                        &completion->constraint.allows_unlisted_properties, error) &&
              read_salt(values[FIELD_CACHE_SALT], completion, error);
    completion->stream |= stream;
    completion->keeps_special_tokens = !skips_special_tokens;
    return ok;
}
