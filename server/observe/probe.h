/* `gannet --probe`: asks a running server's /ready, as the health check of a container image that
 * holds no other HTTP client. */
#ifndef GANNET_SERVER_OBSERVE_PROBE_H
#define GANNET_SERVER_OBSERVE_PROBE_H

#include "base/error.h"

/* True if the server that listens on this host and port answers /ready with 200. A wildcard address
 * is asked on loopback, and never through a proxy. Comes before any thread. */
bool probe_is_ready(const char *host, int port, struct error *error);

#endif
