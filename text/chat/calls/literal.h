/* Streaming translation to JSON of a value in Python's literal syntax or in Gemma's, either of
 * which may hold JSON too. Keys may be bare and end in = or :, and tuples become arrays. What has
 * been written when the value closes is valid JSON. One thread at a time. */
#ifndef GANNET_TEXT_CHAT_CALLS_LITERAL_H
#define GANNET_TEXT_CHAT_CALLS_LITERAL_H

#include <stdbool.h>

#include "base/buffer.h"

enum call_step {
    CALL_MORE,
    CALL_CLOSED,  /* by this byte */
    CALL_STOPPED, /* before this byte, which is no part of it */
};

/* A zeroed one can be begun. Its owner frees `word`. */
struct literal {
    struct buffer word; /* a bare word, an escape, or quotes that may close a string */
    uint64_t objects;   /* a bit for each open bracket, innermost lowest: set for an object */
    int depth;
    enum {
        LITERAL_KEY,
        LITERAL_COLON,
        LITERAL_VALUE,
        LITERAL_COMMA,
    } expects;
    bool owes_comma;
    char quote;   /* of the open string, or 0 */
    int n_quotes; /* that close it */
    bool has_text;
};

/* Begins after the opening bracket of an object or an array. */
void literal_begin(struct literal *literal, bool is_object, struct buffer *out);
enum call_step literal_push(struct literal *literal, char byte, struct buffer *out);
/* A string that the caller delimits, and fills through literal_append_escaped. Opening is false
 * where no string may stand. */
bool literal_open_string(struct literal *literal, struct buffer *out);
void literal_close_string(struct literal *literal, struct buffer *out);

/* Appends a byte as a JSON string holds it. */
void literal_append_escaped(struct buffer *out, char byte);
/* JSON's spelling of True, False or None, in Python's or its own; NULL for any other word. */
const char *literal_translate_word(const char *word, size_t n_bytes);

#endif
