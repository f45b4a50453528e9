/* Checked JSON over cJSON. Keys match by exact case, `null` means absent, strings may hold U+0000,
 * and integers keep all 64 bits. Any thread. */
#ifndef GANNET_BASE_JSON_H
#define GANNET_BASE_JSON_H

#include <cjson/cJSON.h>
#include <stdint.h>

#include "base/buffer.h"
#include "base/error.h"

struct json_limits {
    int max_depth;
    size_t max_values;
};

/* Accepts a leading BOM, and reads an escaped lone surrogate as U+FFFD. Refuses, with the line and
 * column, invalid UTF-8, bad escapes, trailing text and input past the limits. The caller frees the
 * tree with cJSON_Delete. */
cJSON *json_parse(const char *text, size_t n_bytes, struct json_limits limits, struct error *error);
/* A file whose top level is an object, under limits that fit a large tokenizer.json. It may hold
 * NaN and Infinity, as Python's json writes them; the typed readers refuse those. Messages start
 * with the path. */
cJSON *json_read_file(const char *path, struct error *error);
/* The same, with messages that leave the path out. */
cJSON *json_read_unnamed_file(const char *path, struct error *error);

/* NULL if `object` is NULL or no object, or the key is missing or null. The tree keeps every member
 * of a repeated key, and this gives the last, as Python's json does. */
const cJSON *json_get(const cJSON *object, const char *key);

/* Each reads one value. Given NULL it leaves `*out` alone and succeeds, so callers set the default
 * first. A wrong type or range fails with a message that names the value's key, which is also the
 * error's `param`. */
bool json_bool(const cJSON *value, bool *out, struct error *error);
bool json_int(const cJSON *value, int min, int max, int *out, struct error *error);
bool json_uint64(const cJSON *value, uint64_t *out, struct error *error);
bool json_double(const cJSON *value, double min, double max, double *out, struct error *error);
/* A C string owned by the tree; one that holds U+0000 is refused. */
bool json_string(const cJSON *value, const char **out, struct error *error);
/* Appends a string's exact bytes, U+0000 included. */
bool json_text(const cJSON *value, struct buffer *out, struct error *error);
/* A string from which json_text gives these UTF-8 bytes back. */
cJSON *json_new_text(const char *text, size_t n_bytes);
/* Appends the exact bytes of an object member's key. */
void json_key(const cJSON *member, struct buffer *out);

/* Appends a quoted string; bytes that are not UTF-8 become U+FFFD. */
void json_write_string(struct buffer *out, const char *text, size_t n_bytes);
/* Appends a tree from json_parse, without white space. */
void json_write_tree(struct buffer *out, const cJSON *value);
/* Appends digits that read back as the same float, which must be finite. */
void json_write_float(struct buffer *out, float value);

#endif
