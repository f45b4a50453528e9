#include "engine/model/hub/hub_cache.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/folder.h"
#include "base/log.h"
#include "base/memory.h"

enum {
    LOCK_POLL_US = 50 * 1000,
    COMMIT_HEX_DIGITS = 40,
    FILE_MODE = 0666,
    REF_MODE = 0644,
    FOLDER_MODE = 0777,
};

static bool report(const char *path, struct error *error) {
    return error_set(error, "cannot write %s: %s; HF_HOME moves the cache", path, strerror(errno));
}

static bool make_parents(const char *path, struct error *error) {
    char *parent = memory_format("%s", path);
    bool ok = true;
    for (char *slash = strchr(parent + 1, '/'); ok && slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        ok = access(parent, F_OK) == 0 || mkdir(parent, FOLDER_MODE) == 0 || errno == EEXIST ||
             report(parent, error);
        *slash = '/';
    }
    free(parent);
    return ok;
}

static int create(const char *path, struct error *error) {
    if (!make_parents(path, error)) {
        return -1;
    }
    int descriptor = open(path, O_RDWR | O_CREAT | O_CLOEXEC, FILE_MODE);
    if (descriptor < 0) {
        report(path, error);
    }
    return descriptor;
}

/* Returns a descriptor that holds the lock until it is closed, or -1. */
static int lock(const struct hub_cache *cache, const struct hub_file *file, const atomic_bool *stop,
                struct error *error) {
    char *path = memory_format("%s/%s.lock", cache->locks, file->etag);
    int descriptor = create(path, error);
    for (int n_tries = 0; descriptor >= 0 && flock(descriptor, LOCK_EX | LOCK_NB) != 0; n_tries++) {
        if (errno != EWOULDBLOCK) {
            report(path, error);
        } else if (atomic_load(stop)) {
            error_set(error, "the download of %s was stopped", file->name);
        } else {
            if (n_tries == 0) {
                log_info("waiting for another process that is downloading %s", file->name);
            }
            usleep(LOCK_POLL_US);
            continue;
        }
        close(descriptor);
        descriptor = -1;
    }
    free(path);
    return descriptor;
}

struct hub_cache hub_cache_open(const char *root, const char *repository, const char *revision) {
    const char *slash = strchr(repository, '/');
    char *name =
        slash ? memory_format("models--%.*s--%s", (int)(slash - repository), repository, slash + 1)
              : memory_format("models--%s", repository);
    struct hub_cache cache = {
        .folder = memory_format("%s/%s", root, name),
        .locks = memory_format("%s/.locks/%s", root, name),
    };
    bool is_commit = strlen(revision) == COMMIT_HEX_DIGITS &&
                     strspn(revision, "0123456789abcdef") == COMMIT_HEX_DIGITS;
    cache.ref = is_commit ? NULL : memory_format("%s/refs/%s", cache.folder, revision);
    char *commit = is_commit ? memory_format("%s", revision) : file_read_word(cache.ref);
    if (commit && hub_is_id(commit)) {
        hub_cache_select(&cache, commit);
    }
    free(commit);
    free(name);
    return cache;
}

void hub_cache_close(struct hub_cache *cache) {
    free(cache->folder);
    free(cache->locks);
    free(cache->ref);
    free(cache->snapshot);
}

void hub_cache_select(struct hub_cache *cache, const char *commit) {
    (void)snprintf(cache->commit, sizeof(cache->commit), "%s", commit);
    free(cache->snapshot);
    cache->snapshot = memory_format("%s/snapshots/%s", cache->folder, commit);
}

struct file_names hub_cache_list_commits(const struct hub_cache *cache) {
    char *path = memory_format("%s/snapshots", cache->folder);
    struct file_names entries = folder_list(path);
    struct file_names commits = {0};
    for (size_t i = 0; i < entries.count; i++) {
        if (hub_is_id(entries.names[i])) {
            file_names_add(&commits, entries.names[i]);
        }
    }
    file_names_free(&entries);
    free(path);
    return commits;
}

/* `temporary` is a pattern for mkostemp. */
static bool write_ref(const char *path, char *temporary, const char *commit, struct error *error) {
    int descriptor = mkostemp(temporary, O_CLOEXEC);
    if (descriptor < 0) {
        return report(path, error);
    }
    bool ok = fchmod(descriptor, REF_MODE) == 0 && dprintf(descriptor, "%s", commit) > 0 &&
              rename(temporary, path) == 0;
    if (!ok) {
        report(path, error);
        unlink(temporary);
    }
    close(descriptor);
    return ok;
}

bool hub_cache_publish(const struct hub_cache *cache, struct error *error) {
    const char *path = cache->ref;
    if (!path) {
        return true;
    }
    /* Not in refs/, where every file counts as a branch. */
    char *temporary = memory_format("%s/blobs/main.XXXXXX", cache->folder);
    bool ok = make_parents(path, error) && make_parents(temporary, error) &&
              write_ref(path, temporary, cache->commit, error);
    free(temporary);
    return ok;
}

static char *absence_path(const struct hub_cache *cache, const char *name) {
    return memory_format("%s/.no_exist/%s/%s", cache->folder, cache->commit, name);
}

bool hub_cache_knows_absent(const struct hub_cache *cache, const char *name) {
    char *path = absence_path(cache, name);
    struct stat status;
    bool is_marked = stat(path, &status) == 0 && status.st_size > 0;
    free(path);
    return is_marked;
}

bool hub_cache_mark_absent(const struct hub_cache *cache, const char *name, struct error *error) {
    char *path = absence_path(cache, name);
    int descriptor = create(path, error);
    bool ok = descriptor >= 0;
    if (ok) {
        ok = dprintf(descriptor, "EntryNotFound\n") > 0 || report(path, error);
        close(descriptor);
    }
    free(path);
    return ok;
}

static bool download_blob(struct hub_client *client, const struct hub_file *file, const char *blob,
                          struct error *error) {
    /* Not huggingface_hub's own name for it: its partial files can have holes. */
    char *partial = memory_format("%s.gannet.incomplete", blob);
    int descriptor = create(partial, error);
    bool ok = descriptor >= 0;
    if (ok) {
        ok = hub_client_download(client, file, descriptor, error) &&
             (rename(partial, blob) == 0 || report(blob, error));
        close(descriptor);
    }
    free(partial);
    return ok;
}

static bool link_blob(const struct hub_cache *cache, const struct hub_file *file,
                      struct error *error) {
    if (folder_has(cache->snapshot, file->name)) {
        return true;
    }
    char *path = memory_format("%s/%s", cache->snapshot, file->name);
    struct buffer target = {0};
    for (const char *slash = strchr(file->name, '/'); slash; slash = strchr(slash + 1, '/')) {
        buffer_append_text(&target, "../");
    }
    buffer_format(&target, "../../blobs/%s", file->etag);
    char *marker = absence_path(cache, file->name);
    unlink(marker);
    unlink(path); /* a link whose target is gone */
    bool ok = make_parents(path, error) && (symlink(target.data, path) == 0 || report(path, error));
    free(marker);
    buffer_free(&target);
    free(path);
    return ok;
}

bool hub_cache_add(const struct hub_cache *cache, struct hub_client *client,
                   const struct hub_file *file, const atomic_bool *stop, struct error *error) {
    int held = lock(cache, file, stop, error);
    if (held < 0) {
        return false;
    }
    char *blob = memory_format("%s/blobs/%s", cache->folder, file->etag);
    struct stat status;
    bool is_whole = stat(blob, &status) == 0 && status.st_size == file->n_bytes;
    bool ok =
        (is_whole || download_blob(client, file, blob, error)) && link_blob(cache, file, error);
    free(blob);
    close(held);
    return ok;
}
