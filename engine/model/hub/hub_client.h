/* An HTTP client for one repository on the Hub. Files come through the /resolve/ route, which
 * mirrors serve too. Transient failures are retried with exponential backoff, heeding Retry-After.
 * The token goes to the endpoint's own host and port and follows no redirect elsewhere.
 * One thread. */
#ifndef GANNET_ENGINE_MODEL_HUB_HUB_CLIENT_H
#define GANNET_ENGINE_MODEL_HUB_HUB_CLIENT_H

#include <stdatomic.h>
#include <stdint.h>

#include "base/folder.h"
#include "engine/model/hub/hub_settings.h"

#define HUB_DEFAULT_REVISION "main"

enum {
    HUB_ID_BYTES = 128
};

/* All but the first come with a message. */
enum hub_answer {
    HUB_FOUND,
    HUB_ABSENT,    /* the Hub says that the commit has no such file */
    HUB_NOT_FOUND, /* any other 404, which may be a mirror's or a proxy's passing fault */
    HUB_FAILED,
};

/* Both ids have passed hub_is_id. */
struct hub_file {
    const char *name;
    char commit[HUB_ID_BYTES];
    char etag[HUB_ID_BYTES];
    int64_t n_bytes;
    bool has_sha256; /* a Git LFS file, whose etag is the SHA-256 of its bytes */
};

/* Whether a commit or an etag is safe as a file's name. */
bool hub_is_id(const char *text);

struct hub_client;

struct hub_timeouts {
    long silence_seconds;  /* a server that is silent for this long is given up on */
    long max_wait_seconds; /* a request that would have to wait longer is not retried */
};

/* Borrows its arguments. */
struct hub_client *hub_client_open(const struct hub_settings *settings, const char *repository,
                                   struct hub_timeouts timeouts, const atomic_bool *stop);
void hub_client_close(struct hub_client *client);

enum hub_answer hub_client_describe(struct hub_client *client, const char *revision,
                                    const char *name, struct hub_file *file, struct error *error);
/* Completes the file that is open for reading and writing at `descriptor`, resuming from the bytes
 * that it has. Checks its size and, if there is one, its SHA-256. */
bool hub_client_download(struct hub_client *client, const struct hub_file *file, int descriptor,
                         struct error *error);
/* Replaces the contents of `out` with the file's first `n_bytes`, which it must have. */
bool hub_client_read_start(struct hub_client *client, const struct hub_file *file, size_t n_bytes,
                           struct buffer *out, struct error *error);
/* The files of a revision, asked for once. Empty on any failure: not every mirror has the
 * route. */
struct file_names hub_client_list(struct hub_client *client, const char *revision);

#endif
