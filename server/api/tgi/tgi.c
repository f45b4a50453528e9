/* The writing half of the TGI dialect. Each delta is spelled as it comes, so that the end of a long
 * reply costs the loop no more than a copy. */
#include "server/api/tgi/tgi.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "server/api/tgi/tgi_request.h"

/* One of `best_of`. */
struct candidate {
    struct buffer text;
    /* The items of the arrays in `details`, with commas between. */
    struct buffer prefill;
    struct buffer tokens;
    struct buffer top_tokens;
    int n_generated;
    double logprob_sum;
    enum ending ending;
};

struct reply {
    struct tgi_wishes wishes;
    bool in_array;
    struct candidate *candidates;
    int n_candidates;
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
    [FAILURE_CONTEXT] = {422, "validation"},
    [FAILURE_TEMPLATE] = {400, "validation"},
    [FAILURE_NOT_FOUND] = {404, "not_found"},
    [FAILURE_WRONG_METHOD] = {405, "method_not_allowed"},
    [FAILURE_TOO_LARGE] = {413, "validation"},
    [FAILURE_OVERLOADED] = {429, "overloaded"},
    [FAILURE_UNAVAILABLE] = {503, "unavailable"},
    [FAILURE_GENERATION] = {424, "generation"},
    [FAILURE_UNAUTHORIZED] = {401, "unauthorized"},
    [FAILURE_TOO_SLOW] = {408, "too_slow"},
};

static void free_reply(void *state) {
    struct reply *reply = state;
    buffer_free(&reply->wishes.warnings.json);
    for (int i = 0; i < reply->n_candidates; i++) {
        buffer_free(&reply->candidates[i].text);
        buffer_free(&reply->candidates[i].prefill);
        buffer_free(&reply->candidates[i].tokens);
        buffer_free(&reply->candidates[i].top_tokens);
    }
    free(reply->candidates);
    free(reply);
}

static void *read_generate(const cJSON *body, const struct served_model *model,
                           struct completion *completion, struct error *error) {
    (void)model; /* its sampling defaults are not TGI's */
    struct reply *reply = memory_new(1, sizeof(*reply));
    if (!tgi_request_read(body, completion, &reply->wishes, error)) {
        free_reply(reply);
        return NULL;
    }
    reply->n_candidates = completion->n;
    reply->candidates = memory_new((size_t)completion->n, sizeof(struct candidate));
    return reply;
}

static void *read_generate_stream(const cJSON *body, const struct served_model *model,
                                  struct completion *completion, struct error *error) {
    completion->stream = true;
    return read_generate(body, model, completion, error);
}

static void *read_root(const cJSON *body, const struct served_model *model,
                       struct completion *completion, struct error *error) {
    struct reply *reply = read_generate(body, model, completion, error);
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

static void collect_token(struct candidate *candidate, const struct delta *delta) {
    const char *separator = delta->index > 0 ? "," : "";
    buffer_append_text(&candidate->tokens, separator);
    write_token(&delta->token, &candidate->tokens);
    if (delta->n_top > 0) {
        buffer_append_text(&candidate->top_tokens, separator);
        write_top(delta, &candidate->top_tokens);
    }
}

/* ---- Replies ---- */

static void write_array(const char *key, const struct buffer *items, struct buffer *out) {
    buffer_format(out, ",\"%s\":[", key);
    buffer_append(out, items->data, items->length);
    buffer_append_text(out, "]");
}

static void write_text(const struct candidate *candidate, struct buffer *out) {
    buffer_append_text(out, "\"generated_text\":");
    json_write_string(out, candidate->text.data, candidate->text.length);
}

/* The members that `details` and each of its `best_of_sequences` have in common. */
static void write_candidate(const struct reply *reply, const struct completion *completion,
                            int choice, struct buffer *out) {
    const struct candidate *candidate = &reply->candidates[choice];
    struct request request = completion_request(completion, choice, 0);
    buffer_format(out, "\"finish_reason\":\"%s\",\"generated_tokens\":%d,\"seed\":",
                  FINISH_REASONS[candidate->ending], candidate->n_generated);
    if (request.sampling.temperature > 0) {
        buffer_format(out, "%" PRIu64, request.sampling.seed);
    } else {
        buffer_append_text(out, "null");
    }
    if (completion->stream) {
        buffer_format(out, ",\"input_length\":%d", request.n_prompt);
    } else {
        write_array("prefill", &candidate->prefill, out);
        write_array("tokens", &candidate->tokens, out);
    }
    if (candidate->top_tokens.length > 0) {
        write_array("top_tokens", &candidate->top_tokens, out);
    }
}

static void write_details(const struct reply *reply, const struct completion *completion, int best,
                          struct buffer *out) {
    buffer_append_text(out, ",\"details\":{");
    write_candidate(reply, completion, best, out);
    const char *opening = ",\"best_of_sequences\":[{";
    for (int i = 0; i < reply->n_candidates; i++) {
        if (i != best) {
            buffer_append_text(out, opening);
            write_text(&reply->candidates[i], out);
            buffer_append_text(out, ",");
            write_candidate(reply, completion, i, out);
            opening = "},{";
        }
    }
    buffer_append_text(out, reply->n_candidates > 1 ? "}]}" : "}");
}

static double mean_logprob(const struct candidate *candidate) {
    return candidate->logprob_sum / candidate->n_generated;
}

static int find_best(const struct reply *reply) {
    int best = 0;
    for (int i = 1; i < reply->n_candidates; i++) {
        if (mean_logprob(&reply->candidates[i]) > mean_logprob(&reply->candidates[best])) {
            best = i;
        }
    }
    return best;
}

/* The members that a whole reply and a stream's last event have in common. */
static void write_outcome(const struct reply *reply, const struct completion *completion,
                          const struct delta *last, struct buffer *out) {
    int best = find_best(reply);
    struct usage usage = last->usage;
    write_text(&reply->candidates[best], out);
    buffer_format(out,
                  ",\"finish_reason\":\"%s\",\"usage\":{\"prompt_tokens\":%d,"
                  "\"completion_tokens\":%d,\"total_tokens\":%d,\"cached_tokens\":%d}",
                  FINISH_REASONS[reply->candidates[best].ending], usage.prompt_tokens,
                  usage.completion_tokens, usage.prompt_tokens + usage.completion_tokens,
                  usage.cached_tokens);
    if (reply->wishes.details) {
        write_details(reply, completion, best, out);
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
    struct candidate *candidate = &reply->candidates[delta->choice];
    if (delta->kind == DELTA_PROMPT) {
        collect_prefill(delta, &candidate->prefill);
        return;
    }
    if (delta->index == 0 && completion->echo) {
        const struct buffer *prompt = &completion->prompts[0].text;
        buffer_append(&candidate->text, prompt->data, prompt->length);
    }
    buffer_append(&candidate->text, delta->text.data, delta->text.length);
    candidate->n_generated++;
    candidate->logprob_sum += delta->token.logprob;
    candidate->ending = delta->ending;
    if (completion->stream) {
        write_event(reply, completion, delta, out);
        return;
    }
    if (reply->wishes.details) {
        collect_token(candidate, delta);
    }
    if (delta->is_last) {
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

void tgi_write_info(const struct served_model *model, const char *version, struct buffer *out) {
    const struct engine_info *info = model->info;
    buffer_append_text(out, "{\"model_id\":");
    json_write_string(out, model->name, strlen(model->name));
    buffer_format(out,
                  ",\"max_input_tokens\":%d,\"max_total_tokens\":%d,\"max_concurrent_requests\":%d,"
                  "\"version\":\"%s\",\"device\":\"%s\",\"dtype\":\"%s\","
                  "\"quantization\":%s,\"kv_dtype\":\"%s\"}",
                  info->max_context - 1, info->max_context, info->max_batch + info->max_queue,
                  version, info->device, dtype_name(info->dtype),
                  info->has_fp8_weights ? "\"fp8\"" : "null", dtype_name(info->kv_type));
}
