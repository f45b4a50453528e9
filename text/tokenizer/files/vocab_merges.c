#include "text/tokenizer/files/vocab_merges.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/folder.h"
#include "base/memory.h"
#include "text/unicode/characters.h"

enum {
    MAX_MERGES_MIB = 32
};

static const struct tokenizer_class {
    const char *stem; /* transformers adds "Tokenizer" or "TokenizerFast" to it */
    bool has_nfc;
    const char *pattern; /* NULL for ByteLevel's own */
    bool resets_special_tokens;
} CLASSES[] = {
    {
        .stem = "GPT2",
    },
    {
        .stem = "Qwen2",
        .has_nfc = true,
        .pattern = "(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\r\\n\\p{L}\\p{N}]?\\p{L}+|\\p{N}|"
                   " ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+",
        .resets_special_tokens = true,
    },
};

/* Where no file states a class, it is the one named after the model's type. */
static const struct tokenizer_class *find_class(const struct tokenizer_config *config,
                                                struct error *error) {
    const cJSON *stated = json_get(config->settings, "tokenizer_class");
    const char *name = NULL;
    const char *model_type = "";
    if (!json_string(stated ? stated : json_get(config->model, "tokenizer_class"), &name, error) ||
        !json_string(json_get(config->model, "model_type"), &model_type, error)) {
        return NULL;
    }
    for (size_t i = 0; i < COUNT_OF(CLASSES); i++) {
        const char *stem = CLASSES[i].stem;
        const char *rest =
            name && strncmp(name, stem, strlen(stem)) == 0 ? name + strlen(stem) : "";
        if (strcmp(rest, "Tokenizer") == 0 || strcmp(rest, "TokenizerFast") == 0 ||
            (!name && strcasecmp(model_type, stem) == 0)) {
            return &CLASSES[i];
        }
    }
    error_set(error,
              "without " FILE_TOKENIZER ", \"tokenizer_class\" must be GPT2Tokenizer or "
              "Qwen2Tokenizer, and is %s; transformers' save_pretrained writes that file",
              name ? name : "missing");
    return NULL;
}

static cJSON *parse_own(const char *text) {
    cJSON *tree = cJSON_Parse(text);
    REQUIRE(tree);
    return tree;
}

static cJSON *build_pipeline(const struct tokenizer_class *class, bool add_prefix_space) {
    struct buffer text = {0};
    buffer_format(&text, "{\"normalizer\":%s,", class->has_nfc ? "{\"type\":\"NFC\"}" : "null");
    buffer_append_text(&text, "\"pre_tokenizer\":{\"type\":\"Sequence\",\"pretokenizers\":[");
    if (class->pattern) {
        buffer_append_text(&text,
                           "{\"type\":\"Split\",\"behavior\":\"Isolated\",\"pattern\":{\"Regex\":");
        json_write_string(&text, class->pattern, strlen(class->pattern));
        buffer_append_text(&text, "}},");
    }
    buffer_format(&text, "{\"type\":\"ByteLevel\",\"add_prefix_space\":%s,\"use_regex\":%s}]},",
                  add_prefix_space ? "true" : "false", class->pattern ? "false" : "true");
    buffer_append_text(&text, "\"decoder\":{\"type\":\"ByteLevel\"}}");
    cJSON *root = parse_own(text.data);
    buffer_free(&text);
    return root;
}

/* One merge a line, as two tokens with a space between them. A byte-level token holds no blank. */
static bool parse_merges(char *text, size_t n_bytes, cJSON *merges, struct error *error) {
    static const char bom[] = "\xEF\xBB\xBF";
    static const char header[] = "#version";
    if (n_bytes == 0) {
        return error_set(error, "the file is empty");
    }
    if (strlen(text) < n_bytes || characters_valid_length(text, n_bytes) < n_bytes) {
        return error_set(error, "the file must be UTF-8 text");
    }
    char *rest = strncmp(text, bom, strlen(bom)) == 0 ? text + strlen(bom) : text;
    for (size_t number = 1; *rest; number++) {
        char *line = rest;
        size_t length = strcspn(line, "\r\n");
        rest += length + (line[length] != '\0') + (strncmp(line + length, "\r\n", 2) == 0);
        line[length] = '\0';
        char *state = NULL;
        const char *pair[2] = {strtok_r(line, " \t", &state), NULL};
        if (!pair[0] || strncmp(pair[0], header, strlen(header)) == 0) {
            continue;
        }
        pair[1] = strtok_r(NULL, " \t", &state);
        if (!pair[1] || strtok_r(NULL, " \t", &state)) {
            return error_set(error, "line %zu must be two tokens with a space between them",
                             number);
        }
        REQUIRE(cJSON_AddItemToArray(merges, cJSON_CreateStringArray(pair, 2)));
    }
    return true;
}

static bool read_merges(const char *folder, cJSON *model, struct error *error) {
    char *path = memory_format("%s/" FILE_MERGES, folder);
    struct buffer text = {0};
    cJSON *merges = cJSON_AddArrayToObject(model, "merges");
    bool ok = (file_read(path, MAX_MERGES_MIB, &text, error) &&
               parse_merges(text.data, text.length, merges, error)) ||
              error_prefix(error, "%s", path);
    buffer_free(&text);
    free(path);
    return ok;
}

static bool read_vocabulary(const char *folder, cJSON *model, struct error *error) {
    char *path = memory_format("%s/" FILE_VOCABULARY, folder);
    cJSON *vocabulary = json_read_file(path, error);
    free(path);
    return vocabulary && cJSON_AddItemToObject(model, "vocab", vocabulary);
}

cJSON *vocab_merges_convert(const char *folder, struct tokenizer_config *config,
                            struct error *error) {
    bool add_prefix_space = false;
    const struct tokenizer_class *class = find_class(config, error);
    if (!class ||
        !json_bool(json_get(config->settings, "add_prefix_space"), &add_prefix_space, error)) {
        error_prefix(error, "%s/" FILE_TOKENIZER_CONFIG, folder);
        return NULL;
    }
    char *name = memory_format("%sTokenizer", class->stem);
    tokenizer_config_use_class(config, name);
    free(name);
    config->resets_special_tokens = class->resets_special_tokens;
    cJSON *root = build_pipeline(class, add_prefix_space);
    cJSON *model = cJSON_AddObjectToObject(root, "model");
    if (!read_vocabulary(folder, model, error) || !read_merges(folder, model, error)) {
        cJSON_Delete(root);
        return NULL;
    }
    return root;
}
