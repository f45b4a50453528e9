/* Reads the JSON object of one tool call, a byte at a time, for its name and its arguments. It
 * follows strings and nesting, and leaves judging the arguments to the client. One thread at a
 * time. */
#ifndef GANNET_TEXT_CHAT_TOOL_CALL_PARSER_H
#define GANNET_TEXT_CHAT_TOOL_CALL_PARSER_H

#include <stdbool.h>

#include "base/buffer.h"

enum call_place {
    CALL_BETWEEN_MEMBERS,
    CALL_IN_KEY,
    CALL_BEFORE_COLON,
    CALL_BEFORE_VALUE,
    CALL_IN_VALUE,  /* a string, an object or an array */
    CALL_IN_SCALAR, /* a number or a literal */
};

enum call_member {
    CALL_OTHER,
    CALL_NAME,
    CALL_ARGUMENTS,
    CALL_WRAPPED_ARGUMENTS, /* a string that holds them, or null */
};

/* A zeroed one can be begun or freed. */
struct tool_call_parser {
    struct buffer name;
    struct buffer arguments; /* the caller may take from it at any time */

    struct buffer word; /* the key or value being read, if it is to be decoded */
    enum call_place place;
    enum call_member member;
    size_t depth;
    bool in_string;
    bool is_escaped;
    bool is_unmarked;
    bool is_only_arguments;
    bool has_arguments;
};

enum call_step {
    CALL_MORE,
    CALL_CLOSED,  /* by this byte */
    CALL_STOPPED, /* before this byte, which is no part of it */
};

/* Begins after the object's opening brace. One that no marker announced may be an ordinary answer
 * in JSON, so it is a call only with an object of arguments and no strange member before that. */
void tool_call_begin(struct tool_call_parser *call, bool is_unmarked);
/* Begins after the opening brace of the arguments, whose end is the call's. */
void tool_call_begin_named(struct tool_call_parser *call, const char *name, size_t n_bytes);
void tool_call_free(struct tool_call_parser *call);

/* A call that ends without arguments gets {}. */
enum call_step tool_call_push(struct tool_call_parser *call, char byte);
/* The text ends here: what there is of the arguments is given up as it stands. */
void tool_call_cut(struct tool_call_parser *call);
/* Once true, it stays so, and `name` is whole. */
bool tool_call_is_certain(const struct tool_call_parser *call);

#endif
