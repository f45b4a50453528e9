#include "engine/model/pooling.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "base/folder.h"
#include "base/memory.h"
#include "engine/model/spec/settings.h"

enum {
    MAX_MODULES_MIB = 1
};

static const struct json_limits MODULES_LIMITS = {.max_depth = 16, .max_values = 4096};

static bool has_text(const cJSON *object, const char *key, const char *text) {
    const char *value = cJSON_GetStringValue(json_get(object, key));
    return value && strcmp(value, text) == 0;
}

/* A null, a false or an empty object leaves the setting off. */
static bool check_unset(const cJSON *json, const char *key, struct error *error) {
    const cJSON *value = json_get(json, key);
    return !value || cJSON_IsFalse(value) || (cJSON_IsObject(value) && !value->child) ||
           error_set(error, "%s is not supported", key);
}

static bool read_modules(const cJSON *json, struct pooling *pooling, struct error *error) {
    static const struct {
        const char *name;
        const char *path; /* NULL if its files are not read */
    } CHAIN[] = {{"Transformer", ""}, {"Pooling", FOLDER_POOLING}, {"Normalize", NULL}};
    size_t count = 0;
    for (const cJSON *module = cJSON_IsArray(json) ? json->child : NULL; module;
         module = module->next, count++) {
        const char *type = cJSON_GetStringValue(json_get(module, "type"));
        const char *dot = type ? strrchr(type, '.') : NULL;
        if (!dot || count == COUNT_OF(CHAIN) || strcmp(dot + 1, CHAIN[count].name) != 0 ||
            strncmp(type, "sentence_transformers.", strlen("sentence_transformers.")) != 0) {
            return error_set(error,
                             "the module %s is not supported (Transformer, Pooling and then "
                             "Normalize are)",
                             type ? type : "without a type");
        }
        if (CHAIN[count].path && !has_text(module, "path", CHAIN[count].path)) {
            return error_set(error, "the path of %s must be \"%s\"", dot + 1, CHAIN[count].path);
        }
    }
    pooling->normalizes = count == COUNT_OF(CHAIN);
    return count >= 2 || error_set(error, "it must list a Transformer and a Pooling module");
}

/* Older files have a switch for each mode, and mean pooling if none is on. */
static bool name_mode(const cJSON *json, const char **name, struct error *error) {
    static const char SWITCH[] = "pooling_mode_";
    const cJSON *mode = json_get(json, "pooling_mode");
    int count = cJSON_IsArray(mode) ? cJSON_GetArraySize(mode) : 0;
    *name = "mean";
    for (const cJSON *item = mode ? NULL : json->child; item; item = item->next) {
        if (cJSON_IsTrue(item) && strncmp(item->string, SWITCH, strlen(SWITCH)) == 0) {
            *name = item->string + strlen(SWITCH);
            count++;
        }
    }
    if (mode) {
        *name = cJSON_GetStringValue(cJSON_IsArray(mode) ? mode->child : mode);
    }
    return (*name && count <= 1) || error_set(error, "there must be one pooling mode");
}

static bool read_mode(const cJSON *json, struct pooling *pooling, struct error *error) {
    const char *name;
    bool includes_prompt = true;
    if (!name_mode(json, &name, error) ||
        !json_bool(json_get(json, "include_prompt"), &includes_prompt, error)) {
        return false;
    }
    if (strcmp(name, "lasttoken") == 0) {
        pooling->mode = POOLING_LAST_TOKEN;
    } else if (strcmp(name, "mean") == 0 || strcmp(name, "mean_tokens") == 0) {
        pooling->mode = POOLING_MEAN;
        pooling->skips_prompt = !includes_prompt;
    } else {
        return error_set(error, "the pooling mode %s is not supported (lasttoken and mean are)",
                         name);
    }
    return true;
}

static bool read_prompts(const cJSON *json, struct pooling *pooling, struct error *error) {
    if (has_text(json, "model_type", "CrossEncoder")) {
        return error_set(error, "this is a reranker (CrossEncoder), which is not supported");
    }
    const char *name = NULL;
    if (!settings_check_word(json, "model_type", "SentenceTransformer", "SentenceTransformer",
                             error) ||
        !check_unset(json, "truncate_dim", error) ||
        !json_string(json_get(json, "default_prompt_name"), &name, error)) {
        return false;
    }
    const cJSON *prompts = json_get(json, "prompts");
    pooling->prompts = cJSON_IsObject(prompts) ? cJSON_Duplicate(prompts, true) : NULL;
    pooling->default_prompt = name ? json_get(pooling->prompts, name) : NULL;
    return !name || cJSON_IsString(pooling->default_prompt) ||
           error_set(error, "default_prompt_name is %s, which is not among the prompts", name);
}

/* Encoders that were made of decoders say so here, or bring code of their own. */
static bool check_causal(const cJSON *json, struct pooling *pooling, struct error *error) {
    (void)pooling;
    if (cJSON_IsFalse(json_get(json, "is_causal"))) {
        return error_set(error, "is_causal is false, and encoder models are not supported");
    }
    return !json_get(json_get(json, "auto_map"), "AutoModel") ||
           error_set(error, "auto_map names code of the model's own, which is never run");
}

/* A tokenizer without a limit states 1e30. */
static bool read_tokenizer(const cJSON *json, struct pooling *pooling, struct error *error) {
    (void)error;
    double length = cJSON_GetNumberValue(json_get(json, "model_max_length"));
    pooling->max_tokens = length >= 1 && length < INT_MAX ? (int)length : INT_MAX;
    pooling->truncates_left = has_text(json, "truncation_side", "left");
    return true;
}

/* These override the tokenizer's files and config.json, under an older and a newer name. */
static bool check_overrides(const cJSON *json, struct error *error) {
    static const char *const KEYS[] = {"tokenizer_args", "processor_kwargs", "config_args",
                                       "config_kwargs"};
    for (size_t i = 0; i < COUNT_OF(KEYS); i++) {
        const cJSON *object = json_get(json, KEYS[i]);
        for (const cJSON *item = cJSON_IsObject(object) ? object->child : NULL; item;
             item = item->next) {
            if (strcmp(item->string, "trust_remote_code") != 0 &&
                strcmp(item->string, "padding_side") != 0) {
                return error_set(error, "%s in %s is not supported", item->string, KEYS[i]);
            }
        }
    }
    return true;
}

/* Under a chat template, sentence-transformers ignores include_prompt. */
static bool read_messages(const cJSON *json, struct pooling *pooling, struct error *error) {
    static const char *const FORMATS[] = {"flat", "structured", NULL};
    const cJSON *message = json_get(json_get(json, "modality_config"), "message");
    if (!message) {
        return true;
    }
    int format = settings_read_word(message, "format", "auto", FORMATS, error);
    pooling->input = format == 0 ? POOLING_MESSAGES : POOLING_PARTS;
    pooling->skips_prompt = false;
    return format >= 0 || error_prefix(error, "modality_config.message");
}

static bool read_transformer(const cJSON *json, struct pooling *pooling, struct error *error) {
    return settings_check_word(json, "transformer_task", "feature-extraction", "feature-extraction",
                               error) &&
           read_messages(json, pooling, error) && check_unset(json, "do_lower_case", error) &&
           check_unset(json, "processing_kwargs", error) && check_overrides(json, error) &&
           check_unset(json, "tokenizer_name_or_path", error) &&
           check_unset(json, "query_expansion", error) &&
           check_unset(json, "query_length", error) &&
           check_unset(json, "document_length", error) &&
           json_int(json_get(json, "max_seq_length"), 1, INT_MAX, &pooling->max_tokens, error);
}

static cJSON *parse_modules(const char *path, struct error *error) {
    struct buffer text = {0};
    cJSON *json =
        file_read(path, MAX_MODULES_MIB, &text, error)
            ? json_parse(text.length > 0 ? text.data : "", text.length, MODULES_LIMITS, error)
            : NULL;
    buffer_free(&text);
    return json;
}

/* In this order, so that a reranker is called one, and max_seq_length outranks the tokenizer's. */
static const struct source {
    const char *name;
    bool is_optional;
    cJSON *(*parse)(const char *path, struct error *error);
    bool (*read)(const cJSON *json, struct pooling *pooling, struct error *error);
} SOURCES[] = {
    {FILE_SENTENCE_CONFIG, true, json_read_unnamed_file, read_prompts},
    {FILE_MODULES, false, parse_modules, read_modules},
    {FILE_POOLING_CONFIG, false, json_read_unnamed_file, read_mode},
    {FILE_CONFIG, false, json_read_unnamed_file, check_causal},
    {FILE_TOKENIZER_CONFIG, true, json_read_unnamed_file, read_tokenizer},
    {FILE_TRANSFORMER_CONFIG, true, json_read_unnamed_file, read_transformer},
};

bool pooling_read(const char *folder, struct pooling *pooling, struct error *error) {
    *pooling = (struct pooling){.max_tokens = INT_MAX};
    if (!folder_has(folder, FILE_MODULES)) {
        return true;
    }
    bool ok = true;
    for (const struct source *source = SOURCES; ok && source < SOURCES + COUNT_OF(SOURCES);
         source++) {
        if (source->is_optional && !folder_has(folder, source->name)) {
            continue;
        }
        char *path = memory_format("%s/%s", folder, source->name);
        cJSON *json = source->parse(path, error);
        ok = (json && source->read(json, pooling, error)) || error_prefix(error, "%s", path);
        cJSON_Delete(json);
        free(path);
    }
    return ok;
}

void pooling_free(struct pooling *pooling) {
    cJSON_Delete(pooling->prompts);
    *pooling = (struct pooling){0};
}
