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

/* An event that is named by its `event:` line and again by the member `type` of its object. */
static inline void sse_open_typed_event(struct json_writer *json, const char *type) {
    json_put_framing(json, "event: ");
    json_put_framing(json, type);
    json_put_framing(json, "\n");
    sse_open_event(json);
    json_open_object(json, NULL);
    json_put_string(json, "type", type);
}

static inline void sse_close_typed_event(struct json_writer *json) {
    json_close_object(json);
    sse_close_event(json);
}

#endif
