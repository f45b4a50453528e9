/* A model's chat template with the special tokens that it may name: messages to the text that
 * transformers' apply_chat_template gives. Read-only once open, so any thread may render. */
#ifndef GANNET_ENGINE_TEXT_CHAT_TEMPLATE_H
#define GANNET_ENGINE_TEXT_CHAT_TEMPLATE_H

#include "base/json.h"

struct chat_template;

/* Takes the file at `override_path`, or else the folder's chat_template.jinja, or else the
 * `chat_template` of its tokenizer_config.json. Fails only if there is an override: a model whose
 * own template is missing or broken can still complete text, so each render says what is wrong. */
struct chat_template *chat_template_open(const char *folder, const char *override_path,
                                         struct error *error);
void chat_template_close(struct chat_template *chat);

/* Appends the prompt for the assistant's next turn. `messages` is an array. The text spells its own
 * special tokens, so the tokenizer must add none. */
bool chat_template_render(const struct chat_template *chat, const cJSON *messages,
                          struct buffer *out, struct error *error);

#endif
