/* --check: says whether a start with these options would serve the model, and what memory it needs,
 * from the checkpoint's small files and its shards' headers. Only `main` calls this. */
#ifndef GANNET_SERVER_CHECK_H
#define GANNET_SERVER_CHECK_H

#include "config/options.h"

/* Prints what it finds on standard output. A failure's message is the one that a start would give.
 */
bool check_model(const struct options *options, struct error *error);

#endif
