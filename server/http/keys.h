/* API keys, checked as bearer tokens. No error message holds a key. Read-only once read. */
#ifndef GANNET_SERVER_HTTP_KEYS_H
#define GANNET_SERVER_HTTP_KEYS_H

#include <stddef.h>

#include "base/error.h"

enum {
    KEYS_MAX_KEY_BYTES = 1024
};

/* A zeroed struct has none, and lets everyone in. */
struct keys {
    char (*padded)[KEYS_MAX_KEY_BYTES]; /* each filled up with zeros */
    size_t count;
};

/* Takes `key` and those in the file at `path`; either may be NULL. The caller frees the keys even
 * after a failure. */
bool keys_read(struct keys *keys, const char *key, const char *path, struct error *error);
/* One more value of --api-key. */
bool keys_add(struct keys *keys, const char *key, struct error *error);
void keys_free(struct keys *keys);

/* `authorization` is the header's value, or NULL. Sets `number` to which key it is, from 1, or to 0
 * if the server has none. The time taken depends on no key's bytes or length. */
bool keys_admit(const struct keys *keys, const char *authorization, int *number,
                struct error *error);
/* The same for the key alone, on a server that has keys. */
bool keys_admit_bare(const struct keys *keys, const char *key, int *number, struct error *error);

#endif
