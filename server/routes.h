/* Which path does what, and a body's way from bytes to an answer or an order. Called on the loop's
 * thread; a worker reads a large body, renders messages and compiles grammars. */
#ifndef GANNET_SERVER_ROUTES_H
#define GANNET_SERVER_ROUTES_H

#include "server/relay.h"
#include "server/workers.h"

/* What the routes work with. `main` owns it, and changes it only between requests. */
struct service {
    const char *version;
    size_t max_body_bytes;
    struct workers *workers;
    struct relay *relay;
    struct engine *engine;     /* NULL while the model loads */
    struct served_model model; /* set with the engine */
    bool is_draining;
};

/* The `handle` of http_options, with the service as its context. */
void routes_handle(void *context, struct exchange *exchange, const struct http_request *request);

#endif
