/* Compiles a tool's JSON Schema to the grammar of its arguments, in a format's own syntax. One
 * thread at a time. */
#ifndef GANNET_TEXT_CHAT_CALLS_ARGUMENT_GRAMMAR_H
#define GANNET_TEXT_CHAT_CALLS_ARGUMENT_GRAMMAR_H

#include "base/json.h"
#include "text/chat/calls/markup.h"
#include "text/chat/formats/tool_format.h"

/* The syntax's markup as terms, made once for all tools. */
struct argument_grammar {
    struct rules *rules;
    const struct argument_syntax *syntax; /* NULL for JSON */
    term any_arguments;

    term open;
    term before_key;
    term after_key;
    term after_value;
    term separator;
    term close;
    term quote;
    term string; /* what may stand between quotes */
    term any_key;
    term any_value;
};

struct argument_grammar argument_grammar_new(struct rules *rules, const struct tokenizer *tokenizer,
                                             const struct argument_syntax *syntax);
/* `parameters` may be NULL, for none. A keyword that the syntax cannot enforce is refused by name.
 */
bool argument_grammar_read(const struct argument_grammar *grammar, const cJSON *parameters,
                           term *out, struct error *error);

#endif
