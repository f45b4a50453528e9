/* The dialect of Hugging Face's text-generation-inference (TGI); docs/api.md is its reference. */
#ifndef GANNET_SERVER_API_TGI_TGI_H
#define GANNET_SERVER_API_TGI_TGI_H

#include "server/api/dialect.h"

extern const struct dialect TGI_GENERATE;
extern const struct dialect TGI_GENERATE_STREAM; /* streams whatever the body says */
extern const struct dialect TGI_ROOT;            /* a whole reply is an array of one */

void tgi_write_info(const struct served_model *model, const char *version,
                    struct json_writer *json);

#endif
