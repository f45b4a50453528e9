/* One repository on the Hub, through its /resolve/ route alone, which mirrors serve too. The token
 * goes to the endpoint's own host and port and follows no redirect elsewhere. One thread. */
#ifndef GANNET_ENGINE_MODEL_HUB_HUB_CLIENT_H
#define GANNET_ENGINE_MODEL_HUB_HUB_CLIENT_H

#include <stdatomic.h>
#include <stdint.h>

#include "base/error.h"

enum {
    HUB_ID_BYTES = 128
};

enum hub_answer {
    HUB_FOUND,
    HUB_ABSENT, /* with a message, for a caller that needs the file */
    HUB_FAILED,
};

/* Both ids have passed hub_is_id. */
struct hub_file {
    const char *name;
    char commit[HUB_ID_BYTES];
    char etag[HUB_ID_BYTES];
    int64_t n_bytes;
};

/* Whether a commit or an etag is safe as a file's name. */
bool hub_is_id(const char *text);

struct hub_client;

/* Borrows its arguments; `token` may be NULL. A server is given up on once it has been silent for
 * `patience_seconds`. */
struct hub_client *hub_client_open(const char *endpoint, const char *repository, const char *token,
                                   long patience_seconds, const atomic_bool *stop);
void hub_client_close(struct hub_client *client);

enum hub_answer hub_client_describe(struct hub_client *client, const char *revision,
                                    const char *name, struct hub_file *file, struct error *error);
/* Completes the file that is open at `descriptor`, carrying on from the bytes that it has. */
bool hub_client_download(struct hub_client *client, const struct hub_file *file, int descriptor,
                         struct error *error);

#endif
