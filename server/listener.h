/* The listening socket. It is bound before anything slow, so that a taken port is reported at once
 * and probes get an answer while the model loads. */
#ifndef GANNET_SERVER_LISTENER_H
#define GANNET_SERVER_LISTENER_H

#include "base/error.h"

enum {
    LISTENER_URL_BYTES = 96
};

struct listener {
    int socket;
    int max_connections;                /* what the limit on descriptors allows */
    char url[LISTENER_URL_BYTES];       /* as bound, with the real port */
    char local_url[LISTENER_URL_BYTES]; /* the same, with loopback for a wildcard address */
};

/* Also raises the process's limit on descriptors. The caller owns the socket. */
bool listener_open(struct listener *listener, const char *host, int port, struct error *error);

#endif
