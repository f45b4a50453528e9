/* The language that a client holds its reply to, and how that and the tool calls that it forces
 * become one grammar. Any thread. */
#ifndef GANNET_SERVER_GENERATE_CONSTRAINT_H
#define GANNET_SERVER_GENERATE_CONSTRAINT_H

#include "server/api/messages.h"
#include "server/generate/served_model.h"
#include "text/chat/reply_form.h"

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
    cJSON *value;
};

/* Keeps a copy of `value`, a member of the body that is not NULL: a schema, which may be spelled in
 * a string, or a pattern. CONSTRAINT_ANY_OBJECT ignores it. A second constraint is refused. */
bool constraint_set(struct constraint *constraint, const char *option, enum constraint_kind kind,
                    const cJSON *value, struct error *error);
void constraint_free(struct constraint *constraint);

/* The grammar of a whole reply in this form, if there is a constraint or the chat forces a call.
 * The constraint holds for the content, so calls that the chat allows may take its place. Slow. */
struct grammar *constraint_compile(const struct constraint *constraint, const struct chat *chat,
                                   struct reply_form form, const struct served_model *model,
                                   struct error *error);

#endif
