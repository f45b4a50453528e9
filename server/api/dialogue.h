/* Builds a chat's messages, for every dialect: a dialect names the role, text, reasoning and tool
 * calls of each, and this puts them in the shape that chat templates read. So equal conversations
 * give equal prompts, whichever route they came by.
 *
 * Strings are C strings of a parsed body, in which U+0000 keeps the spelling that json_parse gave
 * it. Any thread. */
#ifndef GANNET_SERVER_API_DIALOGUE_H
#define GANNET_SERVER_API_DIALOGUE_H

#include "server/generate/chat.h"

/* Pieces that are joined by line feeds. */
struct message_text {
    struct buffer bytes;
    bool is_given;
};

struct message {
    const char *role; /* NULL if no message is open */
    struct message_text content;
    struct message_text reasoning;
    cJSON *calls;  /* NULL for none */
    cJSON *extras; /* other members for the template, or NULL */
};

/* A zeroed struct is empty. What it is given must last until dialogue_finish. */
struct dialogue {
    cJSON *closed;
    struct message open; /* the last message, which the dialogue_add_* calls extend */
    size_t n_argument_bytes;
};

void dialogue_begin(struct dialogue *dialogue, const char *role);
/* Begins a message, unless the open one has this role. */
void dialogue_continue(struct dialogue *dialogue, const char *role);
/* For the role "system" or "developer". Those that lead the conversation join in one system
 * message, with a blank line between them. */
void dialogue_begin_instructions(struct dialogue *dialogue, const char *role);
/* Begins the message with a tool call's result. */
void dialogue_begin_result(struct dialogue *dialogue, const char *call_id);

void dialogue_add_text(struct dialogue *dialogue, const char *text);
void dialogue_add_reasoning(struct dialogue *dialogue, const char *text);
/* Stands in for an image or the like in a tool's result, which the model cannot read. */
void dialogue_add_omission(struct dialogue *dialogue, const char *what);
/* `arguments` is an object, a string that spells one, or NULL. */
bool dialogue_add_call(struct dialogue *dialogue, const char *id, const char *name,
                       const cJSON *arguments, struct error *error);
/* The same for an item of OpenAI's `tool_calls`, whose other members are kept. */
bool dialogue_copy_call(struct dialogue *dialogue, const cJSON *call, struct error *error);
void dialogue_copy_member(struct dialogue *dialogue, const char *key, const cJSON *value);

/* Gives the chat its messages, maybe none, and frees the rest. Call it after a failure too. */
void dialogue_finish(struct dialogue *dialogue, struct chat *chat);

#endif
