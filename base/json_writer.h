/* A lazy JSON serializer: a document of any size is produced in pieces, as its reader asks, in
 * memory that does not grow with it.
 *
 * The caller describes the document top to bottom with the json_put_* and json_open_* calls. Small
 * values are serialized at once. Long strings and json_repeat only leave a note, which
 * json_writer_read expands when it gets there. Commas, quotes and escapes are the writer's.
 *
 * Every `key` is a member's name, in ASCII that needs no escape. It is NULL for an item of an
 * array, a top-level value, or a value after json_put_key. One thread at a time. */
#ifndef GANNET_BASE_JSON_WRITER_H
#define GANNET_BASE_JSON_WRITER_H

#include <stdbool.h>

#include "base/buffer.h"

enum {
    JSON_MAX_REPEAT_DEPTH = 6,
    JSON_MAX_REPEAT_STATE_BYTES = 128,
};

/* What one call of the document's author has written: bytes, with notes between them. */
struct json_frame {
    struct buffer bytes;
    size_t n_read_bytes;
    struct json_note *notes;
    size_t n_notes;
    size_t n_read_notes;
    size_t note_capacity;
};

/* A zeroed struct is empty. Its members are private. */
struct json_writer {
    struct json_frame frames[JSON_MAX_REPEAT_DEPTH + 1];
    int depth;
    bool needs_comma;
};

/* Drops what is unread, and leaves it empty and usable. */
void json_writer_free(struct json_writer *json);
/* Appends the next `n_wanted` bytes or somewhat more. Returns true once it has appended the last;
 * only then may the next document be written. */
bool json_writer_read(struct json_writer *json, size_t n_wanted, struct buffer *out);
/* The heap memory that it holds. */
size_t json_writer_count_bytes(const struct json_writer *json);

void json_open_object(struct json_writer *json, const char *key);
void json_close_object(struct json_writer *json);
void json_open_array(struct json_writer *json, const char *key);
void json_close_array(struct json_writer *json);

/* A member's name that may hold any bytes. */
void json_put_key(struct json_writer *json, const char *text, size_t n_bytes);
void json_put_null(struct json_writer *json, const char *key);
void json_put_bool(struct json_writer *json, const char *key, bool value);
void json_put_count(struct json_writer *json, const char *key, uint64_t value);
/* Digits that read back as the same float, which must be finite. */
void json_put_float(struct json_writer *json, const char *key, float value);
/* These two serialize at once, so they are for short strings. Bytes that are not UTF-8 become
 * U+FFFD, and a NULL C string becomes null. */
void json_put_string(struct json_writer *json, const char *key, const char *text);
void json_put_text(struct json_writer *json, const char *key, const char *text, size_t n_bytes);

/* Bytes [start, end) of a buffer. The buffer may grow, but must stay where it is and keep these
 * bytes until they have been read. */
struct json_slice {
    const struct buffer *buffer;
    size_t start;
    size_t end;
};

/* A string of any length. */
void json_put_slice(struct json_writer *json, const char *key, struct json_slice slice);
/* A value of any length that is JSON already, as from json_write_tree. */
void json_put_serialized(struct json_writer *json, const char *key, const struct buffer *value);
/* A string that joins several slices, each of whole characters. */
void json_open_string(struct json_writer *json, const char *key);
void json_add_slice(struct json_writer *json, struct json_slice slice);
void json_close_string(struct json_writer *json);

/* Writes any number of items, members or slices. */
typedef void json_step(struct json_writer *json, void *state, size_t index);

/* Calls `step` for each index below `count`, in order, when the reader gets there. The steps share
 * one copy of `state`, which they may change; what it points to must last until they have run.
 * The next call must close the array, object or string that is open. */
void json_repeat(struct json_writer *json, size_t count, json_step *step, const void *state,
                 size_t n_state_bytes);

/* Text between top-level values, such as the framing of a server-sent event. */
void json_put_framing(struct json_writer *json, const char *text);

#endif
