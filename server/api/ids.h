/* Random identifiers for replies and tool calls. Any thread. */
#ifndef GANNET_SERVER_API_IDS_H
#define GANNET_SERVER_API_IDS_H

#include <stddef.h>

#include "base/json_writer.h"

enum {
    REPLY_ID_LENGTH = 24
};

/* Writes `length` letters and digits, and a NUL. */
void ids_draw(size_t length, char *id);
/* The id of one block of a reply, which is the same each time that it is written. */
void ids_put(struct json_writer *json, const char *key, const char *prefix, const char *reply_id,
             int index);

#endif
