/* One download's progress on standard error: a bar on a terminal, and otherwise a log line every
 * few seconds. One thread at a time. */
#ifndef GANNET_ENGINE_MODEL_HUB_PROGRESS_H
#define GANNET_ENGINE_MODEL_HUB_PROGRESS_H

#include <stdbool.h>
#include <stdint.h>

struct progress {
    const char *name;
    int64_t total_bytes;
    int64_t first_bytes; /* left by an earlier attempt */
    double start_seconds;
    double shown_seconds;
    bool has_bar;
};

struct progress progress_start(const char *name, int64_t n_bytes, int64_t total_bytes);
void progress_update(struct progress *progress, int64_t n_bytes);
/* Ends the bar's line, whether or not the download is whole. */
void progress_end(struct progress *progress, int64_t n_bytes);

#endif
