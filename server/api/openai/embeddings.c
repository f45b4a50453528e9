#include "server/api/openai/embeddings.h"

#include <limits.h>
#include <nettle/base64.h>
#include <string.h>

#include "base/memory.h"
#include "server/api/fields.h"
#include "server/api/openai/openai.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "base64 holds little-endian floats");

enum {
    INPUT = N_SHARED_FIELDS,
    ENCODING_FORMAT,
    DIMENSIONS,
    EMBED_DTYPE,
    ENDIANNESS,
    NORMALIZE,
    PROMPT_NAME,
    TRUNCATE_PROMPT_TOKENS,
    TRUNCATION_SIDE,
    ADD_SPECIAL_TOKENS,
    CACHE_SALT,
    PRIORITY,
    N_FIELDS,
};

static const struct field_name NAMES[] = {
    {"input", INPUT},
    {"encoding_format", ENCODING_FORMAT},
    {"dimensions", DIMENSIONS},
    {"embed_dtype", EMBED_DTYPE},
    {"endianness", ENDIANNESS},
    {"normalize", NORMALIZE},
    {"use_activation", NORMALIZE},
    {"prompt_name", PROMPT_NAME},
    {"truncate_prompt_tokens", TRUNCATE_PROMPT_TOKENS},
    {"truncation_side", TRUNCATION_SIDE},
    {"add_special_tokens", ADD_SPECIAL_TOKENS},
    {"cache_salt", CACHE_SALT},
    {"priority", PRIORITY},
    {"model", FIELD_IGNORED},
    {"user", FIELD_IGNORED},
};

struct state {
    bool is_base64;
    struct warnings warnings;
};

/* ---- The request ---- */

static bool read_prompt(const cJSON *value, const struct pooling *pooling,
                        struct completion *completion, struct error *error) {
    const char *name = NULL;
    if (!json_string(value, &name, error)) {
        return false;
    }
    const cJSON *prompt = name != NULL ? json_get(pooling->prompts, name) : pooling->default_prompt;
    if (name != NULL && !cJSON_IsString(prompt)) {
        return error_set_param(error, "prompt_name", "the model has no prompt called %s", name);
    }
    for (int i = 0; name != NULL && i < completion->n_prompts; i++) {
        if (completion->prompts[i].tokens.count > 0) {
            return error_set_param(error, "prompt_name", "prompt_name needs texts, not token ids");
        }
    }
    return json_text(prompt, &completion->embedding.prompt, error);
}

/* One of two words, of which the second may be NULL. An absent value leaves `*is_second` alone. */
static bool read_either(const cJSON *value, const char *first, const char *second, bool *is_second,
                        struct error *error) {
    const char *word = *is_second ? second : first;
    if (!json_string(value, &word, error)) {
        return false;
    }
    *is_second = second != NULL && strcmp(word, second) == 0;
    return *is_second || strcmp(word, first) == 0 ||
           error_set_param(error, value->string, "%s must be %s%s%s", value->string, first,
                           second != NULL ? " or " : "", second != NULL ? second : "");
}

static bool read_format(const cJSON *const *values, struct state *state, struct error *error) {
    return read_either(values[ENCODING_FORMAT], "float", "base64", &state->is_base64, error) &&
           read_either(values[EMBED_DTYPE], "float32", NULL, &(bool){false}, error) &&
           read_either(values[ENDIANNESS], "native", "little", &(bool){false}, error);
}

static bool read_truncation(const cJSON *value, struct completion *completion,
                            struct error *error) {
    if (cJSON_GetNumberValue(value) == -1) {
        completion->truncate = INT_MAX;
        return true;
    }
    return json_int(value, 1, INT_MAX, &completion->truncate, error);
}

static bool read_fields(const cJSON *const *values, const struct engine_info *info,
                        struct completion *completion, struct state *state, struct error *error) {
    if (info->pooling.mode == POOLING_NONE) {
        return error_set(error, "this model generates text, and gives no embeddings: its folder "
                                "has no modules.json from sentence-transformers");
    }
    if (values[INPUT] == NULL) {
        return error_set_param(error, "input", "input is missing");
    }
    const cJSON *shared[N_SHARED_FIELDS] = {
        [FIELD_CACHE_SALT] = values[CACHE_SALT], [FIELD_PRIORITY] = values[PRIORITY]};
    completion->max_tokens = 0;
    struct embedding_options *options = &completion->embedding;
    options->dimensions = info->hidden;
    options->normalizes = info->pooling.normalizes;
    options->truncates_left = info->pooling.truncates_left;
    options->input = info->pooling.input;
    completion->add_special_tokens = options->input == POOLING_TEXT;
    return fields_read_prompts(values[INPUT], completion, error) &&
           fields_read_options(shared, completion, error) && read_format(values, state, error) &&
           json_int(values[DIMENSIONS], 1, info->hidden, &options->dimensions, error) &&
           json_bool(values[NORMALIZE], &options->normalizes, error) &&
           read_either(values[TRUNCATION_SIDE], "right", "left", &options->truncates_left, error) &&
           read_prompt(values[PROMPT_NAME], &info->pooling, completion, error) &&
           read_truncation(values[TRUNCATE_PROMPT_TOKENS], completion, error) &&
           json_bool(values[ADD_SPECIAL_TOKENS], &completion->add_special_tokens, error);
}

static void *read_request(const cJSON *body, const struct served_model *model,
                          struct completion *completion, struct error *error) {
    struct state *state = memory_new(1, sizeof(*state));
    const cJSON *values[N_FIELDS] = {0};
    struct fields fields = {NAMES, COUNT_OF(NAMES), values, &state->warnings, .is_inner = true};
    if (!fields_add_all(&fields, body, error) ||
        !read_fields(values, model->info, completion, state, error)) {
        free(state);
        return NULL;
    }
    return state;
}

/* ---- The reply ---- */

struct view {
    const struct state *state;
    const struct transcript *transcript;
};

static void put_base64(struct json_writer *json, const float *values, int count) {
    size_t n_bytes = count * sizeof(*values);
    size_t length = BASE64_ENCODE_RAW_LENGTH(n_bytes);
    char *text = memory_new(length, 1);
    base64_encode_raw(text, n_bytes, (const uint8_t *)values);
    json_put_text(json, "embedding", text, length);
    free(text);
}

static void write_item(struct json_writer *json, void *context, size_t index) {
    const struct view *view = context;
    const float *values = view->transcript->choices[index].embedding;
    int count = view->transcript->completion->embedding.dimensions;
    json_open_object(json, NULL);
    json_put_string(json, "object", "embedding");
    json_put_count(json, "index", index);
    if (view->state->is_base64) {
        put_base64(json, values, count);
    } else {
        json_open_array(json, "embedding");
        for (int i = 0; i < count; i++) {
            json_put_float(json, NULL, values[i]);
        }
        json_close_array(json);
    }
    json_close_object(json);
}

static void write_whole(void *context, const struct transcript *transcript,
                        struct json_writer *json) {
    struct view view = {context, transcript};
    json_open_object(json, NULL);
    json_put_string(json, "object", "list");
    json_put_string(json, "model",
                    completion_model_name(transcript->completion, transcript->model));
    json_open_array(json, "data");
    json_repeat(json, (size_t)transcript->n_choices, write_item, &view, sizeof(view));
    json_close_array(json);
    json_open_object(json, "usage");
    json_put_count(json, "prompt_tokens", (uint64_t)transcript->usage.prompt_tokens);
    json_put_count(json, "total_tokens", (uint64_t)transcript->usage.prompt_tokens);
    json_close_object(json);
    fields_write_warnings(&view.state->warnings, json);
    json_close_object(json);
}

static int write_failure(enum failure failure, const struct error *error,
                         struct json_writer *json) {
    return OPENAI_CHAT.write_failure(failure, error, json);
}

const struct dialect OPENAI_EMBEDDINGS = {
    .read = read_request,
    .write_whole = write_whole,
    .write_failure = write_failure,
};
