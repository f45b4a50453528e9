/* Which other sites' pages a browser lets call the server. Read-only once read. */
#ifndef GANNET_SERVER_HTTP_CORS_H
#define GANNET_SERVER_HTTP_CORS_H

#include "server/http/http.h"

/* A zeroed struct allows none, and adds no header. */
struct cors {
    char **origins;
    size_t count;
};

/* `list` has commas between its origins, and may be NULL. The caller frees the result even after a
 * failure. */
bool cors_read(struct cors *cors, const char *list, struct error *error);
void cors_free(struct cors *cors);

/* Adds the headers that the request's origin is due. Returns true, having answered, if it is the
 * preflight of an allowed origin. */
bool cors_screen(const struct cors *cors, struct exchange *exchange, const char *method);

#endif
