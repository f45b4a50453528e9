/* The route table, and the checks on a request's headers: CORS, the API key, the method and the
 * server's state. Called on the HTTP thread. */
#ifndef GANNET_SERVER_API_ROUTES_H
#define GANNET_SERVER_API_ROUTES_H

#include "server/api/service.h"

/* The `screen` and `handle` of http_options, with the service as their context. The first answers
 * all but the POSTs that may go ahead. */
void routes_screen(void *context, struct exchange *exchange, const struct http_request *request);
void routes_handle(void *context, struct exchange *exchange, const char *path, struct buffer *body);

#endif
