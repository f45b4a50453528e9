/* A request's allowed_token_ids, bad_words and thinking_token_budget, and their compilation into
 * the engine's token filter. Any thread. */
#ifndef GANNET_SERVER_GENERATE_TOKEN_RULES_H
#define GANNET_SERVER_GENERATE_TOKEN_RULES_H

#include "engine/decode/token_filter.h"
#include "server/generate/served_model.h"
#include "text/chat/chat_format.h"

enum {
    TOKEN_RULES_MAX_BAD_WORDS = 1024,
    TOKEN_RULES_MAX_BAD_WORD_BYTES = 256,
};

/* Owns what it points to. A zeroed struct has no rule. */
struct token_rules {
    int32_t *allowed_ids; /* none is negative */
    int n_allowed_ids;
    struct buffer *bad_words;
    int n_bad_words;
    bool has_reasoning_budget;
    bool is_budget_a_hint; /* it is dropped, not refused, where it cannot be enforced */
    int reasoning_budget;
};

/* Leaves them zeroed. */
void token_rules_free(struct token_rules *rules);

/* Sets `*filter`, which the caller frees even after a failure, unless no rule can bind in a reply
 * of this format. */
bool token_rules_compile(const struct token_rules *rules, const struct served_model *model,
                         struct chat_format format, struct token_filter **filter,
                         struct error *error);

#endif
