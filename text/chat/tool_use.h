/* The tools that a request offers, and which calls its reply may or must hold. Any thread. */
#ifndef GANNET_TEXT_CHAT_TOOL_USE_H
#define GANNET_TEXT_CHAT_TOOL_USE_H

#include "base/json.h"

enum tool_choice {
    TOOL_CHOICE_NONE, /* also when there are no tools */
    TOOL_CHOICE_AUTO,
    TOOL_CHOICE_REQUIRED,
};

/* Owns nothing. A zeroed struct offers none. */
struct tool_use {
    cJSON *tools; /* OpenAI's [{"type": "function", "function": {"name", ...}}], or NULL */
    enum tool_choice choice;
    cJSON *callable;      /* those that may be called */
    bool restricts_calls; /* that is not all of them */
    bool allows_many_calls;
};

/* The "function" of a tool or of a call. transformers also takes its members in the outer object.
 */
static inline cJSON *tool_function(const cJSON *tool) {
    const cJSON *function = json_get(tool, "function");
    return (cJSON *)(function != NULL ? function : tool);
}

/* Empty if it has none. */
static inline const char *tool_name(const cJSON *tool) {
    const char *name = cJSON_GetStringValue(json_get(tool_function(tool), "name"));
    return name != NULL ? name : "";
}

#endif
