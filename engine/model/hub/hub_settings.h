/* The environment variables that huggingface_hub reads, with its order of precedence. An empty
 * variable counts as unset. Any thread. */
#ifndef GANNET_ENGINE_MODEL_HUB_HUB_SETTINGS_H
#define GANNET_ENGINE_MODEL_HUB_HUB_SETTINGS_H

struct hub_settings {
    char *cache_root;
    char *endpoint; /* with no slash at its end */
    /* Each of these may be NULL. */
    char *token;
    const char *ca_file;
    const char *ca_folder;
    const char *offline_variable; /* the name of the one that forbids downloads */
};

struct hub_settings hub_settings_read(void);
void hub_settings_free(struct hub_settings *settings);

#endif
