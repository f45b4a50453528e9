/* What the operating system grants this process. Any thread. */
#ifndef GANNET_BASE_SYSTEM_H
#define GANNET_BASE_SYSTEM_H

#include <stddef.h>

/* The smaller of the affinity mask's size and the cgroup's CPU quota; at least 1. */
int system_cpu_count(void);
/* The smaller of the machine's memory and the cgroup's limit. */
size_t system_memory_bytes(void);
/* What a GPU that shares the host's memory may take: all that is free or can be reclaimed, less an
 * eighth of the machine's memory for the host. `root` is as in cgroup_read_limits. */
size_t system_spare_bytes(const char *root);
/* A monotonic clock. */
double system_seconds(void);

#endif
