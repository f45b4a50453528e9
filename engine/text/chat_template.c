#include "engine/text/chat_template.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "base/memory.h"
#include "engine/jinja/jinja.h"
#include "engine/model/folder.h"

#define FILE_TEMPLATE "chat_template.jinja"
#define FILE_TOKENIZER_CONFIG "tokenizer_config.json"

enum {
    MAX_FILE_BYTES = 1 << 20
};

static const char *const SPECIAL_TOKENS[] = {
    "bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token",
};

struct chat_template {
    cJSON *variables;    /* all but the messages */
    struct jinja *jinja; /* if NULL, `refusal` says why */
    struct error refusal;
};

static bool read_source(const char *path, struct buffer *source, struct error *error) {
    FILE *file = fopen(path, "rbe");
    if (file == NULL) {
        return error_set(error, "%s", strerror(errno));
    }
    char *bytes = memory_new(MAX_FILE_BYTES + 1, 1);
    buffer_append(source, bytes, fread(bytes, 1, MAX_FILE_BYTES + 1, file));
    bool ok = !ferror(file) || error_set(error, "%s", strerror(errno));
    free(bytes);
    fclose(file);
    return ok && (source->length <= MAX_FILE_BYTES ||
                  error_set(error, "the file is larger than %d bytes", MAX_FILE_BYTES));
}

static bool compile(struct chat_template *chat, const struct buffer *source, struct error *error) {
    if (source->length == 0) {
        return error_set(error, "the template is empty");
    }
    chat->jinja = jinja_compile(source->data, source->length, error);
    return chat->jinja != NULL;
}

static bool load_file(struct chat_template *chat, const char *path, struct error *error) {
    struct buffer source = {0};
    bool ok = read_source(path, &source, error) && compile(chat, &source, error);
    buffer_free(&source);
    return ok;
}

/* `entry` is a string, or a list of {name, template}. */
static const cJSON *find_default(const cJSON *entry) {
    if (!cJSON_IsArray(entry)) {
        return entry;
    }
    const cJSON *found = NULL;
    for (const cJSON *item = entry->child; item != NULL; item = item->next) {
        const char *name = cJSON_GetStringValue(json_get(item, "name"));
        if (name != NULL && strcmp(name, "default") == 0) {
            found = json_get(item, "template");
        }
    }
    return found;
}

static bool load_entry(struct chat_template *chat, const cJSON *entry, struct error *error) {
    const cJSON *text = find_default(entry);
    struct buffer source = {0};
    bool ok = (text != NULL || error_set(error, "no template is named \"default\"")) &&
              json_text(text, &source, error) && compile(chat, &source, error);
    buffer_free(&source);
    return ok || error_prefix(error, FILE_TOKENIZER_CONFIG);
}

/* Succeeds, and compiles nothing, if the model has no template. */
static bool load_template(struct chat_template *chat, const char *folder, const char *override_path,
                          const cJSON *config, struct error *error) {
    if (override_path != NULL) {
        return load_file(chat, override_path, error) ||
               error_prefix(error, "chat template %s", override_path);
    }
    if (folder_has(folder, FILE_TEMPLATE)) {
        char *path = memory_format("%s/" FILE_TEMPLATE, folder);
        bool ok = load_file(chat, path, error) || error_prefix(error, FILE_TEMPLATE);
        free(path);
        return ok;
    }
    const cJSON *entry = json_get(config, "chat_template");
    return entry == NULL || load_entry(chat, entry, error);
}

static bool read_special_tokens(cJSON *variables, const cJSON *config, struct error *error) {
    for (size_t i = 0; i < COUNT_OF(SPECIAL_TOKENS); i++) {
        const char *name = SPECIAL_TOKENS[i];
        const cJSON *token = json_get(config, name);
        if (token == NULL) {
            continue;
        }
        const char *text =
            cJSON_GetStringValue(cJSON_IsObject(token) ? json_get(token, "content") : token);
        if (text == NULL) {
            return error_set(error, "%s: %s must be a string, or an object whose content is one",
                             FILE_TOKENIZER_CONFIG, name);
        }
        REQUIRE(cJSON_AddStringToObject(variables, name, text) != NULL);
    }
    return true;
}

static bool load(struct chat_template *chat, const char *folder, const char *override_path,
                 struct error *error) {
    cJSON *config = NULL;
    if (folder_has(folder, FILE_TOKENIZER_CONFIG)) {
        char *path = memory_format("%s/" FILE_TOKENIZER_CONFIG, folder);
        config = json_read_file(path, error);
        free(path);
        if (config == NULL) {
            return false;
        }
    }
    bool ok = read_special_tokens(chat->variables, config, error) &&
              load_template(chat, folder, override_path, config, error);
    cJSON_Delete(config);
    return ok;
}

struct chat_template *chat_template_open(const char *folder, const char *override_path,
                                         struct error *error) {
    struct chat_template *chat = memory_new(1, sizeof(*chat));
    /* transformers passes tools and documents as None, which a template can tell from undefined. */
    chat->variables =
        cJSON_Parse("{\"add_generation_prompt\": true, \"tools\": null, \"documents\": null}");
    REQUIRE(chat->variables != NULL);
    if (load(chat, folder, override_path, error)) {
        error_set(&chat->refusal, "the model has no chat template: send a prompt in place of "
                                  "messages, or start the server with --chat-template FILE");
        return chat;
    }
    if (override_path != NULL) {
        chat_template_close(chat);
        return NULL;
    }
    error_set(&chat->refusal,
              "the model's chat template cannot be used, so messages are refused unless "
              "--chat-template replaces it: %s",
              error->message);
    log_warning("%s", chat->refusal.message);
    return chat;
}

void chat_template_close(struct chat_template *chat) {
    jinja_free(chat->jinja);
    cJSON_Delete(chat->variables);
    free(chat);
}

bool chat_template_render(const struct chat_template *chat, const cJSON *messages,
                          struct buffer *out, struct error *error) {
    if (chat->jinja == NULL) {
        *error = chat->refusal;
        return false;
    }
    cJSON *variables = cJSON_Duplicate(chat->variables, true);
    REQUIRE(
        cJSON_AddItemToObject(variables, "messages", cJSON_CreateArrayReference(messages->child)));
    bool ok = jinja_render(chat->jinja, variables, out, error);
    cJSON_Delete(variables);
    return ok || error_prefix(error, "chat template");
}
