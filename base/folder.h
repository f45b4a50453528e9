/* The names in a checkpoint's folder, shared by its readers and the download. Any thread. */
#ifndef GANNET_BASE_FOLDER_H
#define GANNET_BASE_FOLDER_H

#include <stdbool.h>

#define FILE_CONFIG "config.json"
#define FILE_GENERATION_CONFIG "generation_config.json"
#define FILE_WEIGHTS "model.safetensors"
#define FILE_WEIGHTS_INDEX "model.safetensors.index.json"
#define FILE_TOKENIZER "tokenizer.json"
#define FILE_TOKENIZER_CONFIG "tokenizer_config.json"
#define FILE_SPECIAL_TOKENS "special_tokens_map.json"
#define FILE_CHAT_TEMPLATE "chat_template.jinja"

/* Follows links, so one whose target is gone does not count. */
bool folder_has(const char *folder, const char *name);

#endif
