/* What transformers keeps beside tokenizer.json: tokenizer_config.json and, in the legacy layout,
 * special_tokens_map.json and added_tokens.json. They name the special tokens, and may list added
 * tokens that tokenizer.json lacks. Any thread. */
#ifndef GANNET_TEXT_TOKENIZER_FILES_TOKENIZER_CONFIG_H
#define GANNET_TEXT_TOKENIZER_FILES_TOKENIZER_CONFIG_H

#include "base/json.h"

struct vocabulary;

/* Each is NULL if the folder lacks the file, or the layout leaves it unread. */
struct tokenizer_config {
    cJSON *settings;       /* tokenizer_config.json */
    cJSON *special_tokens; /* special_tokens_map.json */
    cJSON *added_tokens;   /* added_tokens.json */
    cJSON *model;          /* config.json */

    /* What the tokenizer's class implies, where one is used. */
    cJSON *class_defaults;      /* special tokens, for the roles that no file mentions */
    bool resets_special_tokens; /* it adds each of them again, without its flags */
};

/* Whether added_tokens.json counts: tokenizer_config.json has no "added_tokens_decoder". */
bool tokenizer_config_is_legacy(const char *folder);

/* The caller frees `config`, after a failure too. Messages start with the file's path. */
bool tokenizer_config_read(const char *folder, struct tokenizer_config *config,
                           struct error *error);
/* For chat templates: reads only the files that name special tokens, and adds to the object
 * `tokens` the text of each that has a role, such as "bos_token". Clients see the messages, so they
 * name no folder. */
bool tokenizer_config_read_named_tokens(const char *folder, struct tokenizer_config *config,
                                        cJSON *tokens, struct error *error);
/* Sets `class_defaults` to those of the transformers class whose name begins so, if it has any. */
void tokenizer_config_use_class(struct tokenizer_config *config, const char *name);
void tokenizer_config_free(struct tokenizer_config *config);

/* The "content" of the token that has a role such as "eos_token"; NULL if none has. */
const cJSON *tokenizer_config_token(const struct tokenizer_config *config, const char *role);

/* Extends the "added_tokens" of `root`, a tokenizer.json, as transformers' from_pretrained does. */
bool tokenizer_config_add_tokens(const struct tokenizer_config *config, cJSON *root,
                                 const struct vocabulary *vocabulary, struct error *error);

#endif
