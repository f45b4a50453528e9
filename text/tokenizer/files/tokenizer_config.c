#include "text/tokenizer/files/tokenizer_config.h"

#include <limits.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>

#include "base/folder.h"
#include "base/memory.h"
#include "text/tokenizer/vocabulary.h"

#define DECODER_KEY "added_tokens_decoder"
#define END_OF_TEXT "<|endoftext|>"

/* In the order in which transformers adds them. */
static const char *const ROLES[] = {
    "bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token",
};

/* What transformers' tokenizer classes supply where the files are silent, in the order above. A
 * class's name may go on with "Fast". */
static const struct {
    const char *name;
    const char *tokens[COUNT_OF(ROLES)];
} CLASS_DEFAULTS[] = {
    {"GPT2Tokenizer", {END_OF_TEXT, END_OF_TEXT, END_OF_TEXT}},
    {"GPTNeoXTokenizer", {END_OF_TEXT, END_OF_TEXT, END_OF_TEXT, NULL, "<|padding|>"}},
    {"Qwen2Tokenizer", {NULL, END_OF_TEXT, END_OF_TEXT, NULL, END_OF_TEXT}},
    {"Qwen3_5Tokenizer", {NULL, END_OF_TEXT, END_OF_TEXT, NULL, END_OF_TEXT}},
    {"LlamaTokenizer", {"<s>", "</s>", "<unk>"}},
    {"CodeLlamaTokenizer", {"<s>", "</s>", "<unk>"}},
    {"GemmaTokenizer", {"<bos>", "<eos>", "<unk>", NULL, "<pad>", NULL, "<mask>"}},
};

static bool read_optional(const char *folder, const char *name, bool shows_folder, cJSON **out,
                          struct error *error) {
    if (!folder_has(folder, name)) {
        return true;
    }
    char *path = memory_format("%s/%s", folder, name);
    *out = json_read_unnamed_file(path, error);
    bool ok = *out != NULL || error_prefix(error, "%s", shows_folder ? path : name);
    free(path);
    return ok;
}

/* transformers reads the older file only beside a config from before added_tokens_decoder. */
static bool read_settings(const char *folder, bool shows_folder, struct tokenizer_config *config,
                          struct error *error) {
    *config = (struct tokenizer_config){0};
    return read_optional(folder, FILE_TOKENIZER_CONFIG, shows_folder, &config->settings, error) &&
           (json_get(config->settings, DECODER_KEY) ||
            read_optional(folder, FILE_SPECIAL_TOKENS, shows_folder, &config->special_tokens,
                          error));
}

bool tokenizer_config_is_legacy(const char *folder) {
    cJSON *settings = NULL;
    struct error ignored; /* opening the tokenizer reports it */
    read_optional(folder, FILE_TOKENIZER_CONFIG, true, &settings, &ignored);
    bool is_legacy = !json_get(settings, DECODER_KEY);
    cJSON_Delete(settings);
    return is_legacy;
}

bool tokenizer_config_read(const char *folder, struct tokenizer_config *config,
                           struct error *error) {
    return read_settings(folder, true, config, error) &&
           read_optional(folder, FILE_CONFIG, true, &config->model, error) &&
           (json_get(config->settings, DECODER_KEY) ||
            read_optional(folder, FILE_ADDED_TOKENS, true, &config->added_tokens, error));
}

void tokenizer_config_use_class(struct tokenizer_config *config, const char *name) {
    for (size_t i = 0; name != NULL && i < COUNT_OF(CLASS_DEFAULTS); i++) {
        if (strncmp(name, CLASS_DEFAULTS[i].name, strlen(CLASS_DEFAULTS[i].name)) != 0) {
            continue;
        }
        config->class_defaults = cJSON_CreateObject();
        for (size_t j = 0; j < COUNT_OF(ROLES); j++) {
            const char *text = CLASS_DEFAULTS[i].tokens[j];
            REQUIRE(text == NULL ||
                    cJSON_AddStringToObject(config->class_defaults, ROLES[j], text));
        }
    }
}

void tokenizer_config_free(struct tokenizer_config *config) {
    cJSON_Delete(config->settings);
    cJSON_Delete(config->special_tokens);
    cJSON_Delete(config->added_tokens);
    cJSON_Delete(config->model);
    cJSON_Delete(config->class_defaults);
}

/* A token is a string, or an object with "content" and flags. NULL for anything else, such as the
 * boolean "add_bos_token". */
static const cJSON *content_of(const cJSON *token) {
    const cJSON *content = cJSON_IsObject(token) ? json_get(token, "content") : token;
    return cJSON_IsString(content) && content->valuestring[0] ? content : NULL;
}

/* The first file that mentions the key decides, even with a null. */
static const cJSON *find_setting(const struct tokenizer_config *config, const char *key) {
    const cJSON *sources[] = {config->special_tokens, config->settings, config->class_defaults};
    for (size_t i = 0; i < COUNT_OF(sources); i++) {
        if (cJSON_GetObjectItemCaseSensitive(sources[i], key)) {
            return json_get(sources[i], key);
        }
    }
    return NULL;
}

const cJSON *tokenizer_config_token(const struct tokenizer_config *config, const char *role) {
    return content_of(find_setting(config, role));
}

bool tokenizer_config_read_named_tokens(const char *folder, struct tokenizer_config *config,
                                        cJSON *tokens, struct error *error) {
    if (!read_settings(folder, false, config, error)) {
        return false;
    }
    tokenizer_config_use_class(config,
                               cJSON_GetStringValue(json_get(config->settings, "tokenizer_class")));
    for (size_t i = 0; i < COUNT_OF(ROLES); i++) {
        const cJSON *token = find_setting(config, ROLES[i]);
        const char *text =
            cJSON_GetStringValue(cJSON_IsObject(token) ? json_get(token, "content") : token);
        if (token != NULL && text == NULL) {
            bool is_in_map = token == json_get(config->special_tokens, ROLES[i]);
            return error_set(error, "%s: %s must be a string, or an object whose content is one",
                             is_in_map ? FILE_SPECIAL_TOKENS : FILE_TOKENIZER_CONFIG, ROLES[i]);
        }
        REQUIRE(text == NULL || cJSON_AddStringToObject(tokens, ROLES[i], text) != NULL);
    }
    return true;
}

/* The "added_tokens" array while it is being extended. */
struct token_list {
    cJSON *array;
    void *by_content; /* a tsearch tree of the array's items */
    const struct vocabulary *vocabulary;
    size_t n_ids; /* of the vocabulary and the array together */
};

static int compare_contents(const void *left, const void *right) {
    return strcmp(content_of(left)->valuestring, content_of(right)->valuestring);
}

static cJSON *find_listed(const struct token_list *list, const cJSON *token) {
    cJSON **found = (cJSON **)tfind(token, &list->by_content, compare_contents);
    return found ? *found : NULL;
}

static bool is_in_vocabulary(const struct token_list *list, const cJSON *token) {
    struct buffer text = {0};
    struct error ignored;
    REQUIRE(json_text(content_of(token), &text, &ignored));
    bool is_found = vocabulary_find(list->vocabulary, text.data, text.length) != NO_TOKEN;
    buffer_free(&text);
    return is_found;
}

static void index_item(struct token_list *list, const cJSON *item) {
    REQUIRE(tsearch(item, &list->by_content, compare_contents));
    list->n_ids += !is_in_vocabulary(list, item);
}

static void set_flag(cJSON *item, const char *name, bool value) {
    cJSON_DeleteItemFromObjectCaseSensitive(item, name);
    REQUIRE(cJSON_AddBoolToObject(item, name, value));
}

/* Appends the token unless it is listed, and gives the item the token's flags. An item that was
 * special stays so. */
static void put_token(struct token_list *list, const cJSON *token, bool is_special) {
    static const char *const flags[] = {"single_word", "lstrip", "rstrip"};
    cJSON *item = find_listed(list, token);
    if (!item) {
        item = cJSON_CreateObject();
        REQUIRE(cJSON_AddStringToObject(item, "content", content_of(token)->valuestring));
        cJSON_AddItemToArray(list->array, item);
        index_item(list, item);
    }
    for (size_t i = 0; i < COUNT_OF(flags); i++) {
        set_flag(item, flags[i], cJSON_IsTrue(json_get(token, flags[i])));
    }
    const cJSON *normalized = json_get(token, "normalized");
    set_flag(item, "normalized", normalized ? cJSON_IsTrue(normalized) : !is_special);
    set_flag(item, "special", is_special || cJSON_IsTrue(json_get(item, "special")));
}

/* Borrowed tokens, with the ids that a file states for them. */
struct stated_tokens {
    struct stated_token {
        long id;
        const cJSON *token;
    } * items;
    size_t count;
    size_t capacity;
};

static void add_stated(struct stated_tokens *tokens, long id, const cJSON *token) {
    if (content_of(token)) {
        tokens->items =
            memory_grow(tokens->items, &tokens->capacity, tokens->count + 1, sizeof *tokens->items);
        tokens->items[tokens->count++] = (struct stated_token){id, token};
    }
}

static int compare_ids(const void *left, const void *right) {
    long left_id = ((const struct stated_token *)left)->id;
    long right_id = ((const struct stated_token *)right)->id;
    return (left_id > right_id) - (left_id < right_id);
}

static bool is_role(const char *key) {
    for (size_t i = 0; i < COUNT_OF(ROLES); i++) {
        if (strcmp(key, ROLES[i]) == 0) {
            return true;
        }
    }
    return false;
}

/* The tokens that have a role: a standard one, or a model's own, such as "image_token". */
static struct stated_tokens list_named_tokens(const struct tokenizer_config *config) {
    struct stated_tokens tokens = {0};
    for (size_t i = 0; i < COUNT_OF(ROLES); i++) {
        add_stated(&tokens, 0, find_setting(config, ROLES[i]));
    }
    for (const cJSON *item = config->settings ? config->settings->child : NULL; item;
         item = item->next) {
        const char *suffix = strrchr(item->string, '_');
        if (suffix && strcmp(suffix, "_token") == 0 && !is_role(item->string)) {
            add_stated(&tokens, 0, item);
        }
    }
    return tokens;
}

/* NULL if the file has none. */
static const cJSON *find_extras(const cJSON *file) {
    const cJSON *extras = json_get(file, "extra_special_tokens");
    return extras && extras->child ? extras : json_get(file, "additional_special_tokens");
}

static void add_extras(struct stated_tokens *tokens, const cJSON *extras) {
    for (const cJSON *item = extras ? extras->child : NULL; item; item = item->next) {
        add_stated(tokens, 0, item);
    }
}

static bool read_decoder(const cJSON *decoder, struct stated_tokens *tokens, struct error *error) {
    if (!cJSON_IsObject(decoder)) {
        return error_set(error, FILE_TOKENIZER_CONFIG ": " DECODER_KEY " must be an object");
    }
    for (const cJSON *item = decoder->child; item; item = item->next) {
        char *end = NULL;
        long id = strtol(item->string, &end, 10);
        if (end == item->string || *end || !cJSON_IsObject(item) || !content_of(item)) {
            return error_set(error,
                             FILE_TOKENIZER_CONFIG ": " DECODER_KEY
                                                   ": \"%s\" must be an id whose token has content",
                             item->string);
        }
        add_stated(tokens, id, item);
    }
    return true;
}

/* The file maps contents to ids. `contents` is an array that gets a string for each key. Its tokens
 * have no flags, so those that tokenizer.json lists are left out. */
static bool read_legacy(const cJSON *file, const struct token_list *list, cJSON *contents,
                        struct stated_tokens *tokens, struct error *error) {
    for (const cJSON *item = file ? file->child : NULL; item; item = item->next) {
        int id = 0;
        if (!json_int(item, 0, VOCABULARY_MAX_ID, &id, error)) {
            return error_prefix(error, FILE_ADDED_TOKENS);
        }
        cJSON *content = cJSON_CreateString(item->string);
        REQUIRE(cJSON_AddItemToArray(contents, content));
        if (content_of(content) && !find_listed(list, content)) {
            add_stated(tokens, id, content);
        }
    }
    return true;
}

static bool is_among(const struct stated_tokens *tokens, const cJSON *token) {
    for (size_t i = 0; i < tokens->count; i++) {
        if (compare_contents(tokens->items[i].token, token) == 0) {
            return true;
        }
    }
    return false;
}

/* Stated ids only order the tokens: as in transformers, a new one takes the next free id. */
static bool add_listed_tokens(const struct tokenizer_config *config, struct token_list *list,
                              struct error *error) {
    const cJSON *decoder = json_get(config->settings, DECODER_KEY);
    cJSON *contents = cJSON_CreateArray();
    struct stated_tokens tokens = {0};
    bool ok = decoder ? read_decoder(decoder, &tokens, error)
                      : read_legacy(config->added_tokens, list, contents, &tokens, error);
    if (ok && tokens.count > 0) {
        qsort(tokens.items, tokens.count, sizeof *tokens.items, compare_ids);
    }
    struct stated_tokens specials = list_named_tokens(config);
    if (!decoder) {
        add_extras(&specials, find_extras(config->settings));
    }
    for (size_t i = 0; ok && i < tokens.count; i++) {
        const cJSON *token = tokens.items[i].token;
        bool is_special = cJSON_IsTrue(json_get(token, "special"));
        put_token(list, token,
                  is_special || (!find_listed(list, token) && is_among(&specials, token)));
    }
    free(specials.items);
    free(tokens.items);
    cJSON_Delete(contents);
    return ok;
}

/* transformers gives an id to a special token that no file lists, often a "pad_token". Where the
 * model has no embedding for that id, the token stays text here. */
static void add_special_tokens(const struct tokenizer_config *config, struct token_list *list) {
    const cJSON *text_config = json_get(config->model, "text_config");
    int n_embeddings = INT_MAX;
    struct error ignored; /* the model's reader reports it */
    json_int(json_get(text_config ? text_config : config->model, "vocab_size"), 0, INT_MAX,
             &n_embeddings, &ignored);
    struct stated_tokens specials = list_named_tokens(config);
    size_t n_named = specials.count;
    const cJSON *extras = find_extras(config->settings);
    add_extras(&specials, extras ? extras : find_extras(config->special_tokens));
    for (size_t i = 0; i < specials.count; i++) {
        const cJSON *token = specials.items[i].token;
        cJSON *item = find_listed(list, token);
        if (!item && (list->n_ids < (size_t)n_embeddings || is_in_vocabulary(list, token))) {
            put_token(list, token, true);
        } else if (item && i < n_named && !json_get(config->settings, DECODER_KEY)) {
            set_flag(item, "special", true);
        }
        if (config->resets_special_tokens && find_listed(list, token)) {
            put_token(list, content_of(token), true);
        }
    }
    free(specials.items);
}

static void keep_item(void *item) {
    (void)item;
}

bool tokenizer_config_add_tokens(const struct tokenizer_config *config, cJSON *root,
                                 const struct vocabulary *vocabulary, struct error *error) {
    if (!json_get(root, "added_tokens")) {
        REQUIRE(cJSON_AddArrayToObject(root, "added_tokens"));
    }
    struct token_list list = {
        .array = (cJSON *)json_get(root, "added_tokens"),
        .vocabulary = vocabulary,
        .n_ids = vocabulary->n_entries,
    };
    if (!cJSON_IsArray(list.array)) {
        return true; /* added_tokens_read refuses it */
    }
    for (const cJSON *item = list.array->child; item; item = item->next) {
        if (cJSON_IsObject(item) && content_of(item)) {
            index_item(&list, item);
        }
    }
    bool ok = add_listed_tokens(config, &list, error);
    if (ok) {
        add_special_tokens(config, &list);
    }
    tdestroy(list.by_content, keep_item);
    return ok;
}
