/* The tools of a Responses request. The model sees only functions: a namespace's member is shown as
 * NAMESPACE__NAME, and a custom tool as a function of one string, `input`. This remembers enough to
 * turn their calls back. One thread at a time. */
#ifndef GANNET_SERVER_API_OPENAI_RESPONSES_TOOLS_H
#define GANNET_SERVER_API_OPENAI_RESPONSES_TOOLS_H

#include "server/api/fields.h"

struct tool_alias {
    char *shown_name;
    size_t n_prefix_bytes; /* of "NAMESPACE__" in it, or 0 */
    bool is_custom;
};

/* A zeroed struct has none. */
struct responses_tools {
    struct tool_alias *aliases; /* sorted by responses_tools_choose */
    size_t n_aliases;
    size_t capacity;
    size_t n_name_bytes;
    int n_shown; /* aliased or not */
    /* As JSON, for the reply to repeat. */
    struct buffer listed;
    struct buffer choice;
};

#define NAMESPACE_SEPARATOR "__"

/* Adds an optional array of tools to the chat. Hosted ones are dropped, with a warning. */
bool responses_tools_add(struct responses_tools *tools, const cJSON *array, struct chat *chat,
                         struct warnings *warnings, struct error *error);
/* Comes last. Takes the body's `tools` and `tool_choice`, either of which may be NULL. */
bool responses_tools_choose(struct responses_tools *tools, const cJSON *listed, const cJSON *choice,
                            struct chat *chat, struct error *error);
/* The name by which the model knows the tool of a call or a choice, for free(); NULL if it has no
 * `name`. */
char *responses_tools_show_name(const cJSON *item);

/* A zeroed alias for an ordinary function. */
struct tool_alias responses_tools_find(const struct responses_tools *tools, struct json_slice name);
size_t responses_tools_count_bytes(const struct responses_tools *tools);
void responses_tools_free(struct responses_tools *tools);

#endif
