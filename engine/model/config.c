#include "engine/model/config.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "base/folder.h"
#include "base/memory.h"

enum {
    /* Far above any real model, and low enough that sums and products of sizes fit an int. */
    MAX_WIDTH = 1 << 20,
    MAX_VOCABULARY = 1 << 22,
    MAX_HEADS = 1024,
    MAX_HEAD_SIZE = ROPE_MAX_HEAD_SIZE,

    DEFAULT_WINDOW = 4096,
    DEFAULT_FULL_BLOCKS = 28,
    DEFAULT_MLP_RATIO = 4,
};

/* Switches of which the ops implement only the usual position. */
static const struct {
    const char *key;
    bool supported;
} FIXED_SWITCHES[] = {
    {"scale_attn_weights", true},
    {"scale_attn_by_inverse_layer_idx", false},
    {"add_cross_attention", false},
    {"rope_interleaved", false},
};

/* For the few keys whose `null` means something else than their absence. */
static bool is_null(const cJSON *json, const char *key) {
    return cJSON_IsNull(cJSON_GetObjectItemCaseSensitive(json, key));
}

static bool read_family(const cJSON *json, struct model_config *config, struct error *error) {
    const char *model_type = NULL;
    if (!json_string(json_get(json, "model_type"), &model_type, error)) {
        return false;
    }
    if (!model_type) {
        error_set(error, "model_type is missing");
        return false;
    }
    config->family = family_find(model_type, error);
    return config->family != NULL;
}

static bool check_task(const cJSON *json, struct error *error) {
    const char *name = cJSON_GetStringValue(cJSON_GetArrayItem(json_get(json, "architectures"), 0));
    if (name && strstr(name, "For") && !strstr(name, "ForCausalLM")) {
        return error_set(error, "the architecture %s does not generate text", name);
    }
    return true;
}

static bool read_quantization(const cJSON *json, struct model_config *config, struct error *error) {
    if (!quantization_read(json, &config->quantization, error)) {
        return false;
    }
    return !config->quantization.is_fp8 || !config->family->layout->is_transposed ||
           error_set(error,
                     "quantization_config is not supported for %s; give --quantize fp8 a "
                     "plain checkpoint",
                     config->family->model_type);
}

static bool check_switches(const cJSON *json, struct error *error) {
    for (size_t i = 0; i < COUNT_OF(FIXED_SWITCHES); i++) {
        bool value = FIXED_SWITCHES[i].supported;
        if (!json_bool(json_get(json, FIXED_SWITCHES[i].key), &value, error)) {
            return false;
        }
        if (value != FIXED_SWITCHES[i].supported) {
            return error_set(error, "%s: %s is not supported", FIXED_SWITCHES[i].key,
                             value ? "true" : "false");
        }
    }
    return true;
}

static bool check_activation(const cJSON *json, const struct layout *layout, struct error *error) {
    const char *name = layout->activation_names[0];
    if (!json_string(json_get(json, layout->settings.activation), &name, error)) {
        return false;
    }
    for (const char *const *known = layout->activation_names; *known; known++) {
        if (strcmp(name, *known) == 0) {
            return true;
        }
    }
    return error_set(error, "%s \"%s\" is not supported (%s is)", layout->settings.activation, name,
                     layout->activation_names[0]);
}

static bool read_size(const cJSON *json, const char *key, int fallback, int max, int *out,
                      struct error *error) {
    *out = fallback;
    return json_int(json_get(json, key), 1, max, out, error);
}

static bool read_heads(const cJSON *json, struct model_config *config, struct error *error) {
    const struct heads *defaults = &config->family->defaults.heads;
    struct heads *heads = &config->heads;
    const char *key = config->family->layout->settings.n_heads;
    if (!read_size(json, key, defaults->n_query, MAX_HEADS, &heads->n_query, error)) {
        return false;
    }
    bool has_own_kv = defaults->n_kv > 0 && !is_null(json, "num_key_value_heads");
    int n_kv = has_own_kv ? defaults->n_kv : heads->n_query;
    int size = defaults->size > 0 ? defaults->size : config->hidden / heads->n_query;
    if (!read_size(json, "num_key_value_heads", n_kv, MAX_HEADS, &heads->n_kv, error) ||
        !read_size(json, "head_dim", size, MAX_HEAD_SIZE, &heads->size, error)) {
        return false;
    }
    if (heads->n_query % heads->n_kv != 0) {
        return error_set(error, "%s (%d) is not a multiple of num_key_value_heads (%d)", key,
                         heads->n_query, heads->n_kv);
    }
    if (heads->size < 1 || heads->size > MAX_HEAD_SIZE) {
        return error_set(error, "the head size is %d; it must be from 1 to %d", heads->size,
                         MAX_HEAD_SIZE);
    }
    return true;
}

static bool read_sizes(const cJSON *json, struct model_config *config, struct error *error) {
    const struct setting_names *keys = &config->family->layout->settings;
    const struct family_defaults *defaults = &config->family->defaults;
    if (!read_size(json, keys->hidden, defaults->hidden, MAX_WIDTH, &config->hidden, error)) {
        return false;
    }
    int intermediate =
        defaults->intermediate > 0 ? defaults->intermediate : DEFAULT_MLP_RATIO * config->hidden;
    return read_size(json, keys->intermediate, intermediate, MAX_WIDTH, &config->intermediate,
                     error) &&
           read_size(json, keys->n_blocks, defaults->n_blocks, MODEL_MAX_BLOCKS, &config->n_blocks,
                     error) &&
           read_size(json, "vocab_size", defaults->vocabulary, MAX_VOCABULARY, &config->vocabulary,
                     error) &&
           read_size(json, keys->max_positions, defaults->max_positions, ROPE_MAX_CONTEXT,
                     &config->max_context, error) &&
           read_heads(json, config, error);
}

static bool read_presence(const cJSON *json, const char *key, enum presence rule, bool *out,
                          struct error *error) {
    *out = rule == PRESENT_ALWAYS;
    return rule != PRESENT_IF_SET || json_bool(json_get(json, key), out, error);
}

static bool read_features(const cJSON *json, struct model_config *config, struct error *error) {
    const struct family *family = config->family;
    double epsilon = family->defaults.epsilon;
    if (!json_double(json_get(json, family->layout->settings.epsilon), 0, 1, &epsilon, error)) {
        return false;
    }
    config->epsilon = (float)epsilon;
    config->is_tied = family->defaults.is_tied;
    return json_bool(json_get(json, "tie_word_embeddings"), &config->is_tied, error) &&
           read_presence(json, "attention_bias", family->qkv_bias, &config->has_qkv_bias, error) &&
           read_presence(json, "attention_bias", family->attention_out_bias,
                         &config->has_attention_out_bias, error) &&
           read_presence(json, "mlp_bias", family->mlp_bias, &config->has_mlp_bias, error);
}

static bool read_rope(const cJSON *json, struct model_config *config, struct error *error) {
    config->has_rope = !config->family->layout->tensors.position_embedding;
    if (!config->has_rope) {
        return true;
    }
    if (!rope_read(json, config->heads.size, config->max_context, &config->rope, error)) {
        return false;
    }
    config->max_context = config->rope.max_context;
    return true;
}

static bool read_layer_types(const cJSON *types, int window, struct model_config *config,
                             struct error *error) {
    if (!cJSON_IsArray(types) || cJSON_GetArraySize(types) != config->n_blocks) {
        return error_set(error, "layer_types must list %d layers", config->n_blocks);
    }
    int block = 0;
    for (const cJSON *type = types->child; type; type = type->next) {
        const char *name = cJSON_IsString(type) ? type->valuestring : "(not a string)";
        bool slides = strcmp(name, "sliding_attention") == 0;
        if (!slides && strcmp(name, "full_attention") != 0) {
            return error_set(error, "layer_types: %s is not supported", name);
        }
        if (slides && window == 0) {
            return error_set(error, "layer_types has sliding_attention, but no window is in use");
        }
        config->windows[block++] = slides ? window : 0;
    }
    return true;
}

static bool read_windows(const cJSON *json, struct model_config *config, struct error *error) {
    enum window_rule rule = config->family->window_rule;
    if (rule == WINDOW_NEVER) {
        return true;
    }
    bool slides = rule == WINDOW_EVERY_BLOCK;
    int n_full = slides ? 0 : DEFAULT_FULL_BLOCKS;
    if (rule == WINDOW_BY_BLOCK &&
        (!json_bool(json_get(json, "use_sliding_window"), &slides, error) ||
         !json_int(json_get(json, "max_window_layers"), 0, INT_MAX, &n_full, error))) {
        return false;
    }
    int window = 0;
    if (slides && !is_null(json, "sliding_window") &&
        !read_size(json, "sliding_window", DEFAULT_WINDOW, INT_MAX, &window, error)) {
        return false;
    }
    const cJSON *types = json_get(json, "layer_types");
    if (types) {
        return read_layer_types(types, window, config, error);
    }
    for (int block = n_full; block < config->n_blocks; block++) {
        config->windows[block] = window;
    }
    return true;
}

/* An id outside the vocabulary is never generated, so leaving it out changes nothing. */
static bool add_eos(int token, struct model_config *config, struct error *error) {
    if (token < 0 || token >= config->vocabulary) {
        return true;
    }
    for (int i = 0; i < config->n_eos_tokens; i++) {
        if (config->eos_tokens[i] == token) {
            return true;
        }
    }
    if (config->n_eos_tokens == MODEL_MAX_EOS_TOKENS) {
        return error_set(error, "eos_token_id has more than %d ids", MODEL_MAX_EOS_TOKENS);
    }
    config->eos_tokens[config->n_eos_tokens++] = token;
    return true;
}

/* Ids that the file gives replace those read so far. */
static bool read_eos(const cJSON *json, struct model_config *config, struct error *error) {
    const cJSON *ids = json_get(json, "eos_token_id");
    if (!ids) {
        return true;
    }
    config->n_eos_tokens = 0;
    bool is_list = cJSON_IsArray(ids);
    for (const cJSON *id = is_list ? ids->child : ids; id; id = is_list ? id->next : NULL) {
        int token = NO_TOKEN;
        if (!json_int(id, INT_MIN, INT_MAX, &token, error)) {
            return error_set(error, "eos_token_id must be an integer or a list of integers");
        }
        if (!add_eos(token, config, error)) {
            return false;
        }
    }
    return true;
}

static bool read_model(const cJSON *json, struct model_config *config, struct error *error) {
    return read_family(json, config, error) && check_task(json, error) &&
           read_quantization(json, config, error) && check_switches(json, error) &&
           check_activation(json, config->family->layout, error) &&
           read_sizes(json, config, error) && read_features(json, config, error) &&
           read_rope(json, config, error) && read_windows(json, config, error) &&
           (is_null(json, "eos_token_id") ||
            add_eos(config->family->defaults.eos_token, config, error)) &&
           read_eos(json, config, error);
}

static bool read_file(const char *folder, const char *name,
                      bool (*read)(const cJSON *, struct model_config *, struct error *),
                      struct model_config *config, struct error *error) {
    char *path = memory_format("%s/%s", folder, name);
    cJSON *json = json_read_file(path, error);
    bool ok = json && (read(json, config, error) || error_prefix(error, "%s", path));
    cJSON_Delete(json);
    free(path);
    return ok;
}

bool model_config_read(const char *folder, struct model_config *config, struct error *error) {
    *config = (struct model_config){0};
    return read_file(folder, FILE_CONFIG, read_model, config, error) &&
           (!folder_has(folder, FILE_GENERATION_CONFIG) ||
            read_file(folder, FILE_GENERATION_CONFIG, read_eos, config, error));
}
