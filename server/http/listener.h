/* The listening socket. It is bound before anything slow, so that a taken port is reported at once
 * and probes get an answer while the model loads. */
#ifndef GANNET_SERVER_HTTP_LISTENER_H
#define GANNET_SERVER_HTTP_LISTENER_H

#include "base/error.h"

enum {
    LISTENER_URL_BYTES = 96
};

struct listener {
    int socket;
    char url[LISTENER_URL_BYTES];       /* as bound, with the real port */
    char local_url[LISTENER_URL_BYTES]; /* the same, with loopback for a wildcard address */
    bool is_loopback;
};

/* The caller owns the socket. */
bool listener_open(struct listener *listener, const char *host, int port, struct error *error);
/* Raises the process's limit on descriptors, and returns how many connections that allows. */
int listener_allow_connections(int n_wanted);

#endif
