/* One walk lists what a model needs. It runs first over the cache alone, and a snapshot that is
 * complete is used without a word to the Hub: a restart is quick and serves the same weights.
 * Otherwise it runs again with a client that fills the gaps, all from one commit. */
#include "engine/model/hub/hub.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>

#include "base/folder.h"
#include "base/log.h"
#include "base/memory.h"
#include "engine/model/checkpoint/shards.h"
#include "engine/model/config.h"
#include "engine/model/hub/hub_cache.h"
#include "text/tokenizer/tokenizer.h"

enum {
    MAX_REPOSITORY_BYTES = 200,
    PATIENCE_SECONDS = 60,
    BRIEF_PATIENCE_SECONDS = 3, /* when the cache will do */
};

static const char *const OPTIONAL_FILES[] = {
    FILE_GENERATION_CONFIG,
    FILE_TOKENIZER_CONFIG,
    FILE_SPECIAL_TOKENS,
    FILE_CHAT_TEMPLATE,
};

struct walk {
    struct hub_cache cache;
    struct hub_client *client; /* NULL while only the cache is searched */
    bool has_doubts;           /* the cache lacks an optional file that the Hub may have */
    const atomic_bool *stop;
    struct error *error;
};

/* NULL if it is unset or empty. */
static const char *variable(const char *name) {
    const char *value = getenv(name);
    return value && value[0] ? value : NULL;
}

static char *expand_home(const char *path) {
    const char *home = variable("HOME");
    if (strncmp(path, "~/", 2) == 0) {
        return memory_format("%s%s", home ? home : ".", path + 1);
    }
    return memory_format("%s", path);
}

/* The path in the variable `name`, or else `leaf` in Hugging Face's home folder. */
static char *find_path(const char *name, const char *leaf) {
    const char *own = variable(name);
    const char *home = variable("HF_HOME");
    const char *caches = variable("XDG_CACHE_HOME");
    if (own) {
        return expand_home(own);
    }
    char *path = home ? memory_format("%s/%s", home, leaf)
                      : memory_format("%s/huggingface/%s", caches ? caches : "~/.cache", leaf);
    char *expanded = expand_home(path);
    free(path);
    return expanded;
}

/* Only its first word, so that a pasted line end never reaches a header. */
static char *find_token(void) {
    const char *blanks = " \t\r\n";
    const char *token = variable("HF_TOKEN");
    token = token ? token + strspn(token, blanks) : "";
    if (token[0]) {
        return memory_format("%.*s", (int)strcspn(token, blanks), token);
    }
    char *path = find_path("HF_TOKEN_PATH", "token");
    char *saved = hub_cache_read_word(path);
    free(path);
    return saved;
}

static char *find_endpoint(void) {
    const char *given = variable("HF_ENDPOINT");
    char *endpoint = memory_format("%s", given ? given : "https://huggingface.co");
    for (size_t length = strlen(endpoint); length > 0 && endpoint[length - 1] == '/'; length--) {
        endpoint[length - 1] = '\0';
    }
    return endpoint;
}

static bool is_offline(void) {
    static const char *const yes[] = {"1", "on", "yes", "true"};
    const char *value = variable("HF_HUB_OFFLINE");
    for (size_t i = 0; value && i < COUNT_OF(yes); i++) {
        if (strcasecmp(value, yes[i]) == 0) {
            return true;
        }
    }
    return false;
}

/* NAME or OWNER/NAME, by the Hub's rules. */
static bool is_repository(const char *text) {
    size_t length = strlen(text);
    for (size_t i = 0; i < length; i++) {
        bool is_edge = i == 0 || i == length - 1 || text[i - 1] == '/' || text[i + 1] == '/';
        if (!isalnum((unsigned char)text[i]) && !strchr(is_edge ? "_" : "_-./", text[i])) {
            return false;
        }
    }
    return length > 0 && length <= MAX_REPOSITORY_BYTES &&
           strchr(text, '/') == strrchr(text, '/') && !strstr(text, "..") && !strstr(text, "--");
}

static enum hub_answer obtain(struct walk *walk, const char *name) {
    const struct hub_cache *cache = &walk->cache;
    if (folder_has(cache->snapshot, name)) {
        return HUB_FOUND;
    }
    if (!walk->client) {
        error_set(walk->error, "%s is not in %s", name, cache->snapshot);
        return HUB_ABSENT;
    }
    struct hub_file file;
    enum hub_answer answer =
        hub_client_describe(walk->client, cache->commit, name, &file, walk->error);
    if (answer == HUB_FOUND &&
        !hub_cache_add(cache, walk->client, &file, walk->stop, walk->error)) {
        return HUB_FAILED;
    }
    return answer;
}

static bool obtain_optional(struct walk *walk, const char *name) {
    if (hub_cache_knows_absent(&walk->cache, name)) {
        return true;
    }
    enum hub_answer answer = obtain(walk, name);
    if (answer != HUB_ABSENT) {
        return answer == HUB_FOUND;
    }
    if (walk->client) {
        return hub_cache_mark_absent(&walk->cache, name, walk->error);
    }
    walk->has_doubts = true;
    return true;
}

/* `remark` ends the message for a repository that lacks the file. */
static bool obtain_required(struct walk *walk, const char *name, const char *remark) {
    enum hub_answer answer = obtain(walk, name);
    if (answer == HUB_ABSENT && walk->client) {
        return error_set(walk->error, "the repository has no %s; %s", name, remark);
    }
    return answer == HUB_FOUND;
}

static bool obtain_weights(struct walk *walk) {
    enum hub_answer answer = obtain(walk, FILE_WEIGHTS);
    if (answer != HUB_ABSENT) {
        return answer == HUB_FOUND;
    }
    if (!walk->client && !folder_has(walk->cache.snapshot, FILE_WEIGHTS_INDEX)) {
        return false;
    }
    if (!obtain_required(walk, FILE_WEIGHTS_INDEX,
                         "nor has it " FILE_WEIGHTS
                         ", and weights in other formats are not supported")) {
        return false;
    }
    struct shard_names shards;
    bool ok = shard_names_read(walk->cache.snapshot, &shards, walk->error);
    for (size_t i = 0; ok && i < shards.count; i++) {
        ok = obtain_required(walk, shards.names[i], "its index is wrong");
    }
    shard_names_free(&shards);
    return ok;
}

static bool obtain_tokenizer(struct walk *walk) {
    if (!obtain_required(walk, FILE_TOKENIZER, "tokenizers in other formats are not supported")) {
        return false;
    }
    if (!walk->client) {
        return true; /* no download is at stake, and a restart should read it only once */
    }
    struct tokenizer *tokenizer = tokenizer_open(walk->cache.snapshot, walk->error);
    bool ok = tokenizer != NULL;
    tokenizer_close(tokenizer);
    return ok;
}

/* The small files come first, so that a model that cannot run is refused before its weights move.
 */
static bool obtain_all(struct walk *walk) {
    struct model_config config;
    if (obtain(walk, FILE_CONFIG) != HUB_FOUND ||
        !model_config_read(walk->cache.snapshot, &config, walk->error) || !obtain_tokenizer(walk)) {
        return false;
    }
    for (size_t i = 0; i < COUNT_OF(OPTIONAL_FILES); i++) {
        if (!obtain_optional(walk, OPTIONAL_FILES[i])) {
            return false;
        }
    }
    return obtain_weights(walk);
}

/* A snapshot that is usable stays at its commit, and only gains optional files. */
static bool download(struct walk *walk, const char *repository, bool is_usable) {
    char *endpoint = find_endpoint();
    char *token = find_token();
    walk->client =
        hub_client_open(endpoint, repository, token,
                        is_usable ? BRIEF_PATIENCE_SECONDS : PATIENCE_SECONDS, walk->stop);
    const char *revision = is_usable ? walk->cache.commit : "main";
    struct hub_file first;
    bool ok =
        hub_client_describe(walk->client, revision, FILE_CONFIG, &first, walk->error) == HUB_FOUND;
    if (ok && !is_usable) {
        hub_cache_select(&walk->cache, first.commit);
        log_info("fetching %s from %s into %s", repository, endpoint, walk->cache.folder);
    }
    ok = ok && obtain_all(walk) && (is_usable || hub_cache_publish(&walk->cache, walk->error));
    hub_client_close(walk->client);
    free(token);
    free(endpoint);
    return ok;
}

static bool resolve(struct walk *walk, const char *repository) {
    error_set(walk->error, "it is not a folder, and %s has no snapshot", walk->cache.folder);
    bool is_usable = walk->cache.snapshot && obtain_all(walk);
    if (is_offline()) {
        return is_usable || error_prefix(walk->error, "HF_HUB_OFFLINE forbids a download");
    }
    if ((is_usable && !walk->has_doubts) || download(walk, repository, is_usable)) {
        return true;
    }
    if (is_usable) {
        log_warning("using the cached %s without checking for its optional files: %s", repository,
                    walk->error->message);
    }
    return is_usable;
}

char *hub_resolve(const char *model, const atomic_bool *stop, struct error *error) {
    struct stat status;
    if (stat(model, &status) == 0) {
        if (S_ISDIR(status.st_mode)) {
            return memory_format("%s", model);
        }
        error_set(error, "%s is a file; name the folder that holds %s", model, FILE_CONFIG);
        return NULL;
    }
    if (!is_repository(model)) {
        error_set(error, "%s: no such folder, and not a Hub id such as owner/name", model);
        return NULL;
    }
    char *root = find_path("HF_HUB_CACHE", "hub");
    struct walk walk = {.cache = hub_cache_open(root, model), .stop = stop, .error = error};
    char *folder = NULL;
    if (resolve(&walk, model)) {
        folder = memory_format("%s", walk.cache.snapshot);
    } else {
        error_prefix(error, "%s", model);
    }
    hub_cache_close(&walk.cache);
    free(root);
    return folder;
}
