/* A chat request, whichever dialect it came in: the messages and tools, in the shape that Hugging
 * Face chat templates expect, and the options that steer rendering. Any thread. */
#ifndef GANNET_SERVER_GENERATE_CHAT_H
#define GANNET_SERVER_GENERATE_CHAT_H

#include "text/chat/tool_use.h"

/* Owns all that it points to. A zeroed struct is no chat. */
struct chat {
    cJSON *messages;
    cJSON *tools; /* that the prompt shows; NULL if there are none */
    enum tool_choice tool_choice;
    cJSON *callable;      /* references to those that may be called; NULL under TOOL_CHOICE_NONE */
    bool restricts_calls; /* that is not all of them */
    bool allows_many_calls; /* if not, a reply ends where its second call would begin */
    cJSON *variables;       /* optional, for the template */
    bool add_generation_prompt;
    bool continue_final_message;
};

void chat_free(struct chat *chat);

/* A view of its tools. */
struct tool_use chat_tool_use(const struct chat *chat);

#endif
