/* The limits of this process's control groups, version 1 or 2. Any thread. */
#ifndef GANNET_BASE_CGROUP_H
#define GANNET_BASE_CGROUP_H

/* Each is the tightest over the group and its visible ancestors, or infinity if none sets one. */
struct cgroup_limits {
    double n_cpus;
    double memory_bytes;
};

/* `root` goes before every path that is read: "" for the running system. */
struct cgroup_limits cgroup_read_limits(const char *root);

#endif
