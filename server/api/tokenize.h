/* /tokenize, /chat_tokenize, /detokenize and /tokenizer_info. Any thread. */
#ifndef GANNET_SERVER_API_TOKENIZE_H
#define GANNET_SERVER_API_TOKENIZE_H

#include "server/api/answer.h"

/* Whether encoding the body runs the chat template or writes a long reply. */
bool tokenize_is_slow(const cJSON *body);
/* `inputs` is answered as TGI does, and `prompt` or `messages` as vLLM does. */
answerer tokenize_encode;
/* TGI's: a chat's rendered text, and each token's place in it. */
answerer tokenize_chat;
answerer tokenize_decode;
void tokenize_write_info(const struct served_model *model, struct json_writer *json);

#endif
