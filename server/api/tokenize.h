/* The routes that lend the tokenizer to a client. Each appends its reply. Any thread. */
#ifndef GANNET_SERVER_API_TOKENIZE_H
#define GANNET_SERVER_API_TOKENIZE_H

#include "server/api/dialect.h"

/* Whether encoding the body runs the chat template or writes a long reply. */
bool tokenize_is_slow(const cJSON *body);
/* `inputs` is answered as TGI does, and `prompt` or `messages` as vLLM does. Both of these leave
 * `failure` alone where it is FAILURE_INVALID. */
bool tokenize_encode(const cJSON *body, const struct served_model *model, struct buffer *out,
                     enum failure *failure, struct error *error);
bool tokenize_decode(const cJSON *body, const struct served_model *model, struct buffer *out,
                     enum failure *failure, struct error *error);
void tokenize_write_info(const struct served_model *model, struct buffer *out);

#endif
