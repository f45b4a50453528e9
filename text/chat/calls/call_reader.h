/* Turns the pieces of one tool call, in any format, into its name and its arguments as JSON. The
 * reply parser finds the markers, and says how the bytes between them are to be read. One thread at
 * a time. */
#ifndef GANNET_TEXT_CHAT_CALLS_CALL_READER_H
#define GANNET_TEXT_CHAT_CALLS_CALL_READER_H

#include "text/chat/calls/json_call.h"
#include "text/chat/formats/tool_format.h"

enum {
    CALL_READER_N_BUFFERS = 8
};

/* A zeroed one is ready, and knows no tool. */
struct call_reader {
    struct buffer types; /* from tool_types_build */
    bool is_open;        /* it is certainly a call, and `name` is whole */
    struct buffer name;
    struct buffer arguments; /* the caller may take from it at any time */

    struct buffer word; /* the key or value between tags */
    bool has_space;     /* after the name */
    bool has_members;
    unsigned value_types;
    struct json_call json;
    struct literal literal;
};

/* For copying, counting and freeing. */
void call_reader_list_buffers(struct call_reader *reader,
                              struct buffer *buffers[CALL_READER_N_BUFFERS]);

/* A marker leads from one way of reading to another. False if the text cannot go on so. */
bool call_reader_move(struct call_reader *reader, enum reading from, enum reading to);
enum call_step call_reader_push(struct call_reader *reader, enum reading reading, char byte);
/* Inside a string in quotes, where no marker counts. */
bool call_reader_is_quoted(const struct call_reader *reader, enum reading reading);
/* The call ends early. Forgotten closing tags are supplied, unless the text `is_cut`. */
void call_reader_stop(struct call_reader *reader, enum reading reading, bool is_cut);

#endif
