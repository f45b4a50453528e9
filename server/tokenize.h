/* The routes that lend the tokenizer to a client. Each appends its reply. Any thread. */
#ifndef GANNET_SERVER_TOKENIZE_H
#define GANNET_SERVER_TOKENIZE_H

#include "base/json.h"
#include "server/served_model.h"

/* `inputs` is answered as TGI does, and `prompt` as vLLM does. */
bool tokenize_encode(const cJSON *body, const struct served_model *model, struct buffer *out,
                     struct error *error);
bool tokenize_decode(const cJSON *body, const struct served_model *model, struct buffer *out,
                     struct error *error);
void tokenize_write_info(const struct served_model *model, struct buffer *out);

#endif
