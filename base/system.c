#include "base/system.h"

#include <math.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "base/cgroup.h"
#include "base/error.h"
#include "base/memory.h"

enum {
    /* The kernel refuses a mask smaller than its own, which has at most 8,192 bits. */
    N_CPU_SETS = 8192 / CPU_SETSIZE
};

int system_cpu_count(void) {
    cpu_set_t allowed[N_CPU_SETS];
    REQUIRE(sched_getaffinity(0, sizeof allowed, allowed) == 0);
    /* A fraction rounds down: threads that meet at barriers all stall when one is throttled. */
    double count = fmin(CPU_COUNT_S(sizeof allowed, allowed), cgroup_read_limits("").n_cpus);
    return (int)fmax(count, 1);
}

size_t system_memory_bytes(void) {
    double installed = (double)sysconf(_SC_PHYS_PAGES) * (double)sysconf(_SC_PAGESIZE);
    return (size_t)fmin(installed, cgroup_read_limits("").memory_bytes);
}

static double meminfo_bytes(const char *root, const char *key) {
    char *path = memory_format("%s/proc/meminfo", root);
    FILE *file = fopen(path, "re");
    free(path);
    if (file == NULL) {
        return 0;
    }
    double kibibytes = 0;
    char line[128];
    while (fgets(line, sizeof line, file) != NULL) {
        if (strncmp(line, key, strlen(key)) == 0) {
            kibibytes = strtod(line + strlen(key), NULL);
        }
    }
    fclose(file);
    return 1024 * kibibytes;
}

size_t system_spare_bytes(const char *root) {
    return (size_t)fmax(meminfo_bytes(root, "MemAvailable:") - meminfo_bytes(root, "MemTotal:") / 8,
                        0);
}

double system_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}
