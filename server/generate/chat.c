#include "server/generate/chat.h"

void chat_free(struct chat *chat) {
    cJSON_Delete(chat->messages);
    cJSON_Delete(chat->callable);
    cJSON_Delete(chat->tools);
    cJSON_Delete(chat->variables);
}

struct tool_use chat_tool_use(const struct chat *chat) {
    return (struct tool_use){
        .tools = chat->tools,
        .choice = chat->tool_choice,
        .callable = chat->callable,
        .restricts_calls = chat->restricts_calls,
        .allows_many_calls = chat->allows_many_calls,
    };
}
