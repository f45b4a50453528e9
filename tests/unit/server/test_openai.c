/* Orders of deltas that a server cannot be made to produce at will. */
#include <string.h>

#include "base/memory.h"
#include "server/api/openai/openai.h"
#include "tests/unit/suite.h"

static const struct engine_info INFO = {.vocabulary = 10, .max_context = 64};
static const struct served_model MODEL = {.name = "m", .info = &INFO};

static struct order read_chat(const char *text) {
    struct error error;
    cJSON *body = json_parse(text, strlen(text), (struct json_limits){8, 100}, &error);
    ck_assert_msg(body != NULL, "%s", error.message);
    struct order order = {.dialect = &OPENAI_CHAT, .completion = completion_new()};
    order.reply = OPENAI_CHAT.read(body, &MODEL, &order.completion, &error);
    ck_assert_msg(order.reply != NULL, "%s", error.message);
    cJSON_Delete(body);
    return order;
}

START_TEST(choices_begin_in_order_though_a_later_one_is_first) {
    struct order order = read_chat(
        "{\"messages\": [{\"role\": \"user\", \"content\": \"\"}], \"n\": 3, \"stream\": true}");
    order.completion.n_prompts = 1; /* as if rendered */
    struct reply_piece piece = {.part = REPLY_CONTENT, .text = {"x", 1}};
    struct buffer out = {0};
    for (int choice = 2; choice >= 0; choice -= 2) {
        struct delta delta = {.kind = DELTA_TOKEN, .choice = choice, .pieces = {&piece, 1}};
        OPENAI_CHAT.write(order.reply, &order.completion, &delta, &out);
    }
    static const char *const CHUNKS[] = {
        "{\"index\":0,\"delta\":{\"role\":\"assistant\",\"content\":\"\"}",
        "{\"index\":1,\"delta\":{\"role\":\"assistant\",\"content\":\"\"}",
        "{\"index\":2,\"delta\":{\"role\":\"assistant\",\"content\":\"x\"}",
        "{\"index\":0,\"delta\":{\"content\":\"x\"}",
    };
    const char *next = out.data;
    for (size_t i = 0; i < COUNT_OF(CHUNKS); i++) {
        next = strstr(next + 1, "{\"index\"");
        ck_assert_ptr_nonnull(next);
        ck_assert_msg(strncmp(next, CHUNKS[i], strlen(CHUNKS[i])) == 0, "%s", next);
    }
    ck_assert_ptr_null(strstr(next + 1, "{\"index\""));
    buffer_free(&out);
    order.completion.n_prompts = 0;
    order_free(&order);
}

Suite *test_suite(void) {
    TCase *cases = tcase_create("openai");
    tcase_add_test(cases, choices_begin_in_order_though_a_later_one_is_first);
    Suite *suite = suite_create("openai");
    suite_add_tcase(suite, cases);
    return suite;
}
