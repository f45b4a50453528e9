/* Turns the flags of vLLM and TGI into gannet's options, or refuses them. Private to config/. */
#ifndef GANNET_CONFIG_TRANSLATE_H
#define GANNET_CONFIG_TRANSLATE_H

#include "config/option_table.h"

/* As option_set, for any row of the table. */
bool translate_set(struct options *options, const struct option *option, const char *text,
                   enum option_source source, struct error *error);

#endif
