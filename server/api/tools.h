/* Builds a chat's tools and its choice among them, for every dialect. Any thread. */
#ifndef GANNET_SERVER_API_TOOLS_H
#define GANNET_SERVER_API_TOOLS_H

#include "server/generate/chat.h"

/* All but the name are optional. */
struct tool {
    const char *name;
    const cJSON *description;
    const cJSON *parameters;
    const cJSON *strict;
};

/* Copies it. */
void tools_add(struct chat *chat, struct tool tool);
/* The name of an item of OpenAI's `tools`, or of a tool_choice in that shape; else NULL. */
const char *tools_find_name(const cJSON *tool);

/* Which tools may be called. The strings are its own. */
struct tool_selection {
    enum tool_choice choice;
    char **names; /* with none, any tool */
    size_t n_names;
    size_t capacity;
};

/* False unless `word` is "none", "auto" or "required". */
bool tools_read_mode(const char *word, struct tool_selection *selection);
void tools_allow(struct tool_selection *selection, const char *name);
/* One call of this tool is forced. */
void tools_force(struct tool_selection *selection, const char *name, struct chat *chat);
/* After the last tools_add. Fails if the selection needs a tool that the chat lacks. */
bool tools_select(struct chat *chat, struct tool_selection *selection, struct error *error);
void tools_free_selection(struct tool_selection *selection);

#endif
