#include "server/http/listener.h"

#include <errno.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include "server/http/http.h"

enum {
    MAX_UNACCEPTED = 16384,
    /* For the checkpoint, the GPU's driver and the loop, and for connections past the limit. */
    SPARE_DESCRIPTORS = 128 + HTTP_MAX_SURPLUS_CONNECTIONS,
    ADDRESS_TEXT_BYTES = 64,
    PORT_TEXT_BYTES = 8,
};

int listener_allow_connections(int n_wanted) {
    struct rlimit limit;
    REQUIRE(getrlimit(RLIMIT_NOFILE, &limit) == 0);
    rlim_t wanted = (rlim_t)n_wanted + SPARE_DESCRIPTORS;
    rlim_t allowed = limit.rlim_max < wanted ? limit.rlim_max : wanted;
    if (limit.rlim_cur < allowed) {
        limit.rlim_cur = allowed;
        REQUIRE(setrlimit(RLIMIT_NOFILE, &limit) == 0);
    }
    int n_descriptors = (int)allowed;
    return allowed == wanted || n_descriptors > 2 * SPARE_DESCRIPTORS
               ? n_descriptors - SPARE_DESCRIPTORS
               : MIN(n_descriptors / 2, n_wanted);
}

/* Returns -1 with the cause in errno. */
static int listen_at(const struct addrinfo *address) {
    int descriptor = socket(address->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (descriptor < 0) {
        return -1;
    }
    /* Accepted sockets inherit TCP_NODELAY, so no token waits for the last one's acknowledgement.
     */
    int on = 1;
    if (setsockopt(descriptor, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on)) == 0 &&
        setsockopt(descriptor, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on)) == 0 &&
        bind(descriptor, address->ai_addr, address->ai_addrlen) == 0 &&
        listen(descriptor, MAX_UNACCEPTED) == 0) {
        return descriptor;
    }
    int cause = errno;
    close(descriptor);
    errno = cause;
    return -1;
}

static void write_url(char *url, const char *host, const char *port) {
    bool is_ipv6 = strchr(host, ':') != NULL;
    (void)snprintf(url, LISTENER_URL_BYTES, is_ipv6 ? "http://[%s]:%s" : "http://%s:%s", host,
                   port);
}

static void describe(struct listener *listener) {
    struct sockaddr_storage address;
    socklen_t n_bytes = sizeof(address);
    char host[ADDRESS_TEXT_BYTES];
    char port[PORT_TEXT_BYTES];
    REQUIRE(getsockname(listener->socket, (struct sockaddr *)&address, &n_bytes) == 0);
    REQUIRE(getnameinfo((struct sockaddr *)&address, n_bytes, host, sizeof(host), port,
                        sizeof(port), NI_NUMERICHOST | NI_NUMERICSERV) == 0);
    write_url(listener->url, host, port);
    bool is_wildcard = strcmp(host, "0.0.0.0") == 0 || strcmp(host, "::") == 0;
    write_url(listener->local_url, is_wildcard ? "localhost" : host, port);
    listener->is_loopback = strncmp(host, "127.", strlen("127.")) == 0 || strcmp(host, "::1") == 0;
}

bool listener_open(struct listener *listener, const char *host, int port, struct error *error) {
    char service[PORT_TEXT_BYTES];
    (void)snprintf(service, sizeof(service), "%d", port);
    struct addrinfo hints = {.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
    struct addrinfo *addresses = NULL;
    int result = getaddrinfo(host, service, &hints, &addresses);
    if (result != 0) {
        return error_set(error, "cannot listen on host \"%s\": %s", host, gai_strerror(result));
    }
    listener->socket = -1;
    int cause = 0;
    /* Only an address that this machine lacks is passed over: a taken port must not end with two
     * servers answering to one name. */
    for (const struct addrinfo *address = addresses;
         address != NULL && listener->socket < 0 && cause != EADDRINUSE;
         address = address->ai_next) {
        listener->socket = listen_at(address);
        cause = errno;
    }
    freeaddrinfo(addresses);
    if (listener->socket < 0) {
        return error_set(error, "cannot listen on %s port %d: %s; choose with --host and --port",
                         host, port, strerror(cause));
    }
    describe(listener);
    return true;
}
