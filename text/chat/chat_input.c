#include "text/chat/chat_input.h"

#include "base/memory.h"

/* 26 July 2024, which Llama 3's templates give where there is no clock. */
static const struct tm DATE = {
    .tm_year = 124, .tm_mon = 6, .tm_mday = 26, .tm_wday = 5, .tm_yday = 207};

static void add_message(cJSON *messages, const char *role, struct text_view text, bool has_parts) {
    cJSON *message = cJSON_CreateObject();
    REQUIRE(cJSON_AddItemToArray(messages, message) &&
            cJSON_AddStringToObject(message, "role", role));
    cJSON *content = json_new_text(text.data, text.length);
    if (has_parts) {
        cJSON *part = cJSON_CreateObject();
        REQUIRE(cJSON_AddStringToObject(part, "type", "text") &&
                cJSON_AddItemToObject(part, "text", content));
        content = cJSON_CreateArray();
        REQUIRE(cJSON_AddItemToArray(content, part));
    }
    REQUIRE(cJSON_AddItemToObject(message, "content", content));
}

bool chat_input_render(const struct chat_template *chat, const struct chat_input *input,
                       struct chat_prompt *prompt, struct error *error) {
    cJSON *messages = cJSON_CreateArray();
    if (input->prompt.length > 0) {
        add_message(messages, "system", input->prompt, input->has_parts);
    }
    add_message(messages, "user", input->text, input->has_parts);
    struct conversation conversation = {.messages = messages,
                                        .arguments = input->arguments,
                                        .trusts_system = true,
                                        .date = &DATE,
                                        .cancel = input->cancel};
    bool ok = chat_template_render(chat, &conversation, prompt, error);
    cJSON_Delete(messages);
    return ok;
}
