#include "server/tgi_request.h"

#include <limits.h>
#include <string.h>

#include "base/memory.h"
#include "server/messages.h"

static const double MAX_TEMPERATURE = 1e6;
static const double MIN_REPETITION_PENALTY = 0.001;
static const double MAX_REPETITION_PENALTY = 1000;
static const double MAX_PENALTY = 2;

enum field {
    INPUTS,
    MESSAGES,
    STREAM,
    MAX_NEW_TOKENS,
    MIN_TOKENS,
    TRUNCATE,
    DO_SAMPLE,
    TEMPERATURE,
    TOP_K,
    TOP_P,
    MIN_P,
    SEED,
    REPETITION_PENALTY,
    FREQUENCY_PENALTY,
    PRESENCE_PENALTY,
    LOGIT_BIAS,
    STOP,
    INCLUDE_STOP_STR_IN_OUTPUT,
    STOP_TOKEN_IDS,
    IGNORE_EOS,
    RETURN_FULL_TEXT,
    DETAILS,
    DECODER_INPUT_DETAILS,
    TOP_N_TOKENS,
    BEST_OF,
    TYPICAL_P,
    GRAMMAR,
    WATERMARK,
    ADAPTER_ID,
    N_FIELDS,
};

static const struct field_name NAMES[] = {
    {"inputs", INPUTS},
    {"prompt", INPUTS},
    {"messages", MESSAGES},
    {"stream", STREAM},
    {"max_new_tokens", MAX_NEW_TOKENS},
    {"max_tokens", MAX_NEW_TOKENS},
    {"min_tokens", MIN_TOKENS},
    {"truncate", TRUNCATE},
    {"do_sample", DO_SAMPLE},
    {"temperature", TEMPERATURE},
    {"top_k", TOP_K},
    {"top_p", TOP_P},
    {"min_p", MIN_P},
    {"seed", SEED},
    {"repetition_penalty", REPETITION_PENALTY},
    {"frequency_penalty", FREQUENCY_PENALTY},
    {"presence_penalty", PRESENCE_PENALTY},
    {"logit_bias", LOGIT_BIAS},
    {"stop", STOP},
    {"include_stop_str_in_output", INCLUDE_STOP_STR_IN_OUTPUT},
    {"stop_token_ids", STOP_TOKEN_IDS},
    {"ignore_eos", IGNORE_EOS},
    {"return_full_text", RETURN_FULL_TEXT},
    {"details", DETAILS},
    {"decoder_input_details", DECODER_INPUT_DETAILS},
    {"top_n_tokens", TOP_N_TOKENS},
    {"best_of", BEST_OF},
    {"typical_p", TYPICAL_P},
    {"grammar", GRAMMAR},
    {"watermark", WATERMARK},
    {"adapter_id", ADAPTER_ID},
};

/* Any field may sit at the top level or in `parameters`. */
static bool gather(const cJSON *body, const struct fields *fields, struct error *error) {
    for (const cJSON *member = body->child; member != NULL; member = member->next) {
        if (strcmp(member->string, "parameters") != 0) {
            if (!fields_add(fields, member, error)) {
                return false;
            }
            continue;
        }
        if (!cJSON_IsObject(member) && !cJSON_IsNull(member)) {
            return error_set(error, "parameters must be an object");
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
    if (values[INPUTS] == NULL && values[MESSAGES] == NULL) {
        return error_set(error, "inputs is missing: give the prompt as {\"inputs\": \"text\"}, "
                                "or a conversation as messages");
    }
    if (values[INPUTS] != NULL && values[MESSAGES] != NULL) {
        return error_set(error, "give either %s or messages, not both", values[INPUTS]->string);
    }
    if (values[MESSAGES] != NULL) {
        completion->messages = messages_read(values[MESSAGES], error);
        if (completion->messages == NULL) {
            return false;
        }
    }
    return fields_read_prompt(values[INPUTS], completion, error) &&
           json_int(values[TRUNCATE], 1, INT_MAX, &completion->truncate, error);
}

static bool read_sampling(const cJSON *const *values, struct completion *completion,
                          struct error *error) {
    struct sampling *sampling = &completion->sampling;
    bool do_sample = false;
    sampling->temperature = 1;
    if (!json_bool(values[DO_SAMPLE], &do_sample, error) ||
        !fields_read_float(values[TEMPERATURE], 0, MAX_TEMPERATURE, &sampling->temperature,
                           error) ||
        !json_int(values[TOP_K], -1, INT_MAX, &sampling->top_k, error) ||
        !fields_read_float(values[TOP_P], 0, 1, &sampling->top_p, error) ||
        !fields_read_float(values[MIN_P], 0, 1, &sampling->min_p, error) ||
        !json_uint64(values[SEED], &sampling->seed, error)) {
        return false;
    }
    completion->has_seed = values[SEED] != NULL;
    if (sampling->top_k < 0) {
        sampling->top_k = 0; /* vLLM's clients spell "off" as -1 */
    }
    if (!do_sample && sampling->temperature == 1 && sampling->top_k == 0 && sampling->top_p == 1) {
        sampling->temperature = 0;
    }
    return true;
}

static bool read_penalties(const cJSON *const *values, struct completion *completion,
                           struct error *error) {
    struct sampling *sampling = &completion->sampling;
    return fields_read_float(values[REPETITION_PENALTY], MIN_REPETITION_PENALTY,
                             MAX_REPETITION_PENALTY, &sampling->repetition_penalty, error) &&
           fields_read_float(values[FREQUENCY_PENALTY], -MAX_PENALTY, MAX_PENALTY,
                             &sampling->frequency_penalty, error) &&
           fields_read_float(values[PRESENCE_PENALTY], -MAX_PENALTY, MAX_PENALTY,
                             &sampling->presence_penalty, error) &&
           fields_read_biases(values[LOGIT_BIAS], completion, error);
}

static bool read_stopping(const cJSON *const *values, struct completion *completion,
                          struct error *error) {
    completion->keep_stop = true;
    return json_int(values[MAX_NEW_TOKENS], 1, INT_MAX, &completion->max_tokens, error) &&
           json_int(values[MIN_TOKENS], 0, INT_MAX, &completion->min_tokens, error) &&
           fields_read_stops(values[STOP], completion, error) &&
           json_bool(values[INCLUDE_STOP_STR_IN_OUTPUT], &completion->keep_stop, error) &&
           fields_read_tokens(values[STOP_TOKEN_IDS], COMPLETION_MAX_STOP_TOKENS,
                              &completion->stop_tokens, error) &&
           json_bool(values[IGNORE_EOS], &completion->ignore_eos, error);
}

static bool read_reply_form(const cJSON *const *values, struct completion *completion,
                            bool *details, struct error *error) {
    bool stream = false;
    if (!json_bool(values[STREAM], &stream, error) ||
        !json_bool(values[RETURN_FULL_TEXT], &completion->echo, error) ||
        !json_bool(values[DETAILS], details, error) ||
        !json_bool(values[DECODER_INPUT_DETAILS], &completion->score_prompt, error) ||
        !json_int(values[TOP_N_TOKENS], 0, MAX_TOP_LOGPROBS, &completion->sampling.n_top_logprobs,
                  error)) {
        return false;
    }
    completion->stream |= stream;
    *details |= completion->score_prompt;
    if (completion->stream && completion->score_prompt) {
        return error_set(error, "decoder_input_details is not supported in a stream");
    }
    return true;
}

/* Clients send these with the values that mean "off", and those pass. */
static bool refuse_unsupported(const cJSON *const *values, struct error *error) {
    int best_of = 1;
    double typical_p = 1;
    bool watermark = false;
    const char *adapter = "";
    if (!json_int(values[BEST_OF], 1, INT_MAX, &best_of, error) ||
        !json_double(values[TYPICAL_P], 0, 1, &typical_p, error) ||
        !json_bool(values[WATERMARK], &watermark, error) ||
        !json_string(values[ADAPTER_ID], &adapter, error)) {
        return false;
    }
    if (best_of > 1) {
        return error_set(error, "best_of above 1 is not supported");
    }
    if (typical_p < 1) {
        return error_set(error, "typical_p below 1 is not supported");
    }
    if (values[GRAMMAR] != NULL) {
        return error_set(error, "grammar is not supported");
    }
    if (watermark) {
        return error_set(error, "watermark is not supported");
    }
    if (adapter[0] != '\0') {
        return error_set(error, "adapter_id is not supported");
    }
    return true;
}

bool tgi_request_read(const cJSON *body, struct completion *completion, struct tgi_wishes *wishes,
                      struct error *error) {
    const cJSON *values[N_FIELDS] = {0};
    struct fields fields = {NAMES, COUNT_OF(NAMES), values, &wishes->warnings};
    return gather(body, &fields, error) && read_prompt(values, completion, error) &&
           refuse_unsupported(values, error) && read_sampling(values, completion, error) &&
           read_penalties(values, completion, error) && read_stopping(values, completion, error) &&
           read_reply_form(values, completion, &wishes->details, error);
}
