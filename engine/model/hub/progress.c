#include "engine/model/hub/progress.h"

#include <math.h>
#include <unistd.h>

#include "base/log.h"
#include "base/system.h"

static const double MEGABYTE = 1e6;
static const double BAR_PERIOD_SECONDS = 0.1;
static const double LOG_PERIOD_SECONDS = 5;
static const char FULL_BAR[] = "##############################";

static void show(struct progress *progress, int64_t n_bytes) {
    progress->shown_seconds = system_seconds();
    double done = (double)n_bytes / MEGABYTE;
    double total = (double)progress->total_bytes / MEGABYTE;
    double fresh = fmax(done - (double)progress->first_bytes / MEGABYTE, 0);
    double speed = fresh / fmax(progress->shown_seconds - progress->start_seconds, 1e-3);
    double share = total > 0 ? done / total : 1;
    if (progress->has_bar) {
        int width = (int)sizeof(FULL_BAR) - 1;
        log_print("\r  [%-*.*s] %3d%%  %.0f of %.0f MB  %6.1f MB/s", width, (int)(share * width),
                  FULL_BAR, (int)(share * 100), done, total, speed);
    } else {
        log_info("%s: %d%%, %.0f of %.0f MB, %.1f MB/s", progress->name, (int)(share * 100), done,
                 total, speed);
    }
}

struct progress progress_start(const char *name, int64_t n_bytes, int64_t total_bytes) {
    bool is_large = (double)total_bytes >= MEGABYTE;
    log_info("%s %s (%.1f %s)", n_bytes > 0 ? "resuming" : "downloading", name,
             (double)total_bytes / (is_large ? MEGABYTE : 1e3), is_large ? "MB" : "kB");
    double now = system_seconds();
    return (struct progress){
        name, total_bytes, n_bytes,
        now,  now,         is_large && isatty(STDERR_FILENO) && log_get_format() == LOG_TEXT};
}

void progress_update(struct progress *progress, int64_t n_bytes) {
    double period = progress->has_bar ? BAR_PERIOD_SECONDS : LOG_PERIOD_SECONDS;
    if (system_seconds() - progress->shown_seconds >= period) {
        show(progress, n_bytes);
    }
}

void progress_end(struct progress *progress, int64_t n_bytes) {
    if (progress->has_bar) {
        show(progress, n_bytes);
        log_print("\n");
    }
}
