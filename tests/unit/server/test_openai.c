/* Orders of deltas that a server cannot be made to produce at will. */
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "server/api/openai/openai.h"
#include "tests/support/tiny_tokenizer.h"
#include "tests/unit/suite.h"

static const struct engine_info INFO = {.vocabulary = TINY_SIZE, .max_context = 64};

struct rig {
    const struct dialect *dialect;
    struct tokenizer *tokenizer;
    struct served_model model;
    struct completion completion;
    void *state;
    struct transcript transcript;
    struct buffer out;
};

static void start(struct rig *rig, const struct dialect *dialect, const char *text) {
    struct error error;
    *rig = (struct rig){
        .dialect = dialect, .tokenizer = tiny_tokenizer_open(), .completion = completion_new()};
    rig->model = (struct served_model){.name = "m", .info = &INFO, .tokenizer = rig->tokenizer};
    cJSON *body = json_parse(text, strlen(text), (struct json_limits){8, 100}, &error);
    ck_assert_msg(body != NULL, "%s", error.message);
    rig->state = dialect->read(body, &rig->model, &rig->completion, &error);
    ck_assert_msg(rig->state != NULL, "%s", error.message);
    cJSON_Delete(body);
    if (rig->completion.n_prompts == 0) { /* as if rendered */
        rig->completion.prompts = memory_new(1, sizeof(struct prompt));
        rig->completion.n_prompts = 1;
    }
    rig->transcript = transcript_new(&rig->model, &rig->completion);
}

static void stop(struct rig *rig) {
    buffer_free(&rig->out);
    transcript_free(&rig->transcript);
    completion_free(&rig->completion);
    free(rig->state);
    tokenizer_close(rig->tokenizer);
}

static void add_x(struct rig *rig, int choice) {
    struct text_view text = {"x", 1};
    transcript_add_piece(&rig->transcript, choice, (struct reply_piece){REPLY_CONTENT, text});
    transcript_add_token(&rig->transcript, choice, &(struct sample_result){.chosen.token = 'x'},
                         text, FINISH_REASON_NONE);
}

static void write_ready(struct rig *rig) {
    struct json_writer json = {0};
    struct delta delta;
    while (transcript_next(&rig->transcript, &delta)) {
        rig->dialect->write_events(rig->state, &rig->transcript, &delta, &json);
        json_writer_read(&json, SIZE_MAX, &rig->out);
    }
    json_writer_free(&json);
}

START_TEST(later_choice_waits_for_its_prompts_scores) {
    struct rig rig;
    start(&rig, &OPENAI_COMPLETIONS,
          "{\"prompt\": [97, 97], \"n\": 2, \"stream\": true, \"echo\": true, \"logprobs\": 0}");
    add_x(&rig, 1);
    for (int i = 0; i < 2; i++) {
        write_ready(&rig);
        ck_assert_uint_eq(rig.out.length, 0);
        transcript_add_score(&rig.transcript, 0, &(struct sample_result){.chosen.token = 'a'},
                             (struct text_view){"a", 1});
    }
    write_ready(&rig);
    ck_assert_ptr_nonnull(strstr(rig.out.data, "\"tokens\":[\"a\",\"a\",\"x\"]"));
    stop(&rig);
}

START_TEST(stream_that_is_read_keeps_no_logprobs) {
    struct rig rig;
    start(&rig, &OPENAI_COMPLETIONS, "{\"prompt\": [97], \"stream\": true, \"logprobs\": 20}");
    for (int i = 0; i < 1000; i++) {
        add_x(&rig, 0);
        write_ready(&rig);
    }
    ck_assert_uint_lt(rig.transcript.n_bytes, 4000);
    stop(&rig);
}

START_TEST(choices_begin_in_order_though_a_later_one_is_first) {
    struct rig rig;
    start(&rig, &OPENAI_CHAT,
          "{\"messages\": [{\"role\": \"user\", \"content\": \"\"}], \"n\": 3, \"stream\": true}");
    add_x(&rig, 2);
    add_x(&rig, 0);
    write_ready(&rig);
    static const char *const CHUNKS[] = {
        "{\"index\":0,\"delta\":{\"role\":\"assistant\",\"content\":\"\"}",
        "{\"index\":1,\"delta\":{\"role\":\"assistant\",\"content\":\"\"}",
        "{\"index\":2,\"delta\":{\"role\":\"assistant\",\"content\":\"x\"}",
        "{\"index\":0,\"delta\":{\"content\":\"x\"}",
    };
    const char *next = rig.out.data;
    for (size_t i = 0; i < COUNT_OF(CHUNKS); i++) {
        next = strstr(next + 1, "{\"index\"");
        ck_assert_ptr_nonnull(next);
        ck_assert_msg(strncmp(next, CHUNKS[i], strlen(CHUNKS[i])) == 0, "%s", next);
    }
    ck_assert_ptr_null(strstr(next + 1, "{\"index\""));
    stop(&rig);
}

Suite *test_suite(void) {
    TCase *cases = tcase_create("openai");
    tcase_add_test(cases, choices_begin_in_order_though_a_later_one_is_first);
    tcase_add_test(cases, later_choice_waits_for_its_prompts_scores);
    tcase_add_test(cases, stream_that_is_read_keeps_no_logprobs);
    Suite *suite = suite_create("openai");
    suite_add_tcase(suite, cases);
    return suite;
}
