#include "base/cgroup.h"

#include <math.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

static FILE *open_in(const char *folder, const char *name) {
    char *path = memory_format("%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    free(path);
    return file;
}

/* The number in the given column of a file's one line. No file, "max" and -1 all give NaN, which
 * passes through a division and which fmin ignores. */
static double read_number(const char *folder, const char *name, int column) {
    FILE *file = open_in(folder, name);
    if (!file) {
        return NAN;
    }
    char words[2][32];
    int n_words = fscanf(file, "%31s %31s", words[0], words[1]);
    fclose(file);
    double number = column < n_words ? strtod(words[column], NULL) : 0;
    return number > 0 ? number : NAN;
}

static void tighten(struct cgroup_limits *limits, const char *folder) {
    double cpus_v1 =
        read_number(folder, "cpu.cfs_quota_us", 0) / read_number(folder, "cpu.cfs_period_us", 0);
    double cpus_v2 = read_number(folder, "cpu.max", 0) / read_number(folder, "cpu.max", 1);
    double memory_v1 = read_number(folder, "memory.limit_in_bytes", 0);
    double memory_v2 = read_number(folder, "memory.max", 0);
    limits->n_cpus = fmin(limits->n_cpus, fmin(cpus_v1, cpus_v2));
    limits->memory_bytes = fmin(limits->memory_bytes, fmin(memory_v1, memory_v2));
}

/* A mount shows the hierarchy from `shown` down, which in a container is not its top. */
static void tighten_along(struct cgroup_limits *limits, const char *root, const char *mount_point,
                          const char *shown, const char *group) {
    size_t n_hidden = strcmp(shown, "/") == 0 ? 0 : strlen(shown);
    if (strncmp(group, shown, n_hidden) != 0 || (group[n_hidden] && group[n_hidden] != '/')) {
        return;
    }
    char *folder = memory_format("%s%s%s/", root, mount_point, group + n_hidden);
    const char *below = folder + strlen(root) + strlen(mount_point);
    for (char *slash = strrchr(below, '/'); slash; slash = strrchr(below, '/')) {
        *slash = '\0';
        tighten(limits, folder);
    }
    free(folder);
}

/* Version 2 lists no controllers; version 1 repeats them among the mount's options. */
static bool mount_serves(const char *type, const char *options, const char *controllers) {
    if (!*controllers) {
        return strcmp(type, "cgroup2") == 0;
    }
    char *list = memory_format(",%s,", options);
    char *wanted = memory_format(",%s,", controllers);
    bool serves = strcmp(type, "cgroup") == 0 && strstr(list, wanted);
    free(wanted);
    free(list);
    return serves;
}

static void tighten_by_group(struct cgroup_limits *limits, const char *root,
                             const char *controllers, const char *group) {
    FILE *mounts = open_in(root, "proc/self/mountinfo");
    if (!mounts) {
        return;
    }
    char *line = NULL;
    size_t capacity = 0;
    while (getline(&line, &capacity, mounts) > 0) {
        char shown[1024];
        char mount_point[1024];
        char type[16];
        char options[256];
        const char *tail = strstr(line, " - ");
        if (tail && sscanf(line, "%*s %*s %*s %1023s %1023s", shown, mount_point) == 2 &&
            sscanf(tail, " - %15s %*s %255s", type, options) == 2 &&
            mount_serves(type, options, controllers)) {
            tighten_along(limits, root, mount_point, shown, group);
        }
    }
    free(line);
    fclose(mounts);
}

struct cgroup_limits cgroup_read_limits(const char *root) {
    struct cgroup_limits limits = {.n_cpus = INFINITY, .memory_bytes = INFINITY};
    FILE *groups = open_in(root, "proc/self/cgroup");
    if (!groups) {
        return limits;
    }
    char *line = NULL;
    size_t capacity = 0;
    while (getline(&line, &capacity, groups) > 0) {
        /* Each line is "number:controllers:group". */
        char *rest = line;
        strsep(&rest, ":");
        const char *controllers = strsep(&rest, ":");
        const char *group = strsep(&rest, "\n");
        if (group) {
            tighten_by_group(&limits, root, controllers, group);
        }
    }
    free(line);
    fclose(groups);
    return limits;
}
