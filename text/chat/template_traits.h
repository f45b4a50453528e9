/* What a chat template does with tools, calls and reasoning, learnt once by rendering a few small
 * conversations. Its tool-call format is the first whose signs are in its source and whose parser
 * reads back a call that it renders. Read-only afterwards, so any thread. */
#ifndef GANNET_TEXT_CHAT_TEMPLATE_TRAITS_H
#define GANNET_TEXT_CHAT_TEMPLATE_TRAITS_H

#include "text/chat/chat_format.h"
#include "text/jinja/jinja.h"

struct template_traits {
    /* NULL if the template has a format that is not recognised. Generic if it has none at all. */
    const struct tool_format *tools;
    const struct reasoning_markers *markers;
    bool shows_tools;
    bool shows_calls;
    bool shows_results;
    bool shows_system;
    bool drops_later_system; /* or refuses it */
    bool refuses_two_users;  /* in a row */
    bool refuses_user_after_result;
    unsigned refused_efforts; /* a bit for each level, from the least */
    bool knows_developer;
    bool needs_whole_tools; /* with a description and parameters */
    bool takes_one_call;    /* in a turn */
    bool wants_string_arguments;
    bool wants_null_content;   /* beside calls, where there is no text */
    bool wants_thinking_parts; /* in the content, for reasoning */
    const char *reasoning_key; /* where it looks for reasoning, if not in "reasoning_content" */
};

/* `special_tokens` is an object of the template's variables. */
struct template_traits template_traits_probe(const struct jinja *jinja, const char *source,
                                             const cJSON *special_tokens);

/* The nearest level of `reasoning_effort` that the template takes, the higher of two, if it refuses
 * this one. Otherwise NULL. */
const char *template_traits_replace_effort(const struct template_traits *traits,
                                           const char *effort);

#endif
