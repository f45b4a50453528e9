#include "engine/model/hub/hub_settings.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/folder.h"
#include "base/memory.h"

/* `otherwise` if it is unset or empty. */
static const char *variable(const char *name, const char *otherwise) {
    const char *value = getenv(name);
    return value && value[0] ? value : otherwise;
}

static char *expand_home(const char *path) {
    if (strncmp(path, "~/", 2) == 0) {
        return memory_format("%s%s", variable("HOME", "."), path + 1);
    }
    return memory_format("%s", path);
}

/* `given`, or else `leaf` in Hugging Face's home folder. */
static char *find_path(const char *given, const char *leaf) {
    if (given) {
        return expand_home(given);
    }
    const char *home = variable("HF_HOME", NULL);
    char *path =
        home ? memory_format("%s/%s", home, leaf)
             : memory_format("%s/huggingface/%s", variable("XDG_CACHE_HOME", "~/.cache"), leaf);
    char *expanded = expand_home(path);
    free(path);
    return expanded;
}

/* Only its first word, so that a pasted line end never reaches a header. */
static char *find_token(void) {
    const char *blanks = " \t\r\n";
    const char *token = variable("HF_TOKEN", variable("HUGGING_FACE_HUB_TOKEN", ""));
    token += strspn(token, blanks);
    if (token[0]) {
        return memory_format("%.*s", (int)strcspn(token, blanks), token);
    }
    char *path = find_path(variable("HF_TOKEN_PATH", NULL), "token");
    char *saved = file_read_word(path);
    free(path);
    return saved;
}

static char *find_endpoint(void) {
    char *endpoint = memory_format("%s", variable("HF_ENDPOINT", "https://huggingface.co"));
    for (size_t length = strlen(endpoint); length > 0 && endpoint[length - 1] == '/'; length--) {
        endpoint[length - 1] = '\0';
    }
    return endpoint;
}

static const char *find_offline_variable(void) {
    static const char *const yes[] = {"1", "on", "yes", "true"};
    const char *name = variable("HF_HUB_OFFLINE", NULL) ? "HF_HUB_OFFLINE" : "TRANSFORMERS_OFFLINE";
    for (size_t i = 0; i < COUNT_OF(yes); i++) {
        if (strcasecmp(variable(name, ""), yes[i]) == 0) {
            return name;
        }
    }
    return NULL;
}

struct hub_settings hub_settings_read(void) {
    const char *cache = variable("HF_HUB_CACHE", variable("HUGGINGFACE_HUB_CACHE", NULL));
    const char *bundle = variable("REQUESTS_CA_BUNDLE", variable("CURL_CA_BUNDLE", NULL));
    return (struct hub_settings){
        .cache_root = find_path(cache, "hub"),
        .endpoint = find_endpoint(),
        .token = find_token(),
        .ca_file = variable("SSL_CERT_FILE", bundle),
        .ca_folder = variable("SSL_CERT_DIR", NULL),
        .offline_variable = find_offline_variable(),
    };
}

void hub_settings_free(struct hub_settings *settings) {
    free(settings->cache_root);
    free(settings->endpoint);
    free(settings->token);
}
