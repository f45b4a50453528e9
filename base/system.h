/* What the operating system grants this process. Any thread. */
#ifndef GANNET_BASE_SYSTEM_H
#define GANNET_BASE_SYSTEM_H

#include <stddef.h>

/* The smaller of the affinity mask's size and the cgroup's CPU quota; at least 1. */
int system_cpu_count(void);
/* The smaller of the machine's memory and the cgroup's limit. */
size_t system_memory_bytes(void);
/* A monotonic clock. */
double system_seconds(void);

#endif
