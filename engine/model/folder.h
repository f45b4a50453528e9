/* The names in a checkpoint's folder, shared by the loader and the download. Any thread. */
#ifndef GANNET_ENGINE_MODEL_FOLDER_H
#define GANNET_ENGINE_MODEL_FOLDER_H

#include <stdbool.h>

#define FILE_CONFIG "config.json"
#define FILE_GENERATION_CONFIG "generation_config.json"
#define FILE_WEIGHTS "model.safetensors"
#define FILE_WEIGHTS_INDEX "model.safetensors.index.json"

/* Follows links, so one whose target is gone does not count. */
bool folder_has(const char *folder, const char *name);

#endif
