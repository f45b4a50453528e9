/* Reads a conversation and its tools, which every dialect spells alike, into the form that chat
 * templates expect. Any thread. */
#ifndef GANNET_SERVER_API_MESSAGES_H
#define GANNET_SERVER_API_MESSAGES_H

#include "base/json.h"

enum tool_choice {
    TOOL_CHOICE_NONE, /* also when there are no tools */
    TOOL_CHOICE_AUTO,
    TOOL_CHOICE_REQUIRED, /* of any tool, or of the one that is named */
};

/* Owns all that it points to. A zeroed struct is no chat. */
struct chat {
    cJSON *messages;
    cJSON *tools; /* NULL under TOOL_CHOICE_NONE */
    enum tool_choice tool_choice;
    char *tool_name;        /* optional */
    bool allows_many_calls; /* if not, a reply ends where its second call would begin */
    cJSON *variables;       /* optional, for the template */
    bool add_generation_prompt;
    bool continue_final_message;
};

/* `values` is indexed by fields.h's enum field. Leaves the chat zeroed if there are no messages,
 * and refuses the options that need them. The caller frees the chat even after a failure. */
bool messages_read(const cJSON *const *values, struct chat *chat, struct error *error);
void messages_free(struct chat *chat);

/* Gives the template with this source only what it shows that it knows: for any other, a developer
 * is the system, and the null content of a message with tool calls is empty. */
void messages_fit(struct chat *chat, const char *source);

#endif
