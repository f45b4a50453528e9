#include "tests/fuzz/dialect.h"

#include <math.h>
#include <string.h>

#include "base/memory.h"
#include "server/api/fields.h"
#include "tests/fuzz/reply.h"
#include "tests/fuzz/walk.h"

#define TURNS(call)                                                                                \
    "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}{{ m.reasoning_content }}"              \
    "{% for c in m.tool_calls or [] %}{% set name, args = c.function.name, c.function.arguments "  \
    "%}" call "{% endfor %}</s>{% endfor %}{{ tools | tojson if tools }}"
#define CALL(key) "{\"name\": \"{{ name }}\", \"" key "\": {{ args | tojson }}}"

/* One for each kind of tool-call format, and one with none. */
static const char *const TEMPLATES[] = {
    TURNS("<tool_call>" CALL("arguments") "</tool_call>") "{{ '<think>' if enable_thinking }}",
    TURNS(CALL("parameters") "{# ipython #}"),
    TURNS("[TOOL_CALLS][" CALL("arguments") "]"),
    TURNS("[TOOL_CALLS]{{ name }}[ARGS]{{ args | tojson }}"),
    TURNS("<tool_call><function={{ name }}>{% for k, v in args | items %}"
          "<parameter={{ k }}>{{ v }}</parameter>{% endfor %}</function></tool_call>"),
    TURNS("<|tool_call>call:{{ name }}{{ args | tojson }}<tool_call|>{# <|\"|> #}"),
    "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}</s>{% endfor %}",
};

static const struct engine_info INFO = {
    .device = "cpu",
    .vocabulary = TINY_SIZE,
    .max_context = 2048,
    .max_batch = 8,
    .max_queue = 8,
    .eos_tokens = (const int32_t[]){TINY_EOS},
    .n_eos_tokens = 1,
};

static const struct chat_template *open_template(size_t index) {
    static struct chat_template *opened[COUNT_OF(TEMPLATES)];
    if (opened[index] == NULL) {
        struct error error;
        struct text_view source = {TEMPLATES[index], strlen(TEMPLATES[index])};
        fuzz_write_file("chat_template.jinja", source);
        opened[index] = chat_template_open(fuzz_folder(), NULL, &error);
        REQUIRE(chat_template_source(opened[index], false) != NULL);
    }
    return opened[index];
}

static void check_written(struct json_writer *json) {
    struct buffer out = {0};
    json_writer_read(json, SIZE_MAX, &out);
    fuzz_check_json(out.data, out.length);
    json_writer_free(json);
    buffer_free(&out);
}

static void check_refusal(const struct dialect *dialect, const struct error *error) {
    fuzz_check_error(error);
    struct json_writer json = {0};
    REQUIRE(dialect->write_failure(FAILURE_INVALID, error, &json) / 100 == 4);
    check_written(&json);
}

static void check_ids(const int32_t *ids, int n_ids) {
    for (int i = 0; i < n_ids; i++) {
        REQUIRE(ids[i] >= 0 && ids[i] < INFO.vocabulary);
    }
}

static void check_sampling(const struct sampling *sampling) {
    REQUIRE(isfinite(sampling->temperature) && sampling->temperature >= 0);
    REQUIRE(isfinite(sampling->repetition_penalty) && sampling->repetition_penalty > 0);
    REQUIRE(isfinite(sampling->frequency_penalty) && isfinite(sampling->presence_penalty));
    REQUIRE(sampling->top_k >= 0 && sampling->top_k < INFO.vocabulary);
    REQUIRE(sampling->top_p >= 0 && sampling->top_p <= 1);
    REQUIRE(sampling->min_p >= 0 && sampling->min_p <= 1);
    REQUIRE(sampling->n_top_logprobs >= 0 && sampling->n_top_logprobs <= MAX_TOP_LOGPROBS);
}

static void check_request(struct request request) {
    REQUIRE(request.n_prompt >= 1 && request.max_tokens >= 1);
    REQUIRE(request.n_prompt + request.max_tokens <= INFO.max_context);
    REQUIRE(request.min_tokens >= 0 && request.min_tokens <= request.max_tokens);
    REQUIRE(request.n_stop_tokens <= REQUEST_MAX_STOP_TOKENS);
    REQUIRE(request.n_biases <= REQUEST_MAX_BIASES);
    REQUIRE(request.typical_p >= 0 && request.typical_p < 1 && isfinite(request.length_penalty));
    REQUIRE(request.cache_salt == NULL || strlen(request.cache_salt) <= COMPLETION_MAX_SALT_BYTES);
    check_ids(request.prompt, request.n_prompt);
    check_ids(request.stop_tokens, request.n_stop_tokens);
    check_sampling(&request.sampling);
    if (request.filter != NULL) {
        uint32_t mask[TINY_SIZE / MASK_WORD_BITS + 1] = {0};
        token_filter_apply(request.filter, request.prompt, request.n_prompt, mask,
                           mask_words(TINY_SIZE));
    }
    for (int i = 0; i < request.n_biases; i++) {
        check_ids(&request.biases[i].token, 1);
        REQUIRE(request.biases[i].bias < INFINITY);
        REQUIRE(i == 0 || request.biases[i - 1].token < request.biases[i].token);
    }
    if (request.n_beams > 1) {
        REQUIRE(request.sampling.temperature == 0 && request.sampling.n_top_logprobs == 0);
        REQUIRE(request.sampling.repetition_penalty == 1);
        REQUIRE(request.n_biases == 0 && request.grammar == NULL);
        REQUIRE(request.n_beams + request.n_stop_tokens <= MAX_TOP_LOGPROBS);
    }
}

static void try_dialect(const struct dialect *dialect, const cJSON *body,
                        const struct served_model *model, struct text_view script, unsigned seed) {
    struct completion *completion = (struct completion[]){completion_new()};
    struct error error = {0};
    void *state = dialect->read(body, model, completion, &error);
    if (state != NULL &&
        (completion->chat.messages == NULL || completion_render(completion, model, &error)) &&
        completion_prepare(completion, model, &error)) {
        for (int choice = 0; choice < completion_count_choices(completion); choice++) {
            check_request(completion_request(completion, choice, 1));
        }
        reply_check(dialect, state, model, completion, script, seed);
    } else {
        check_refusal(dialect, &error);
    }
    completion_free(completion);
    dialect_release(dialect, state);
}

static void try_answerer(const struct dialect *dialect, answerer *respond, const cJSON *body,
                         const struct served_model *model) {
    struct answer answer = {0};
    struct error error = {0};
    enum failure failure = FAILURE_INVALID;
    if (respond(body, model, NULL, &answer, &failure, &error)) {
        struct json_writer json = {0};
        answer.write(answer.data, &json);
        check_written(&json);
        answer.release(answer.data);
    } else {
        check_refusal(dialect, &error);
    }
}

void dialect_fuzz(struct text_view input, const struct dialect *const *dialects,
                  answerer *const *answerers) {
    REQUIRE(dialects[0] != NULL);
    unsigned seed = fuzz_seed(input);
    struct text_view text = fuzz_next_part(&input);
    struct served_model model = {
        .name = "fuzz \"model\"",
        .tokenizer = walk_tokenizer(),
        .lexicon = walk_lexicon(),
        .chat_template = open_template(seed % COUNT_OF(TEMPLATES)),
        .info = &INFO,
        .default_max_tokens = INFO.max_context,
        .default_sampling = completion_new().sampling,
    };
    struct error error = {0};
    cJSON *body = json_parse(text.data, text.length, FIELDS_BODY_LIMITS, &error);
    if (body == NULL) {
        check_refusal(dialects[0], &error);
    } else if (cJSON_IsObject(body)) {
        for (size_t i = 0; dialects[i] != NULL; i++) {
            try_dialect(dialects[i], body, &model, input, seed);
        }
        for (size_t i = 0; answerers[i] != NULL; i++) {
            try_answerer(dialects[0], answerers[i], body, &model);
        }
    }
    cJSON_Delete(body);
}
