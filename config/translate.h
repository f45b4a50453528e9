/* Turns the values of vLLM's and TGI's flags into those of gannet's options, where the two are
 * written differently. Private to config/. */
#ifndef GANNET_CONFIG_TRANSLATE_H
#define GANNET_CONFIG_TRANSLATE_H

#include "config/option_table.h"

/* A count as vLLM writes it: 8k is 8,000 and 8K is 8,192. -1 and auto leave it to the server. */
translator translate_length;
/* Such a count that only bounds a batch, and so may be lowered to the target's maximum. */
translator translate_cap;
/* A number of draft tokens; 0 turns speculation off. */
translator translate_speculate;
translator translate_speculative_config;
/* One CORS origin, which a repeated flag adds to. */
translator translate_origin;
/* A JSON array of CORS origins. */
translator translate_origin_list;
translator translate_json_output;

#endif
