/* Resolves --model to a checkpoint's folder, downloading a Hub id into the standard Hugging Face
 * cache if it must. Called at start by one thread. A file appears under its final name only when it
 * is whole. */
#ifndef GANNET_ENGINE_MODEL_HUB_HUB_H
#define GANNET_ENGINE_MODEL_HUB_HUB_H

#include <stdatomic.h>

#include "base/error.h"

/* `model` is a folder or a Hub id. Reads the HF_* variables, shows progress on standard error, and
 * gives up soon after `*stop` becomes true. The caller frees the path. */
char *hub_resolve(const char *model, const atomic_bool *stop, struct error *error);

#endif
