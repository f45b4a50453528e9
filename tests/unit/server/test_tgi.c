/* The dialect and the checks behind it. */
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "server/api/tgi/tgi.h"
#include "tests/support/tiny_tokenizer.h"
#include "tests/unit/suite.h"

static const int32_t EOS_TOKENS[] = {2, 3};
static const struct engine_info INFO = {.vocabulary = 10,
                                        .max_context = 64,
                                        .max_batch = 4,
                                        .eos_tokens = EOS_TOKENS,
                                        .n_eos_tokens = 2};
static const struct served_model MODEL = {.info = &INFO, .default_max_tokens = 16};

struct parsed {
    struct completion completion;
    void *state;
};

static void free_parsed(struct parsed *parsed) {
    completion_free(&parsed->completion);
    free(parsed->state);
}

/* `members` follow the prompt in the body, with ' standing for ". */
static bool read_body(const struct dialect *dialect, const char *members, struct parsed *parsed,
                      struct error *error) {
    char *text = memory_format("{'inputs': [4, 5, 6], %s}", members);
    for (char *quote = strchr(text, '\''); quote != NULL; quote = strchr(quote, '\'')) {
        *quote = '"';
    }
    cJSON *body = json_parse(text, strlen(text), (struct json_limits){64, 10000}, error);
    ck_assert_msg(body != NULL, "%s", error->message);
    *parsed = (struct parsed){.completion = completion_new()};
    parsed->state = dialect->read(body, &MODEL, &parsed->completion, error);
    cJSON_Delete(body);
    free(text);
    return parsed->state != NULL && completion_prepare(&parsed->completion, &MODEL, error);
}

static struct parsed read_valid(const struct dialect *dialect, const char *members) {
    struct parsed parsed;
    struct error error;
    ck_assert_msg(read_body(dialect, members, &parsed, &error), "%s", error.message);
    return parsed;
}

static void assert_refused(const char *members, const char *message) {
    struct parsed parsed;
    struct error error;
    ck_assert(!read_body(&TGI_GENERATE, members, &parsed, &error));
    ck_assert_msg(strstr(error.message, message) != NULL, "%s", error.message);
    free_parsed(&parsed);
}

START_TEST(request_keeps_the_engines_contract) {
    struct parsed parsed =
        read_valid(&TGI_GENERATE, "'truncate': 2, 'top_k': 10, 'top_n_tokens': 20, 'min_p': 0.25,"
                                  "'seed': 18446744073709551615, 'stop_token_ids': [7, 3, 7],"
                                  "'logit_bias': {'9': -1, '1': 2, '09': -1, '5': null}");
    struct request request = completion_request(&parsed.completion, 0, 1);
    ck_assert_int_eq(request.n_prompt, 2);
    ck_assert_int_eq(request.prompt[0], 5);
    ck_assert_int_eq(request.max_tokens, 16);
    ck_assert_int_eq(request.sampling.top_k, 0);
    ck_assert_float_eq(request.sampling.temperature, 1);
    ck_assert_float_eq(request.sampling.min_p, 0.25);
    ck_assert_int_eq(request.sampling.n_top_logprobs, 10);
    ck_assert_uint_eq(request.sampling.seed, UINT64_MAX);
    const int32_t stop_tokens[] = {7, 3, 2};
    ck_assert_int_eq(request.n_stop_tokens, 3);
    ck_assert_mem_eq(request.stop_tokens, stop_tokens, sizeof(stop_tokens));
    ck_assert_int_eq(request.n_biases, 2);
    ck_assert(request.biases[0].token == 1 && request.biases[0].bias == 2);
    ck_assert(request.biases[1].token == 9 && request.biases[1].bias == -1);
    free_parsed(&parsed);
}

static const struct {
    const char *members;
    float temperature;
} TEMPERATURES[] = {
    {"'temperature': 1, 'top_p': 1, 'top_k': -1, 'seed': 1, 'min_p': 0.5", 0},
    {"'do_sample': true, 'temperature': 0", 0},
    {"'do_sample': true", 1},
    {"'do_sample': false, 'temperature': 0.5", 0.5F},
    {"'top_k': 2", 1},
    {"'top_p': 0", 1},
    {"'typical_p': 0.5", 1},
};

START_TEST(when_sampling_is_on) {
    struct parsed parsed = read_valid(&TGI_GENERATE, TEMPERATURES[_i].members);
    ck_assert_float_eq(parsed.completion.sampling.temperature, TEMPERATURES[_i].temperature);
    free_parsed(&parsed);
}

START_TEST(neighbouring_seeds_share_no_choice) {
    struct parsed one = read_valid(&TGI_GENERATE, "'best_of': 4, 'do_sample': true, 'seed': 1");
    struct parsed two = read_valid(&TGI_GENERATE, "'best_of': 4, 'do_sample': true, 'seed': 2");
    uint64_t seeds[8];
    for (int i = 0; i < 8; i++) {
        seeds[i] = completion_request(&(i < 4 ? &one : &two)->completion, i % 4, 1).sampling.seed;
        for (int j = 0; j < i; j++) {
            ck_assert_uint_ne(seeds[i], seeds[j]);
        }
    }
    ck_assert(seeds[0] == 1 && seeds[4] == 2);
    free_parsed(&one);
    free_parsed(&two);
}

static const char *const REFUSALS[][2] = {
    {"'min_tokens': 62", "maximum context length is 64"},
    {"'min_tokens': 3, 'max_tokens': 2", "min_tokens is 3"},
    {"'max_tokens': 1.5", "max_tokens"},
    {"'typical_p': 0", "typical_p"},
    {"'best_of': 2", "best_of above 1 needs sampling"},
    {"'best_of': 2, 'do_sample': true, 'stream': true", "in a stream"},
    {"'best_of': 5, 'do_sample': true", "at most 4 at once"},
    {"'grammar': 'a+'", "grammar must be an object"},
    {"'grammar': {'type': 'ebnf', 'value': 'a'}", "not \"ebnf\""},
    {"'grammar': {'type': 'regex', 'value': {}}", "grammar: value must be a string"},
    {"'grammar': {'type': 'json', 'value': '{'}", "grammar: cannot read the schema"},
    {"'grammar': {'type': 'json', 'value': '[]'}", "grammar: value must be a JSON Schema"},
    {"'tool_choice': 'none'", "tool_choice needs messages"},
    {"'truncate': 0", "truncate"},
    {"'top_k': -2", "top_k"},
    {"'min_p': 2", "min_p"},
    {"'seed': -1", "seed"},
    {"'repetition_penalty': 0", "repetition_penalty"},
    {"'frequency_penalty': 3", "frequency_penalty"},
    {"'presence_penalty': -3", "presence_penalty"},
    {"'stop': 1", "stop must be a string or"},
    {"'stop': ['a', null]", "stop must be a string or"},
    {"'stop_token_ids': 1", "stop_token_ids must be an array"},
    {"'logit_bias': [1]", "logit_bias must be an object"},
    {"'logit_bias': {'-1': 1}", "logit_bias: the key \"-1\""},
    {"'logit_bias': {'4294967297': 1}", "logit_bias: the key"},
    {"'logit_bias': {'1': 101}", "logit_bias"},
    {"'logit_bias': {'1': 1, '01': 2}", "gives token 1 two values"},
    {"'stream': true, 'decoder_input_details': true", "decoder_input_details"},
    {"'seed': 18446744073709551615, 'seed': 18446744073709551614", "twice"},
    {"'parameters': {'stop': 'a'}, 'parameters': {'stop': 'b'}", "twice"},
};

START_TEST(refusals_name_the_cause) {
    assert_refused(REFUSALS[_i][0], REFUSALS[_i][1]);
}

static const struct {
    const char *opening;
    const char *item;
    const char *closing;
    int limit;
    const char *message;
} LIMITS[] = {
    {"'stop': ['a'", ", 'a'", "]", COMPLETION_MAX_STOPS, "stop has 65 entries"},
    {"'stop': 'a", "a", "'", COMPLETION_MAX_STOP_BYTES, "has 1025 bytes"},
    {"'stop_token_ids': [1", ", 1", "]", COMPLETION_MAX_STOP_TOKENS, "has 49 entries"},
    {"'logit_bias': {'1': 1", ", '1': 1", "}", REQUEST_MAX_BIASES, "has 1025 entries"},
};

static struct buffer repeat_item(int row, int count) {
    struct buffer members = {0};
    for (int i = 0; i < count; i++) {
        buffer_append_text(&members, i == 0 ? LIMITS[row].opening : LIMITS[row].item);
    }
    buffer_append_text(&members, LIMITS[row].closing);
    return members;
}

START_TEST(limits_are_exact) {
    struct buffer most = repeat_item(_i, LIMITS[_i].limit);
    struct buffer too_many = repeat_item(_i, LIMITS[_i].limit + 1);
    struct parsed parsed = read_valid(&TGI_GENERATE, most.data);
    assert_refused(too_many.data, LIMITS[_i].message);
    free_parsed(&parsed);
    buffer_free(&most);
    buffer_free(&too_many);
}

static struct buffer spell_two_tokens(const struct dialect *dialect, const char *members) {
    struct tokenizer *tokenizer = tiny_tokenizer_open();
    struct served_model model = {.tokenizer = tokenizer};
    struct parsed parsed = read_valid(dialect, members);
    struct transcript transcript = transcript_new(&model, &parsed.completion);
    struct text_view text = {"a\n", 2};
    transcript.usage.cached_tokens = 1;
    transcript_add_piece(&transcript, 0, (struct reply_piece){REPLY_CONTENT, text});
    transcript_add_token(&transcript, 0, &(struct sample_result){.chosen = {7, -0.5F}}, text,
                         FINISH_REASON_NONE);
    transcript_add_token(&transcript, 0, &(struct sample_result){.chosen = {TINY_EOS, -0.25F}},
                         (struct text_view){"</s>", 4}, FINISH_REASON_EOS);
    struct json_writer json = {0};
    struct buffer out = {0};
    for (struct delta delta; transcript_next(&transcript, &delta);) {
        dialect->write_events(parsed.state, &transcript, &delta, &json);
        json_writer_read(&json, SIZE_MAX, &out);
    }
    if (!parsed.completion.stream) {
        dialect->write_whole(parsed.state, &transcript, &json);
        json_writer_read(&json, SIZE_MAX, &out);
    }
    json_writer_free(&json);
    transcript_free(&transcript);
    free_parsed(&parsed);
    tokenizer_close(tokenizer);
    return out;
}

#define OUTCOME                                                                                    \
    "\"generated_text\":\"a\\n\",\"finish_reason\":\"eos_token\",\"usage\":{\"prompt_tokens\":3,"  \
    "\"completion_tokens\":2,\"total_tokens\":5,\"cached_tokens\":1}"

START_TEST(whole_reply) {
    struct buffer out = spell_two_tokens(&TGI_ROOT, "'n': 1");
    ck_assert_str_eq(out.data, "[{" OUTCOME ",\"warnings\":[\"unknown key ignored: n\"]}]");
    buffer_free(&out);
}

START_TEST(streamed_reply) {
    struct buffer out = spell_two_tokens(&TGI_GENERATE_STREAM, "'stream': false");
    ck_assert_str_eq(out.data,
                     "data: {\"index\":1,\"token\":{\"id\":7,\"text\":\"a\\n\",\"logprob\":-0.5,"
                     "\"special\":false},\"generated_text\":null,\"details\":null}\n\n"
                     "data: {\"index\":2,\"token\":{\"id\":257,\"text\":\"</s>\",\"logprob\":-0.25,"
                     "\"special\":true}," OUTCOME ",\"details\":null}\n\n");
    buffer_free(&out);
}

START_TEST(warnings_are_bounded) {
    struct buffer members = {0};
    for (int i = 0; i < 100; i++) {
        buffer_format(&members, "%s'%01000d': 1", i > 0 ? "," : "", i);
    }
    struct buffer out = spell_two_tokens(&TGI_GENERATE, members.data);
    ck_assert_uint_lt(out.length, 2000);
    ck_assert_ptr_nonnull(strstr(out.data, ",\"84 more unknown keys ignored\"]}"));
    buffer_free(&members);
    buffer_free(&out);
}

Suite *test_suite(void) {
    TCase *cases = tcase_create("tgi");
    tcase_add_test(cases, request_keeps_the_engines_contract);
    tcase_add_loop_test(cases, when_sampling_is_on, 0, COUNT_OF(TEMPERATURES));
    tcase_add_loop_test(cases, refusals_name_the_cause, 0, COUNT_OF(REFUSALS));
    tcase_add_loop_test(cases, limits_are_exact, 0, COUNT_OF(LIMITS));
    tcase_add_test(cases, neighbouring_seeds_share_no_choice);
    tcase_add_test(cases, whole_reply);
    tcase_add_test(cases, streamed_reply);
    tcase_add_test(cases, warnings_are_bounded);
    Suite *suite = suite_create("tgi");
    suite_add_tcase(suite, cases);
    return suite;
}
