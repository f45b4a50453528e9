/* An input's parts are the body of /v1/embeddings, the files that describe the pooling, and a chat
 * template. */
#include <sys/stat.h>

#include "base/folder.h"
#include "base/memory.h"
#include "server/api/openai/embeddings.h"
#include "server/generate/generation.h"
#include "tests/fuzz/harness.h"
#include "tests/fuzz/walk.h"

enum {
    HIDDEN = 5,
    MAX_CONTEXT = 64,
};

static void check_reply(void *state, const struct served_model *model,
                        const struct completion *completion) {
    struct generation *generation = generation_new(model, completion);
    struct metrics metrics = {0};
    struct record record = record_begin(&metrics);
    for (int i = 0; i < completion->n_prompts; i++) {
        struct request request = completion_request(completion, i, 1);
        REQUIRE(request.is_embedding && request.max_tokens == 1);
        REQUIRE(request.n_unpooled >= 0 && request.n_unpooled < request.n_prompt);
        REQUIRE(request.n_prompt <= MAX_CONTEXT);
        for (int j = 0; j < request.n_prompt; j++) {
            REQUIRE(request.prompt[j] >= 0 && request.prompt[j] < TINY_SIZE);
        }
        struct event event = {.kind = EVENT_TOKEN,
                              .finish = FINISH_LENGTH,
                              .embedding = (double[HIDDEN]){0, i, -1e30, 1e-40}};
        generation_take(generation, i, &event, &record, record.arrived_seconds);
    }
    REQUIRE(generation->transcript.n_open == 0);
    struct json_writer json = {0};
    struct buffer out = {0};
    OPENAI_EMBEDDINGS.write_whole(state, &generation->transcript, &json);
    json_writer_read(&json, SIZE_MAX, &out);
    fuzz_check_json(out.data, out.length);
    json_writer_free(&json);
    buffer_free(&out);
    generation_free(generation);
}

static void check_body(const cJSON *body, struct pooling pooling) {
    struct engine_info info = {.pooling = pooling,
                               .hidden = HIDDEN,
                               .vocabulary = TINY_SIZE,
                               .max_context = MAX_CONTEXT,
                               .max_batch = 8};
    struct error ignored;
    struct chat_template *chat =
        pooling.input != POOLING_TEXT ? chat_template_open(fuzz_folder(), NULL, &ignored) : NULL;
    struct served_model model = {
        .name = "fuzz", .tokenizer = walk_tokenizer(), .chat_template = chat, .info = &info};
    struct completion completion = completion_new();
    struct error error = {0};
    void *state = OPENAI_EMBEDDINGS.read(body, &model, &completion, &error);
    if (state != NULL && completion_prepare(&completion, &model, &error)) {
        check_reply(state, &model, &completion);
    } else {
        fuzz_check_error(&error);
    }
    completion_free(&completion);
    dialect_release(&OPENAI_EMBEDDINGS, state);
    if (chat != NULL) {
        chat_template_close(chat);
    }
}

void fuzz_input(struct text_view input) {
    static const char *const FILES[] = {
        FILE_MODULES,          (FILE_POOLING_CONFIG),   FILE_CONFIG,       FILE_SENTENCE_CONFIG,
        FILE_TOKENIZER_CONFIG, FILE_TRANSFORMER_CONFIG, FILE_CHAT_TEMPLATE};
    char *inner = memory_format("%s/%s", fuzz_folder(), FOLDER_POOLING);
    mkdir(inner, S_IRWXU);
    free(inner);
    cJSON *body = fuzz_parse(fuzz_next_part(&input));
    for (size_t i = 0; i < COUNT_OF(FILES); i++) {
        fuzz_write_file(FILES[i], fuzz_next_part(&input));
    }
    struct pooling pooling;
    struct error error = {0};
    if (!pooling_read(fuzz_folder(), &pooling, &error)) {
        fuzz_check_error(&error);
    } else if (cJSON_IsObject(body)) {
        REQUIRE(pooling.max_tokens >= 1);
        check_body(body, pooling);
    }
    pooling_free(&pooling);
    cJSON_Delete(body);
}
