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

static void write_ranges(const struct encoding *encoding, const char *text, struct buffer *out) {
    buffer_append_text(out, "[");
    for (size_t i = 0; i < encoding->n_tokens; i++) {
        struct token_range range = encoding->ranges[i];
        buffer_append_text(out, i > 0 ? ",{\"id\":" : "{\"id\":");
        buffer_append_number(out, (uint64_t)encoding->ids[i], 0);
        buffer_append_text(out, ",\"text\":");
        json_write_string(out, text + range.start, range.stop - range.start);
        buffer_append_text(out, ",\"start\":");
        buffer_append_number(out, range.start, 0);
        buffer_append_text(out, ",\"stop\":");
        buffer_append_number(out, range.stop, 0);
        buffer_append_text(out, "}");
    }
    buffer_append_text(out, "]");
}

static void write_ids(const struct encoding *encoding, int max_context, struct buffer *out) {
    buffer_append_text(out, "{\"tokens\":[");
    for (size_t i = 0; i < encoding->n_tokens; i++) {
        buffer_append_text(out, i > 0 ? "," : "");
        buffer_append_number(out, (uint64_t)encoding->ids[i], 0);
    }
    buffer_format(out, "],\"count\":%zu,\"max_model_len\":%d}", encoding->n_tokens, max_context);
}

/* The prompt that a chat with this body would be given. */
static bool render(const cJSON *body, const struct served_model *model, struct buffer *text,
                   enum failure *failure, struct error *error) {
    const cJSON *values[N_SHARED_FIELDS] = {0};
    struct warnings unused = {0};
    struct fields fields = {.values = values, .warnings = &unused};
    struct completion completion = completion_new();
    bool ok = true;
    for (const cJSON *member = body->child; ok && member != NULL; member = member->next) {
        ok = fields_add(&fields, member, error);
    }
    ok = ok && messages_read(values, &completion.chat, error);
    if (ok && !completion_render(&completion, model, error)) {
        *failure = FAILURE_TEMPLATE;
        ok = false;
    }
    if (ok) {
        *text = completion.prompts[0].text;
        completion.prompts[0].text = (struct buffer){0};
    }
    completion_free(&completion);
    buffer_free(&unused.json);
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

bool tokenize_encode(const cJSON *body, const struct served_model *model, struct buffer *out,
                     enum failure *failure, struct error *error) {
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
    struct encode_options options = {.add_special_tokens = !is_chat, .with_ranges = inputs != NULL};
    struct buffer text = {0};
    struct encoding encoding;
    bool ok =
        json_bool(json_get(body, "add_special_tokens"), &options.add_special_tokens, error) &&
        (is_chat ? render(body, model, &text, failure, error) : json_text(value, &text, error)) &&
        tokenizer_encode(model->tokenizer, text.data, text.length, options, &encoding, error);
    if (ok) {
        if (inputs != NULL) {
            write_ranges(&encoding, text.data, out);
        } else {
            write_ids(&encoding, model->info->max_context, out);
        }
        encoding_free(&encoding);
    }
    buffer_free(&text);
    return ok;
}

bool tokenize_decode(const cJSON *body, const struct served_model *model, struct buffer *out,
                     enum failure *failure, struct error *error) {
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
        buffer_append_text(out, "{\"prompt\":");
        json_write_string(out, text.data, text.length);
        buffer_append_text(out, "}");
        buffer_free(&text);
    }
    free(tokens.ids);
    return ok;
}

static void write_member(const char *key, const char *text, struct buffer *out) {
    buffer_format(out, ",\"%s\":", key);
    if (text != NULL) {
        json_write_string(out, text, strlen(text));
    } else {
        buffer_append_text(out, "null");
    }
}

void tokenize_write_info(const struct served_model *model, struct buffer *out) {
    buffer_format(out, "{\"model_max_length\":%d", model->info->max_context);
    for (size_t i = 0; i < COUNT_OF(SPECIAL_TOKENS); i++) {
        const char *name = SPECIAL_TOKENS[i];
        write_member(name, chat_template_token(model->chat_template, name), out);
    }
    write_member("chat_template", chat_template_source(model->chat_template, false), out);
    buffer_append_text(out, "}");
}
