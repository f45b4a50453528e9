/* One repository in the cache that huggingface_hub keeps:
 *
 *   models--OWNER--NAME/blobs/ETAG               a file's bytes
 *                      /snapshots/COMMIT/FILE    a link to its blob
 *                      /.no_exist/COMMIT/FILE    marks a file that the commit lacks
 *                      /refs/main                the commit last downloaded
 *   .locks/models--OWNER--NAME/ETAG.lock         held while that blob is written
 *
 * Processes may share it, huggingface_hub's too. One thread uses each struct. */
#ifndef GANNET_ENGINE_MODEL_HUB_HUB_CACHE_H
#define GANNET_ENGINE_MODEL_HUB_HUB_CACHE_H

#include "engine/model/hub/hub_client.h"

struct hub_cache {
    char *folder;
    char *locks;
    /* The commit that the calls below act on; `snapshot` is NULL until there is one. */
    char commit[HUB_ID_BYTES];
    char *snapshot;
};

/* Selects the commit in refs/main, if there is one. Creates nothing. */
struct hub_cache hub_cache_open(const char *root, const char *repository);
void hub_cache_close(struct hub_cache *cache);
void hub_cache_select(struct hub_cache *cache, const char *commit);
/* Writes refs/main. */
bool hub_cache_publish(const struct hub_cache *cache, struct error *error);

bool hub_cache_knows_absent(const struct hub_cache *cache, const char *name);
bool hub_cache_mark_absent(const struct hub_cache *cache, const char *name, struct error *error);
/* Links the file into the snapshot, first downloading its blob unless that is there. */
bool hub_cache_add(const struct hub_cache *cache, struct hub_client *client,
                   const struct hub_file *file, const atomic_bool *stop, struct error *error);

/* A small file's first word, such as a commit or a token; NULL if there is none. The caller frees
 * it. */
char *hub_cache_read_word(const char *path);

#endif
