/* One repository in the cache that huggingface_hub keeps:
 *
 *   models--OWNER--NAME/blobs/ETAG               a file's bytes
 *                      /snapshots/COMMIT/FILE    a link to its blob
 *                      /.no_exist/COMMIT/FILE    marks a file that the commit lacks
 *                      /refs/REVISION            the commit last downloaded for a branch or tag
 *   .locks/models--OWNER--NAME/ETAG.lock         held while that blob is written
 *
 * Processes may share it, huggingface_hub's too. One thread uses each struct. */
#ifndef GANNET_ENGINE_MODEL_HUB_HUB_CACHE_H
#define GANNET_ENGINE_MODEL_HUB_HUB_CACHE_H

#include "engine/model/hub/hub_client.h"

struct hub_cache {
    char *folder;
    char *locks;
    char *ref; /* the revision's file; NULL if the revision is a commit */
    /* The commit that the calls below act on; `snapshot` is NULL until there is one. */
    char commit[HUB_ID_BYTES];
    char *snapshot;
};

/* Selects the revision's commit, if that is known. Creates nothing. */
struct hub_cache hub_cache_open(const char *root, const char *repository, const char *revision);
void hub_cache_close(struct hub_cache *cache);
void hub_cache_select(struct hub_cache *cache, const char *commit);
/* The commits that have a snapshot, whole or not. */
struct file_names hub_cache_list_commits(const struct hub_cache *cache);
/* Points the revision's ref at the commit. */
bool hub_cache_publish(const struct hub_cache *cache, struct error *error);

/* Our markers hold a line of text, and only those count. An empty one may be huggingface_hub's, or
 * one that gannet 0.1.0 wrote after a proxy's 404, and nothing tells the two apart. */
bool hub_cache_knows_absent(const struct hub_cache *cache, const char *name);
bool hub_cache_mark_absent(const struct hub_cache *cache, const char *name, struct error *error);
/* Links the file into the snapshot, first downloading its blob unless that is there. */
bool hub_cache_add(const struct hub_cache *cache, struct hub_client *client,
                   const struct hub_file *file, const atomic_bool *stop, struct error *error);

#endif
