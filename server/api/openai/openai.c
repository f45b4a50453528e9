/* The writing half of the OpenAI dialect. A choice collects its deltas, already spelled, until it
 * is flushed: after every token in a stream, and once in a whole reply. So the two cannot differ.
 */
#include "server/api/openai/openai.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <time.h>

#include "base/escape.h"
#include "base/memory.h"
#include "server/api/openai/openai_logprobs.h"

enum {
    REPLY_ID_LENGTH = 24,
    CALL_ID_LENGTH = 9, /* Mistral's templates refuse any other when the call comes back */
    MAX_PARAM_LENGTH = 40,
};

struct choice {
    /* These two are the insides of JSON strings. */
    struct buffer text;
    struct buffer reasoning;
    struct buffer calls; /* the items of an array; the last stops inside its arguments */
    int n_calls;
    struct openai_logprobs logprobs;
    enum ending ending;
    bool has_begun; /* it has been flushed before */
};

struct reply {
    struct openai_wishes wishes;
    const struct tokenizer *tokenizer;
    struct buffer head; /* how the whole reply or each chunk begins, up to its choices */
    struct choice *choices;
    int n_choices;
    bool has_warned;
};

static void write_random_id(size_t length, struct buffer *out) {
    static const char ALPHABET[] = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
    unsigned char bytes[REPLY_ID_LENGTH];
    REQUIRE(length <= sizeof(bytes) && getrandom(bytes, length, 0) == (ssize_t)length);
    for (size_t i = 0; i < length; i++) {
        buffer_append(out, &ALPHABET[bytes[i] % (sizeof(ALPHABET) - 1)], 1);
    }
}

static void free_reply(void *state) {
    struct reply *reply = state;
    for (int i = 0; i < reply->n_choices; i++) {
        buffer_free(&reply->choices[i].text);
        buffer_free(&reply->choices[i].reasoning);
        buffer_free(&reply->choices[i].calls);
        openai_logprobs_free(&reply->choices[i].logprobs);
    }
    free(reply->choices);
    buffer_free(&reply->head);
    buffer_free(&reply->wishes.warnings.json);
    free(reply);
}

static void write_head(const char *model, bool is_chat, bool stream, struct buffer *out) {
    const char *chat_object = stream ? "chat.completion.chunk" : "chat.completion";
    buffer_format(out, "{\"id\":\"%s-", is_chat ? "chatcmpl" : "cmpl");
    write_random_id(REPLY_ID_LENGTH, out);
    buffer_format(out, "\",\"object\":\"%s\",\"created\":%" PRId64 ",\"model\":",
                  is_chat ? chat_object : "text_completion", (int64_t)time(NULL));
    json_write_string(out, model, strlen(model));
    buffer_append_text(out, ",\"choices\":[");
}

static struct reply *read_request(const cJSON *body, bool is_chat, const struct served_model *model,
                                  struct completion *completion, struct error *error) {
    struct reply *reply = memory_new(1, sizeof(*reply));
    reply->wishes.is_chat = is_chat;
    reply->tokenizer = model->tokenizer;
    if (!openai_request_read(body, model, completion, &reply->wishes, error)) {
        free_reply(reply);
        return NULL;
    }
    write_head(model->name, is_chat, completion->stream, &reply->head);
    return reply;
}

static void *read_text(const cJSON *body, const struct served_model *model,
                       struct completion *completion, struct error *error) {
    return read_request(body, false, model, completion, error);
}

static void *read_chat(const cJSON *body, const struct served_model *model,
                       struct completion *completion, struct error *error) {
    return read_request(body, true, model, completion, error);
}

/* ---- Collecting ---- */

/* Their number is known to be within its limit only once the completion is prepared. */
static void open_choices(struct reply *reply, const struct completion *completion) {
    reply->n_choices = completion_count_choices(completion);
    reply->choices = memory_new((size_t)reply->n_choices, sizeof(struct choice));
    for (int i = 0; i < reply->n_choices; i++) {
        reply->choices[i].logprobs.wishes = &reply->wishes;
        reply->choices[i].logprobs.tokenizer = reply->tokenizer;
    }
}

static void append_escaped(struct buffer *out, struct text_view text) {
    escape_append(out, text.data, text.length, "\"\\");
}

static void begin_call(struct choice *choice, struct text_view name, bool stream) {
    struct buffer *out = &choice->calls;
    buffer_append_text(out, out->length > 0 ? "\"}},{" : "{");
    if (stream) {
        buffer_format(out, "\"index\":%d,", choice->n_calls);
    }
    choice->n_calls++;
    buffer_append_text(out, "\"id\":\"");
    write_random_id(CALL_ID_LENGTH, out);
    buffer_append_text(out, "\",\"type\":\"function\",\"function\":{\"name\":");
    json_write_string(out, name.data, name.length);
    buffer_append_text(out, ",\"arguments\":\"");
}

static void collect_piece(struct choice *choice, struct reply_piece piece, bool stream) {
    switch (piece.part) {
    case REPLY_REASONING:
        append_escaped(&choice->reasoning, piece.text);
        break;
    case REPLY_CONTENT:
        append_escaped(&choice->text, piece.text);
        break;
    case REPLY_CALL:
        begin_call(choice, piece.text, stream);
        break;
    case REPLY_ARGUMENTS:
        if (choice->calls.length == 0) {
            buffer_format(&choice->calls, "{\"index\":%d,\"function\":{\"arguments\":\"",
                          choice->n_calls - 1);
        }
        append_escaped(&choice->calls, piece.text);
        break;
    }
}

static void collect(struct reply *reply, const struct completion *completion,
                    const struct delta *delta) {
    struct choice *choice = &reply->choices[delta->choice];
    choice->ending = delta->ending;
    openai_logprobs_take(&choice->logprobs, completion, delta);
    if (delta->kind != DELTA_TOKEN) {
        return;
    }
    if (!reply->wishes.is_chat) {
        append_escaped(&choice->text, delta->text);
        return;
    }
    for (size_t i = 0; i < delta->pieces.count; i++) {
        struct reply_piece piece = delta->pieces.pieces[i];
        if (piece.part != REPLY_REASONING || reply->wishes.include_reasoning) {
            collect_piece(choice, piece, completion->stream);
        }
    }
}

/* ---- Flushing ---- */

static void write_between(const char *before, const struct buffer *inside, const char *after,
                          struct buffer *out) {
    buffer_append_text(out, before);
    buffer_append(out, inside->data, inside->length);
    buffer_append_text(out, after);
}

/* The content is null only where something else takes its place. */
static void write_message(const struct choice *choice, bool stream, struct buffer *out) {
    buffer_append_text(out, stream ? "\"delta\":{" : "\"message\":{");
    buffer_append_text(out, choice->has_begun ? "" : "\"role\":\"assistant\",");
    if (choice->text.length == 0 && (choice->calls.length > 0 || choice->reasoning.length > 0)) {
        buffer_append_text(out, "\"content\":null");
    } else {
        write_between("\"content\":\"", &choice->text, "\"", out);
    }
    if (choice->reasoning.length > 0) {
        write_between(",\"reasoning\":\"", &choice->reasoning, "\"", out);
        write_between(",\"reasoning_content\":\"", &choice->reasoning, "\"", out);
    }
    if (choice->calls.length > 0) {
        write_between(",\"tool_calls\":[", &choice->calls, "\"}}]", out);
    }
    buffer_append_text(out, stream ? "}" : ",\"refusal\":null}");
}

static const char *spell_ending(const struct choice *choice) {
    if (choice->ending == ENDING_NONE) {
        return "null";
    }
    if (choice->ending == ENDING_LENGTH) {
        return "\"length\"";
    }
    return choice->n_calls > 0 ? "\"tool_calls\"" : "\"stop\"";
}

static void flush_choice(struct reply *reply, const struct completion *completion, int index,
                         struct buffer *out) {
    struct choice *choice = &reply->choices[index];
    buffer_format(out, "{\"index\":%d,", index);
    if (reply->wishes.is_chat) {
        write_message(choice, completion->stream, out);
    } else {
        buffer_append_text(out, "\"text\":\"");
        if (completion->echo && !choice->has_begun) {
            const struct buffer *echo = &completion_prompt(completion, index)->text;
            append_escaped(out, (struct text_view){echo->data, echo->length});
        }
        write_between("", &choice->text, "\"", out);
        openai_logprobs_flush_prompt(&choice->logprobs, out);
    }
    openai_logprobs_flush(&choice->logprobs, out);
    buffer_format(out, ",\"finish_reason\":%s}", spell_ending(choice));
    buffer_free(&choice->text);
    buffer_free(&choice->reasoning);
    buffer_free(&choice->calls);
    choice->has_begun = true;
}

static void write_usage(struct usage usage, struct buffer *out) {
    buffer_format(out,
                  ",\"usage\":{\"prompt_tokens\":%d,\"completion_tokens\":%d,\"total_tokens\":%d,"
                  "\"prompt_tokens_details\":{\"cached_tokens\":%d}}",
                  usage.prompt_tokens, usage.completion_tokens,
                  usage.prompt_tokens + usage.completion_tokens, usage.cached_tokens);
}

static void write_whole(struct reply *reply, const struct completion *completion,
                        struct usage usage, struct buffer *out) {
    write_between("", &reply->head, "", out);
    for (int i = 0; i < reply->n_choices; i++) {
        buffer_append_text(out, i > 0 ? "," : "");
        flush_choice(reply, completion, i, out);
    }
    buffer_append_text(out, "]");
    if (reply->wishes.is_chat) {
        openai_logprobs_flush_prompt(&reply->choices[0].logprobs, out);
    }
    write_usage(usage, out);
    fields_write_warnings(&reply->wishes.warnings, out);
    buffer_append_text(out, "}");
}

static void write_chunk(struct reply *reply, const struct completion *completion, int index,
                        struct usage usage, struct buffer *out) {
    write_between("data: ", &reply->head, "", out);
    flush_choice(reply, completion, index, out);
    buffer_append_text(out, "]");
    if (reply->wishes.continuous_usage) {
        write_usage(usage, out);
    } else if (reply->wishes.include_usage) {
        buffer_append_text(out, ",\"usage\":null");
    }
    if (!reply->has_warned) {
        fields_write_warnings(&reply->wishes.warnings, out);
        reply->has_warned = true;
    }
    buffer_append_text(out, "}\n\n");
}

/* The openai package files a chat's choices in the order of their first chunks, and counts twice
 * the logprobs of a first chunk that is not the stream's. Chunks with only the role avoid both. */
static void announce_choices(struct reply *reply, const struct completion *completion,
                             const struct delta *delta, struct buffer *out) {
    bool has_logprobs = reply->wishes.logprobs != OPENAI_NO_LOGPROBS;
    int count = delta->choice + (delta->choice > 0 && has_logprobs);
    for (int i = 0; i < count; i++) {
        if (!reply->choices[i].has_begun) {
            write_chunk(reply, completion, i, delta->usage, out);
        }
    }
}

static void write_events(struct reply *reply, const struct completion *completion,
                         const struct delta *delta, struct buffer *out) {
    write_chunk(reply, completion, delta->choice, delta->usage, out);
    if (!delta->is_last) {
        return;
    }
    if (reply->wishes.include_usage) {
        write_between("data: ", &reply->head, "]", out);
        write_usage(delta->usage, out);
        buffer_append_text(out, "}\n\n");
    }
    buffer_append_text(out, "data: [DONE]\n\n");
}

static void write_delta(void *state, const struct completion *completion, const struct delta *delta,
                        struct buffer *out) {
    struct reply *reply = state;
    if (reply->choices == NULL) {
        open_choices(reply, completion);
    }
    if (reply->wishes.is_chat && completion->stream && delta->index == 0) {
        announce_choices(reply, completion, delta, out);
    }
    collect(reply, completion, delta);
    if (delta->kind == DELTA_PROMPT) {
        return;
    }
    if (completion->stream) {
        write_events(reply, completion, delta, out);
    } else if (delta->is_last) {
        write_whole(reply, completion, delta->usage, out);
    }
}

/* ---- Errors ---- */

static const struct {
    int status;
    const char *type;
    const char *code;
} FAILURES[] = {
    [FAILURE_BAD_JSON] = {400, "invalid_request_error", "invalid_json"},
    [FAILURE_INVALID] = {400, "invalid_request_error", "invalid_value"},
    /* Clients shorten a conversation when they see this code. */
    [FAILURE_CONTEXT] = {400, "invalid_request_error", "context_length_exceeded"},
    [FAILURE_TEMPLATE] = {400, "invalid_request_error", "chat_template_error"},
    [FAILURE_NOT_FOUND] = {404, "invalid_request_error", "not_found"},
    [FAILURE_WRONG_METHOD] = {405, "invalid_request_error", "method_not_allowed"},
    [FAILURE_TOO_LARGE] = {413, "invalid_request_error", "request_too_large"},
    [FAILURE_OVERLOADED] = {429, "rate_limit_error", "overloaded"},
    [FAILURE_UNAVAILABLE] = {503, "server_error", "unavailable"},
    [FAILURE_GENERATION] = {500, "server_error", "generation_failed"},
    [FAILURE_UNAUTHORIZED] = {401, "invalid_request_error", "invalid_api_key"},
    [FAILURE_TOO_SLOW] = {408, "invalid_request_error", "too_slow"},
};

/* A message names the option at fault before any other, and before it quotes the client. */
static bool find_param(const char *message, char param[MAX_PARAM_LENGTH + 1]) {
    const char *end = message + strcspn(message, ":\"");
    for (const char *next = message; next < end;) {
        size_t length = strspn(next, "abcdefghijklmnopqrstuvwxyz_");
        if (length > 0 && length <= MAX_PARAM_LENGTH) {
            memcpy(param, next, length);
            param[length] = '\0';
            if (openai_request_takes(param) || (next == message && openai_request_refuses(param))) {
                return true;
            }
        }
        next += length > 0 ? length : 1;
    }
    return false;
}

/* `input` is the option that holds this route's prompt. */
static int write_failure(const char *input, enum failure failure, const char *message,
                         struct buffer *out) {
    const char *param = NULL;
    char named[MAX_PARAM_LENGTH + 1];
    if (failure == FAILURE_TEMPLATE) {
        param = find_param(message, named) ? named : input;
    } else if (failure == FAILURE_CONTEXT) {
        param = input;
    } else if (failure == FAILURE_INVALID && find_param(message, named)) {
        param = named;
    }
    buffer_append_text(out, "{\"error\":{\"message\":");
    json_write_string(out, message, strlen(message));
    buffer_format(out, ",\"type\":\"%s\",\"param\":", FAILURES[failure].type);
    if (param != NULL) {
        json_write_string(out, param, strlen(param));
    } else {
        buffer_append_text(out, "null");
    }
    buffer_format(out, ",\"code\":\"%s\"}}", FAILURES[failure].code);
    return FAILURES[failure].status;
}

static int write_text_failure(enum failure failure, const char *message, struct buffer *out) {
    return write_failure("prompt", failure, message, out);
}

static int write_chat_failure(enum failure failure, const char *message, struct buffer *out) {
    return write_failure("messages", failure, message, out);
}

const struct dialect OPENAI_COMPLETIONS = {read_text, write_delta, free_reply, write_text_failure};
const struct dialect OPENAI_CHAT = {read_chat, write_delta, free_reply, write_chat_failure};

/* ---- Models ---- */

void openai_write_model(const struct served_model *model, struct buffer *out) {
    buffer_append_text(out, "{\"id\":");
    json_write_string(out, model->name, strlen(model->name));
    buffer_format(out,
                  ",\"object\":\"model\",\"created\":%" PRId64
                  ",\"owned_by\":\"gannet\",\"max_model_len\":%d,\"root\":",
                  model->created, model->info->max_context);
    json_write_string(out, model->name, strlen(model->name));
    buffer_append_text(out, "}");
}

void openai_write_models(const struct served_model *model, struct buffer *out) {
    buffer_append_text(out, "{\"object\":\"list\",\"data\":[");
    openai_write_model(model, out);
    buffer_append_text(out, "]}");
}
