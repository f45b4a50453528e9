/* The framing of server-sent events (SSE) whose data is one line of JSON. */
#ifndef GANNET_SERVER_HTTP_SSE_H
#define GANNET_SERVER_HTTP_SSE_H

#include "base/json_writer.h"

static inline void sse_open_event(struct json_writer *json) {
    json_put_framing(json, "data: ");
}

static inline void sse_close_event(struct json_writer *json) {
    json_put_framing(json, "\n\n");
}

#endif
