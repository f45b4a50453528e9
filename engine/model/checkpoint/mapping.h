/* A read-only mmap of a file that another process may truncate or rewrite. Reading it never raises
 * SIGBUS: once a page is gone, the whole mapping reads as zeros. What was read can therefore be
 * trusted only after mapping_check. Any thread. */
#ifndef GANNET_ENGINE_MODEL_CHECKPOINT_MAPPING_H
#define GANNET_ENGINE_MODEL_CHECKPOINT_MAPPING_H

#include <stddef.h>
#include <sys/stat.h>

#include "base/error.h"

struct mapping_guard;

/* A zeroed one is closed. */
struct file_mapping {
    const char *data; /* NULL for an empty file */
    size_t n_bytes;
    const char *path;   /* NULL for a blank one */
    struct stat status; /* when it was opened */
    struct mapping_guard *guard;
};

/* `path` must outlive the mapping. Messages leave it out. */
bool mapping_open(struct file_mapping *mapping, const char *path, struct error *error);
/* Zeros that take no memory, in place of a file whose bytes are not wanted. */
bool mapping_open_blank(struct file_mapping *mapping, size_t n_bytes, struct error *error);
/* Fails if the file has been written to, replaced or removed since it was opened, or if a read has
 * failed. */
bool mapping_check(const struct file_mapping *mapping, struct error *error);
void mapping_close(struct file_mapping *mapping);

#endif
