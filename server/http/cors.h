/* Browsers and other sites: CORS for the origins that --cors-origins lists and, for a server with
 * no API key, the defence against cross-site requests (CSRF) and DNS rebinding. Read-only once
 * read. */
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

/* For a server with no key. Refuses a request whose Origin is not listed, on loopback or the
 * server's own. A rebound page is same-origin, so the server's own names are only those that no
 * stranger can register, `listen_host` and those of listed origins. On loopback any other Host is
 * refused; elsewhere programs may use any name, as they send no Origin. */
bool cors_admit(const struct cors *cors, const char *listen_host, bool listens_on_loopback,
                const struct exchange *exchange, struct error *error);

#endif
