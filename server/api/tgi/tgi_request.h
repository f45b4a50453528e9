/* The reading half of the TGI dialect. Any thread. */
#ifndef GANNET_SERVER_API_TGI_TGI_REQUEST_H
#define GANNET_SERVER_API_TGI_TGI_REQUEST_H

#include "server/api/fields.h"

/* What a body says about its reply's spelling alone. */
struct tgi_wishes {
    bool details;
    struct warnings warnings;
};

/* `body` is an object. A `stream` that is already set stays set. The caller frees the completion
 * and the warnings even after a failure. */
bool tgi_request_read(const cJSON *body, struct completion *completion, struct tgi_wishes *wishes,
                      struct error *error);

#endif
