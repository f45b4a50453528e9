/* The server's state as the routes see it: access rules, the engine and the shutdown phase. serve.c
 * owns it, and changes it only on the HTTP thread. */
#ifndef GANNET_SERVER_API_SERVICE_H
#define GANNET_SERVER_API_SERVICE_H

#include "server/generate/relay.h"
#include "server/http/cors.h"
#include "server/http/keys.h"
#include "server/http/workers.h"

enum phase {
    PHASE_SERVING,
    PHASE_LEAVING,  /* not ready, but still taking requests */
    PHASE_DRAINING, /* taking none */
};

struct service {
    const char *version;
    const struct keys *keys;
    const struct cors *cors;
    const char *host; /* --host */
    bool is_loopback; /* only this machine can connect */
    int max_connections;
    double max_queue_seconds; /* zero is no limit */
    struct workers *workers;
    struct relay *relay;
    struct engine *engine;     /* NULL while the model loads */
    struct served_model model; /* set with the engine */
    enum phase phase;
    struct metrics metrics;
};

#endif
