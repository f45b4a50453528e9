/* Structured output: compiles a request's JSON Schema or regular expression, together with the
 * tool calls that it allows or forces, into one grammar for the whole reply. Any thread. */
#ifndef GANNET_SERVER_GENERATE_CONSTRAINT_H
#define GANNET_SERVER_GENERATE_CONSTRAINT_H

#include "server/generate/chat.h"
#include "server/generate/served_model.h"
#include "text/chat/chat_format.h"

enum constraint_kind {
    CONSTRAINT_NONE,
    CONSTRAINT_ANY_OBJECT,
    CONSTRAINT_SCHEMA,
    CONSTRAINT_REGEX,
};

/* A zeroed struct is no constraint. */
struct constraint {
    enum constraint_kind kind;
    char *option; /* the one in the body that asked for it, for errors */
    cJSON *value; /* the schema, or the pattern as a string */
    bool allows_unlisted_properties;
};

void constraint_free(struct constraint *constraint);

/* The grammar of a whole reply in this chat format, if there is a constraint or the tools need
 * one. The constraint holds for the content, so calls that the chat allows may take its place.
 * Slow, but fails early once the optional `cancel` is set. */
struct grammar *constraint_compile(const struct constraint *constraint, const struct chat *chat,
                                   struct chat_format format, const struct served_model *model,
                                   const atomic_bool *cancel, struct error *error);

#endif
