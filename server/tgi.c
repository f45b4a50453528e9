/* The writing half of the TGI dialect. Each delta is spelled as it comes, so that the end of a long
 * reply costs the loop no more than a copy. */
#include "server/tgi.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "server/tgi_request.h"

struct reply {
    struct tgi_wishes wishes;
    bool in_array;
    struct buffer text;
    /* The items of the arrays in `details`, with commas between. */
    struct buffer prefill;
    struct buffer tokens;
    struct buffer top_tokens;
};

static const char *const FINISH_REASONS[] = {
    [ENDING_LENGTH] = "length",
    [ENDING_EOS] = "eos_token",
    [ENDING_STOP] = "stop_sequence",
};

static const struct {
    int status;
    const char *type;
} FAILURES[] = {
    [FAILURE_BAD_JSON] = {400, "validation"},
    [FAILURE_INVALID] = {422, "validation"},
    [FAILURE_TEMPLATE] = {400, "validation"},
    [FAILURE_NOT_FOUND] = {404, "not_found"},
    [FAILURE_WRONG_METHOD] = {405, "method_not_allowed"},
    [FAILURE_TOO_LARGE] = {413, "validation"},
    [FAILURE_OVERLOADED] = {429, "overloaded"},
    [FAILURE_UNAVAILABLE] = {503, "unavailable"},
    [FAILURE_GENERATION] = {424, "generation"},
};

static void free_reply(void *state) {
    struct reply *reply = state;
    buffer_free(&reply->wishes.warnings.json);
    buffer_free(&reply->text);
    buffer_free(&reply->prefill);
    buffer_free(&reply->tokens);
    buffer_free(&reply->top_tokens);
    free(reply);
}

static void *read_generate(const cJSON *body, struct completion *completion, struct error *error) {
    struct reply *reply = memory_new(1, sizeof(*reply));
    if (!tgi_request_read(body, completion, &reply->wishes, error)) {
        free_reply(reply);
        return NULL;
    }
    return reply;
}

static void *read_generate_stream(const cJSON *body, struct completion *completion,
                                  struct error *error) {
    completion->stream = true;
    return read_generate(body, completion, error);
}

static void *read_root(const cJSON *body, struct completion *completion, struct error *error) {
    struct reply *reply = read_generate(body, completion, error);
    if (reply != NULL) {
        reply->in_array = true;
    }
    return reply;
}

/* ---- Tokens ---- */

/* Leaves the object open. */
static void begin_token(int32_t id, struct text_view text, struct buffer *out) {
    buffer_format(out, "{\"id\":%d,\"text\":", id);
    json_write_string(out, text.data, text.length);
}

static void write_token(const struct delta_token *token, struct buffer *out) {
    begin_token(token->id, token->text, out);
    buffer_append_text(out, ",\"logprob\":");
    json_write_float(out, token->logprob);
    buffer_append_text(out, token->is_special ? ",\"special\":true}" : ",\"special\":false}");
}

static void write_top(const struct delta *delta, struct buffer *out) {
    for (int i = 0; i < delta->n_top; i++) {
        buffer_append_text(out, i == 0 ? "[" : ",");
        write_token(&delta->top[i], out);
    }
    buffer_append_text(out, "]");
}

static void collect_prefill(const struct delta *delta, struct buffer *out) {
    buffer_append_text(out, delta->index > 0 ? "," : "");
    begin_token(delta->token.id, delta->token.text, out);
    buffer_append_text(out, ",\"logprob\":");
    if (delta->index == 0) {
        buffer_append_text(out, "null");
    } else {
        json_write_float(out, delta->token.logprob);
    }
    buffer_append_text(out, "}");
}

static void collect_token(struct reply *reply, const struct delta *delta) {
    const char *separator = delta->index > 0 ? "," : "";
    buffer_append_text(&reply->tokens, separator);
    write_token(&delta->token, &reply->tokens);
    if (delta->n_top > 0) {
        buffer_append_text(&reply->top_tokens, separator);
        write_top(delta, &reply->top_tokens);
    }
}

/* ---- Replies ---- */

static void write_array(const char *key, const struct buffer *items, struct buffer *out) {
    buffer_format(out, ",\"%s\":[", key);
    buffer_append(out, items->data, items->length);
    buffer_append_text(out, "]");
}

static void write_details(const struct reply *reply, const struct completion *completion,
                          const struct delta *last, struct buffer *out) {
    buffer_format(out, ",\"details\":{\"finish_reason\":\"%s\",\"generated_tokens\":%d,\"seed\":",
                  FINISH_REASONS[last->ending], last->index + 1);
    if (completion->sampling.temperature > 0) {
        buffer_format(out, "%" PRIu64, completion->sampling.seed);
    } else {
        buffer_append_text(out, "null");
    }
    if (completion->stream) {
        buffer_format(out, ",\"input_length\":%d", completion->prompt.count);
    } else {
        write_array("prefill", &reply->prefill, out);
        write_array("tokens", &reply->tokens, out);
    }
    if (reply->top_tokens.length > 0) {
        write_array("top_tokens", &reply->top_tokens, out);
    }
    buffer_append_text(out, "}");
}

/* The members that a whole reply and a stream's last event have in common. */
static void write_outcome(const struct reply *reply, const struct completion *completion,
                          const struct delta *last, struct buffer *out) {
    int n_prompt = completion->prompt.count;
    int n_generated = last->index + 1;
    buffer_append_text(out, "\"generated_text\":");
    json_write_string(out, reply->text.data, reply->text.length);
    buffer_format(out,
                  ",\"finish_reason\":\"%s\",\"usage\":{\"prompt_tokens\":%d,"
                  "\"completion_tokens\":%d,\"total_tokens\":%d}",
                  FINISH_REASONS[last->ending], n_prompt, n_generated, n_prompt + n_generated);
    if (reply->wishes.details) {
        write_details(reply, completion, last, out);
    } else if (completion->stream) {
        buffer_append_text(out, ",\"details\":null");
    }
    fields_write_warnings(&reply->wishes.warnings, out);
}

static void write_event(const struct reply *reply, const struct completion *completion,
                        const struct delta *delta, struct buffer *out) {
    buffer_format(out, "data: {\"index\":%d,\"token\":", delta->index + 1);
    write_token(&delta->token, out);
    if (delta->n_top > 0) {
        buffer_append_text(out, ",\"top_tokens\":");
        write_top(delta, out);
    }
    if (delta->ending == ENDING_NONE) {
        buffer_append_text(out, ",\"generated_text\":null,\"details\":null");
    } else {
        buffer_append_text(out, ",");
        write_outcome(reply, completion, delta, out);
    }
    buffer_append_text(out, "}\n\n");
}

static void write_delta(void *state, const struct completion *completion, const struct delta *delta,
                        struct buffer *out) {
    struct reply *reply = state;
    if (delta->kind == DELTA_PROMPT) {
        collect_prefill(delta, &reply->prefill);
        return;
    }
    if (delta->index == 0 && completion->echo) {
        buffer_append(&reply->text, completion->text.data, completion->text.length);
    }
    buffer_append(&reply->text, delta->text.data, delta->text.length);
    if (completion->stream) {
        write_event(reply, completion, delta, out);
        return;
    }
    if (reply->wishes.details) {
        collect_token(reply, delta);
    }
    if (delta->ending != ENDING_NONE) {
        buffer_append_text(out, reply->in_array ? "[{" : "{");
        write_outcome(reply, completion, delta, out);
        buffer_append_text(out, reply->in_array ? "}]" : "}");
    }
}

static int write_failure(enum failure failure, const char *message, struct buffer *out) {
    buffer_append_text(out, "{\"error\":");
    json_write_string(out, message, strlen(message));
    buffer_format(out, ",\"error_type\":\"%s\"}", FAILURES[failure].type);
    return FAILURES[failure].status;
}

const struct dialect TGI_GENERATE = {read_generate, write_delta, free_reply, write_failure};
const struct dialect TGI_GENERATE_STREAM = {read_generate_stream, write_delta, free_reply,
                                            write_failure};
const struct dialect TGI_ROOT = {read_root, write_delta, free_reply, write_failure};

/* ---- The other routes ---- */

static void write_encoding(const struct encoding *encoding, const char *text, struct buffer *out) {
    buffer_append_text(out, "[");
    for (size_t i = 0; i < encoding->n_tokens; i++) {
        struct token_range range = encoding->ranges[i];
        buffer_append_text(out, i > 0 ? "," : "");
        begin_token(encoding->ids[i],
                    (struct text_view){text + range.start, range.stop - range.start}, out);
        buffer_format(out, ",\"start\":%u,\"stop\":%u}", range.start, range.stop);
    }
    buffer_append_text(out, "]");
}

bool tgi_tokenize(const cJSON *body, const struct served_model *model, struct buffer *out,
                  struct error *error) {
    const cJSON *inputs = json_get(body, "inputs");
    if (inputs == NULL) {
        return error_set(error, "inputs is missing: give the text as {\"inputs\": \"text\"}");
    }
    struct encode_options options = {.add_special_tokens = true, .with_ranges = true};
    struct buffer text = {0};
    struct encoding encoding;
    bool ok = json_text(inputs, &text, error) &&
              tokenizer_encode(model->tokenizer, text.data, text.length, options, &encoding, error);
    if (ok) {
        write_encoding(&encoding, text.data, out);
        encoding_free(&encoding);
    }
    buffer_free(&text);
    return ok;
}

void tgi_write_info(const struct served_model *model, const char *version, struct buffer *out) {
    const struct engine_info *info = model->info;
    buffer_append_text(out, "{\"model_id\":");
    json_write_string(out, model->name, strlen(model->name));
    buffer_format(out,
                  ",\"max_input_tokens\":%d,\"max_total_tokens\":%d,\"max_concurrent_requests\":%d,"
                  "\"version\":\"%s\",\"device\":\"%s\",\"dtype\":\"%s\"}",
                  info->max_context - 1, info->max_context, info->max_batch + info->max_queue,
                  version, info->device, dtype_name(info->dtype));
}
