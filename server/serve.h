/* Runs the server: listens, loads the model, serves, and drains on a signal. The calling thread
 * becomes the HTTP thread, and is the only reader of the options. */
#ifndef GANNET_SERVER_SERVE_H
#define GANNET_SERVER_SERVE_H

#include "config/options.h"
#include "engine/options.h"
#include "server/http/cors.h"
#include "server/http/keys.h"

struct engine_options serve_engine_options(const struct options *options);

/* Comes before any thread. Returns the exit status; the process ends by itself within seconds. */
int serve(const struct options *options, const struct keys *keys, const struct cors *cors);

#endif
