/* Readers for the kinds of setting that recur in config.json. A value that is not supported fails
 * with a message that names its key. Any thread. */
#ifndef GANNET_ENGINE_MODEL_SPEC_SETTINGS_H
#define GANNET_ENGINE_MODEL_SPEC_SETTINGS_H

#include "base/json.h"

/* For the few keys whose `null` means something else than their absence. */
bool settings_is_null(const cJSON *json, const char *key);
/* Returns the value's index in `words`, which end in NULL, or -1. Case is ignored, and a missing
 * key counts as `fallback`. */
int settings_read_word(const cJSON *json, const char *key, const char *fallback,
                       const char *const *words, struct error *error);
bool settings_check_word(const cJSON *json, const char *key, const char *fallback,
                         const char *supported, struct error *error);
/* A boolean of which one value is implemented. A missing key counts as that value. */
bool settings_check_switch(const cJSON *json, const char *key, bool supported, struct error *error);

#endif
