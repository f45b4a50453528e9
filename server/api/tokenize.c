#include "server/api/tokenize.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "base/memory.h"
#include "server/api/fields.h"
#include "server/api/messages.h"

enum {
    MAX_QUICK_TEXT_BYTES = 256 /* each of which can be a token, and 55 bytes of the reply */
};

static const char *const SPECIAL_TOKENS[] = {"bos_token", "eos_token", "pad_token", "unk_token"};

/* The data of an answer. */
struct tokenized {
    struct buffer text; /* only if the reply shows it */
    struct encoding encoding;
    int max_context;
};

static void release(void *data) {
    struct tokenized *tokenized = data;
    buffer_free(&tokenized->text);
    encoding_free(&tokenized->encoding);
    free(tokenized);
}

static struct answer make_answer(struct tokenized tokenized,
                                 void (*write)(const void *data, struct json_writer *json)) {
    const struct encoding *encoding = &tokenized.encoding;
    size_t n_token_bytes =
        sizeof(*encoding->ids) + (encoding->ranges != NULL ? sizeof(*encoding->ranges) : 0);
    return (struct answer){.data = memory_copy(&tokenized, 1, sizeof(tokenized)),
                           .n_bytes = tokenized.text.length + encoding->n_tokens * n_token_bytes,
                           .write = write,
                           .release = release};
}

static void write_range(struct json_writer *json, void *state, size_t index) {
    const struct tokenized *tokenized = *(const void **)state;
    struct token_range range = tokenized->encoding.ranges[index];
    json_open_object(json, NULL);
    json_put_count(json, "id", (uint64_t)tokenized->encoding.ids[index]);
    json_put_slice(json, "text", (struct json_slice){&tokenized->text, range.start, range.stop});
    json_put_count(json, "start", range.start);
    json_put_count(json, "stop", range.stop);
    json_close_object(json);
}

static void put_ranges(struct json_writer *json, const char *key, const void *data) {
    const struct tokenized *tokenized = data;
    json_open_array(json, key);
    json_repeat(json, tokenized->encoding.n_tokens, write_range, &data, sizeof(data));
    json_close_array(json);
}

static void write_ranges(const void *data, struct json_writer *json) {
    put_ranges(json, NULL, data);
}

static void write_chat(const void *data, struct json_writer *json) {
    const struct buffer *text = &((const struct tokenized *)data)->text;
    json_open_object(json, NULL);
    json_put_slice(json, "templated_text", (struct json_slice){text, 0, text->length});
    put_ranges(json, "tokenize_response", data);
    json_close_object(json);
}

static void write_id(struct json_writer *json, void *state, size_t index) {
    const struct encoding *encoding = state;
    json_put_count(json, NULL, (uint64_t)encoding->ids[index]);
}

static void write_ids(const void *data, struct json_writer *json) {
    const struct tokenized *tokenized = data;
    const struct encoding *encoding = &tokenized->encoding;
    json_open_object(json, NULL);
    json_open_array(json, "tokens");
    json_repeat(json, encoding->n_tokens, write_id, encoding, sizeof(*encoding));
    json_close_array(json);
    json_put_count(json, "count", encoding->n_tokens);
    json_put_count(json, "max_model_len", (uint64_t)tokenized->max_context);
    json_close_object(json);
}

static void write_text(const void *data, struct json_writer *json) {
    const struct buffer *text = &((const struct tokenized *)data)->text;
    json_open_object(json, NULL);
    json_put_slice(json, "prompt", (struct json_slice){text, 0, text->length});
    json_close_object(json);
}

/* The text and ids that a chat with this body would be given. */
static bool encode_chat(const cJSON *body, const struct served_model *model,
                        struct encode_options options, struct buffer *text,
                        struct encoding *encoding, enum failure *failure, struct error *error) {
    const cJSON *values[N_SHARED_FIELDS] = {0};
    struct warnings unused = {0};
    struct fields fields = {.values = values, .warnings = &unused};
    struct completion completion = completion_new();
    completion.add_special_tokens = options.add_special_tokens;
    completion.keeps_ranges = options.with_ranges;
    completion.cancel = options.cancel;
    bool ok = fields_add_all(&fields, body, error) &&
              messages_read(values, &completion.chat, error) &&
              messages_read_effort(json_get(body, "reasoning_effort"), &completion.chat, error);
    if (ok && !completion_render(&completion, model, error)) {
        *failure = FAILURE_TEMPLATE;
        ok = false;
    }
    if (ok) {
        struct prompt *prompt = &completion.prompts[0];
        *text = prompt->text;
        *encoding = (struct encoding){.ids = prompt->tokens.ids,
                                      .ranges = prompt->ranges,
                                      .n_tokens = (size_t)prompt->tokens.count};
        *prompt = (struct prompt){0};
    }
    completion_free(&completion);
    return ok;
}

static const cJSON *find_text(const cJSON *body) {
    const cJSON *inputs = json_get(body, "inputs");
    return inputs != NULL ? inputs : json_get(body, "prompt");
}

bool tokenize_is_slow(const cJSON *body) {
    const char *text = cJSON_GetStringValue(find_text(body));
    return json_get(body, "messages") != NULL || (text && strlen(text) > MAX_QUICK_TEXT_BYTES);
}

bool tokenize_encode(const cJSON *body, const struct served_model *model, const atomic_bool *cancel,
                     struct answer *answer, enum failure *failure, struct error *error) {
    const cJSON *inputs = json_get(body, "inputs");
    const cJSON *value = find_text(body);
    bool is_chat = json_get(body, "messages") != NULL;
    if (value == NULL && !is_chat) {
        return error_set(error, "inputs is missing: give the text as {\"inputs\": \"text\"}, or "
                                "as prompt or messages for the ids alone");
    }
    if (value != NULL && is_chat) {
        return error_set(error, "give either %s or messages, not both", value->string);
    }
    struct encode_options options = {
        .add_special_tokens = !is_chat, .with_ranges = inputs != NULL, .cancel = cancel};
    struct buffer text = {0};
    struct encoding encoding;
    bool ok = json_bool(json_get(body, "add_special_tokens"), &options.add_special_tokens, error) &&
              (is_chat ? encode_chat(body, model, options, &text, &encoding, failure, error)
                       : json_text(value, &text, error) &&
                             tokenizer_encode(model->tokenizer, text.data, text.length, options,
                                              &encoding, error));
    if (!ok || inputs == NULL) {
        buffer_free(&text);
    }
    if (ok) {
        *answer = make_answer((struct tokenized){text, encoding, model->info->max_context},
                              inputs != NULL ? write_ranges : write_ids);
    }
    return ok;
}

bool tokenize_chat(const cJSON *body, const struct served_model *model, const atomic_bool *cancel,
                   struct answer *answer, enum failure *failure, struct error *error) {
    if (json_get(body, "messages") == NULL) {
        return error_set(error, "messages is missing");
    }
    struct encode_options options = {.with_ranges = true, .cancel = cancel};
    struct tokenized tokenized = {0};
    if (!encode_chat(body, model, options, &tokenized.text, &tokenized.encoding, failure, error)) {
        return false;
    }
    *answer = make_answer(tokenized, write_chat);
    return true;
}

bool tokenize_decode(const cJSON *body, const struct served_model *model, const atomic_bool *cancel,
                     struct answer *answer, enum failure *failure, struct error *error) {
    (void)cancel;
    (void)failure;
    const cJSON *value = json_get(body, "tokens");
    if (value == NULL) {
        return error_set(error, "tokens is missing: give the ids as {\"tokens\": [1, 2]}");
    }
    struct token_list tokens = {0};
    int n_known = MAX(tokenizer_size(model->tokenizer), model->info->vocabulary);
    bool ok = fields_read_tokens(value, INT_MAX, &tokens, error) &&
              completion_check_tokens(tokens, "tokens", n_known, error);
    if (ok) {
        struct buffer text = {0};
        tokenizer_decode(model->tokenizer, tokens.ids, (size_t)tokens.count, false, &text);
        *answer = make_answer((struct tokenized){.text = text}, write_text);
    }
    free(tokens.ids);
    return ok;
}

void tokenize_write_info(const struct served_model *model, struct json_writer *json) {
    json_open_object(json, NULL);
    json_put_count(json, "model_max_length", (uint64_t)model->info->max_context);
    for (size_t i = 0; i < COUNT_OF(SPECIAL_TOKENS); i++) {
        const char *name = SPECIAL_TOKENS[i];
        json_put_string(json, name, chat_template_token(model->chat_template, name));
    }
    json_put_string(json, "chat_template", chat_template_source(model->chat_template, false));
    json_close_object(json);
}
