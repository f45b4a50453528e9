#include "server/api/tgi/tgi_request.h"

#include <limits.h>
#include <string.h>

#include "base/memory.h"
#include "server/api/messages.h"

enum {
    INPUTS = N_SHARED_FIELDS,
    MAX_NEW_TOKENS,
    TRUNCATE,
    DO_SAMPLE,
    RETURN_FULL_TEXT,
    DETAILS,
    DECODER_INPUT_DETAILS,
    TOP_N_TOKENS,
    BEST_OF,
    NUM_BEAMS,
    LENGTH_PENALTY,
    GRAMMAR,
    WATERMARK,
    ADAPTER_ID,
    N_FIELDS,
};

static const double MAX_LENGTH_PENALTY = 10;

static const struct field_name NAMES[] = {
    {"inputs", INPUTS},
    {"prompt", INPUTS},
    {"max_new_tokens", MAX_NEW_TOKENS},
    {"max_tokens", MAX_NEW_TOKENS},
    {"truncate", TRUNCATE},
    {"do_sample", DO_SAMPLE},
    {"return_full_text", RETURN_FULL_TEXT},
    {"details", DETAILS},
    {"decoder_input_details", DECODER_INPUT_DETAILS},
    {"top_n_tokens", TOP_N_TOKENS},
    {"best_of", BEST_OF},
    {"num_beams", NUM_BEAMS},
    {"length_penalty", LENGTH_PENALTY},
    {"grammar", GRAMMAR},
    {"watermark", WATERMARK},
    {"adapter_id", ADAPTER_ID},
};

/* Any field may sit at the top level or in `parameters`, but for `model`, which the route reads. */
static bool gather(const cJSON *body, const struct fields *fields, struct error *error) {
    for (const cJSON *member = body->child; member != NULL; member = member->next) {
        if (strcmp(member->string, "parameters") != 0) {
            if (strcmp(member->string, "model") != 0 && !fields_add(fields, member, error)) {
                return false;
            }
            continue;
        }
        if (!cJSON_IsObject(member) && !cJSON_IsNull(member)) {
            return error_set_param(error, "parameters", "parameters must be an object");
        }
        for (const cJSON *inner = member->child; inner != NULL; inner = inner->next) {
            if (!fields_add(fields, inner, error)) {
                return false;
            }
        }
    }
    return true;
}

static bool read_prompt(const cJSON *const *values, struct completion *completion,
                        struct error *error) {
    if (values[INPUTS] == NULL && values[FIELD_MESSAGES] == NULL) {
        return error_set_param(error, "inputs",
                               "inputs is missing: give the prompt as {\"inputs\": \"text\"}, "
                               "or a conversation as messages");
    }
    if (values[INPUTS] != NULL && values[FIELD_MESSAGES] != NULL) {
        return error_set_param(error, "messages", "give either %s or messages, not both",
                               values[INPUTS]->string);
    }
    completion->add_special_tokens = values[FIELD_MESSAGES] == NULL;
    return messages_read(values, &completion->chat, error) &&
           fields_read_prompt(values[INPUTS], completion, error) &&
           json_int(values[TRUNCATE], 1, INT_MAX, &completion->truncate, error);
}

static bool read_generation(const cJSON *const *values, struct completion *completion,
                            struct error *error) {
    struct sampling *sampling = &completion->sampling;
    bool do_sample = false;
    sampling->temperature = 1;
    completion->keep_stop = true;
    if (!fields_read_options(values, completion, error) ||
        !json_bool(values[DO_SAMPLE], &do_sample, error) ||
        !fields_read_max_tokens(values[MAX_NEW_TOKENS], 1, &completion->max_tokens, error) ||
        !json_int(values[BEST_OF], 1, COMPLETION_MAX_N, &completion->n, error)) {
        return false;
    }
    if (!do_sample && sampling->temperature == 1 && sampling->top_k == 0 && sampling->top_p == 1 &&
        completion->typical_p == 1) {
        sampling->temperature = 0;
    }
    return true;
}

static bool check_best_of(const struct completion *completion, struct error *error) {
    if (completion->n > 1 && completion->stream) {
        return error_set_param(error, "best_of", "best_of above 1 is not supported in a stream");
    }
    return completion->n == 1 || completion->sampling.temperature > 0 ||
           error_set_param(
               error, "best_of",
               "best_of above 1 needs sampling: set do_sample, and no temperature of 0");
}

static bool read_grammar(const cJSON *grammar, struct constraint *constraint, struct error *error) {
    if (grammar == NULL) {
        return true;
    }
    const char *type = cJSON_GetStringValue(json_get(grammar, "type"));
    const cJSON *value = json_get(grammar, "value");
    if (type == NULL || value == NULL) {
        return error_set_param(error, "grammar",
                               "grammar must be an object with a type and a value");
    }
    enum constraint_kind kind = CONSTRAINT_SCHEMA;
    if (strcmp(type, "regex") == 0) {
        kind = CONSTRAINT_REGEX;
    } else if (strcmp(type, "json_schema") == 0) {
        const cJSON *schema = json_get(value, "schema"); /* TGI wraps it as {name, schema} */
        value = schema != NULL ? schema : value;
    } else if (strcmp(type, "json") != 0) {
        return error_set_param(error, "grammar",
                               "grammar's type must be json, json_schema or regex, not \"%.64s\"",
                               type);
    }
    return fields_read_constraint(constraint, "grammar", kind, value, error) ||
           error_prefix(error, "grammar");
}

static bool read_reply_options(const cJSON *const *values, struct completion *completion,
                               bool *details, struct error *error) {
    if (!json_bool(values[RETURN_FULL_TEXT], &completion->echo, error) ||
        !json_bool(values[DETAILS], details, error) ||
        !json_bool(values[DECODER_INPUT_DETAILS], &completion->score_prompt, error) ||
        !json_int(values[TOP_N_TOKENS], 0, MAX_TOP_LOGPROBS, &completion->sampling.n_top_logprobs,
                  error)) {
        return false;
    }
    *details |= completion->score_prompt;
    completion->lists_tokens = *details || completion->stream;
    if (completion->stream && completion->score_prompt) {
        return error_set_param(error, "decoder_input_details",
                               "decoder_input_details is not supported in a stream");
    }
    return true;
}

/* The first thing asked for that a beam search cannot honour, or NULL. */
static const char *find_beam_conflict(const struct completion *completion) {
    const struct sampling *sampling = &completion->sampling;
    const struct {
        bool is_asked;
        const char *name;
    } conflicts[] = {
        {completion->stream, "a stream"},
        {completion->n > 1, "best_of"},
        {sampling->temperature > 0, "sampling (do_sample, temperature, top_k, top_p or typical_p)"},
        {sampling->repetition_penalty != 1, "repetition_penalty"},
        {sampling->frequency_penalty != 0, "frequency_penalty"},
        {sampling->presence_penalty != 0, "presence_penalty"},
        {completion->n_biases > 0, "logit_bias"},
        {completion->constraint.kind != CONSTRAINT_NONE, "grammar"},
        {completion->chat.tool_choice == TOOL_CHOICE_REQUIRED, "a tool_choice that forces a call"},
        {completion->n_stops > 0, "stop"},
        {sampling->n_top_logprobs > 0, "top_n_tokens"},
    };
    for (size_t i = 0; i < COUNT_OF(conflicts); i++) {
        if (conflicts[i].is_asked) {
            return conflicts[i].name;
        }
    }
    return NULL;
}

/* Comes after all else has been read. */
static bool read_beams(const cJSON *const *values, struct completion *completion,
                       struct error *error) {
    double penalty = completion->length_penalty;
    if (!json_int(values[NUM_BEAMS], 1, REQUEST_MAX_BEAMS, &completion->n_beams, error) ||
        !json_double(values[LENGTH_PENALTY], -MAX_LENGTH_PENALTY, MAX_LENGTH_PENALTY, &penalty,
                     error)) {
        return false;
    }
    completion->length_penalty = (float)penalty;
    const char *conflict = completion->n_beams > 1 ? find_beam_conflict(completion) : NULL;
    return conflict == NULL ||
           error_set_param(error, "num_beams", "num_beams above 1 is not supported with %s",
                           conflict);
}

/* Clients send it as false, and that passes. */
static bool refuse_unsupported(const cJSON *const *values, struct error *error) {
    bool watermark = false;
    return json_bool(values[WATERMARK], &watermark, error) &&
           (!watermark || error_set_param(error, "watermark", "watermark is not supported"));
}

/* It outranks an adapter that `model` has named. */
static bool read_adapter(const cJSON *value, struct adapters *adapters,
                         struct completion *completion, struct error *error) {
    const char *name = "";
    if (!json_string(value, &name, error)) {
        return false;
    }
    if (name[0] == '\0') {
        return true;
    }
    adapter_release(completion->adapter);
    completion->adapter = adapters_find(adapters, name);
    return completion->adapter != NULL ||
           error_set_param(error, "adapter_id",
                           "adapter_id `%s` is not loaded; /v1/models lists the names", name);
}

bool tgi_request_read(const cJSON *body, struct adapters *adapters, struct completion *completion,
                      struct tgi_reply_options *options, struct error *error) {
    const cJSON *values[N_FIELDS] = {0};
    struct fields fields = {NAMES, COUNT_OF(NAMES), values, &options->warnings, .is_inner = false};
    return gather(body, &fields, error) && read_prompt(values, completion, error) &&
           refuse_unsupported(values, error) &&
           read_adapter(values[ADAPTER_ID], adapters, completion, error) &&
           read_generation(values, completion, error) &&
           read_grammar(values[GRAMMAR], &completion->constraint, error) &&
           read_reply_options(values, completion, &options->details, error) &&
           read_beams(values, completion, error) && check_best_of(completion, error);
}
