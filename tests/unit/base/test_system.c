#include <ftw.h>
#include <math.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/cgroup.h"
#include "base/memory.h"
#include "base/system.h"
#include "tests/unit/suite.h"

#define V2_MOUNT "30 24 0:26 / /cg rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"

static const struct {
    const char *groups;
    const char *mounts;
    /* Path and content. */
    const char *files[6][2];
    struct cgroup_limits expected;
} layouts[] = {
    /* No control groups at all. */
    {"", "", {{0}}, {INFINITY, INFINITY}},
    /* Version 2 without limits. */
    {"0::/\n",
     V2_MOUNT,
     {{"cg/cpu.max", "max 100000\n"}, {"cg/memory.max", "max\n"}},
     {INFINITY, INFINITY}},
    /* Version 2 in a container with its own namespace. */
    {"0::/\n",
     V2_MOUNT,
     {{"cg/cpu.max", "250000 100000\n"}, {"cg/memory.max", "8589934592\n"}},
     {2.5, 0x1p33}},
    /* Version 2, nested: each limit is tightest at another level, and a sibling does not count. */
    {"0::/a/b:c/d\n",
     V2_MOUNT,
     {{"cg/a/cpu.max", "100000 50000\n"},
      {"cg/a/memory.max", "4096\n"},
      {"cg/a/b:c/memory.max", "1024\n"},
      {"cg/a/b:c/d/cpu.max", "800000 100000\n"},
      {"cg/a/other/memory.max", "1\n"}},
     {2, 1024}},
    /* Version 1, with the controllers in different groups. */
    {"5:memory:/m\n4:cpu,cpuacct:/c/d\n0::/\n",
     "31 24 0:27 / /cg/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
     "32 24 0:28 / /cg/memory rw - cgroup cgroup rw,memory\n",
     {{"cg/cpu/c/d/cpu.cfs_quota_us", "-1\n"},
      {"cg/cpu/c/d/cpu.cfs_period_us", "100000\n"},
      {"cg/cpu/c/cpu.cfs_quota_us", "50000\n"},
      {"cg/cpu/c/cpu.cfs_period_us", "100000\n"},
      {"cg/memory/m/memory.limit_in_bytes", "2048\n"},
      {"cg/memory/c/memory.limit_in_bytes", "1\n"}},
     {0.5, 2048}},
    /* Version 1, nested in a container whose mount starts at the container's group. */
    {"5:memory:/docker/abc/job\n",
     "32 24 0:28 /docker/abc /cg/memory ro master:9 - cgroup cgroup rw,memory\n"
     "33 24 0:28 /docker/ab /other ro - cgroup cgroup rw,memory\n",
     {{"cg/memory/memory.limit_in_bytes", "9223372036854771712\n"},
      {"cg/memory/job/memory.limit_in_bytes", "512\n"},
      {"other/memory.limit_in_bytes", "1\n"}},
     {INFINITY, 512}},
};

static void plant(const char *root, const char *name, const char *content) {
    char *path = memory_format("%s/%s", root, name);
    for (char *slash = strchr(path + strlen(root), '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        mkdir(path, S_IRWXU);
        *slash = '/';
    }
    FILE *file = fopen(path, "w");
    ck_assert_ptr_nonnull(file);
    fputs(content, file);
    fclose(file);
    free(path);
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *walk) {
    (void)status;
    (void)kind;
    (void)walk;
    return remove(path);
}

START_TEST(the_tightest_cgroup_limit_holds) {
    char root[] = "/tmp/gannet-cgroup-XXXXXX";
    ck_assert_ptr_nonnull(mkdtemp(root));
    plant(root, "proc/self/cgroup", layouts[_i].groups);
    plant(root, "proc/self/mountinfo", layouts[_i].mounts);
    for (size_t i = 0; i < COUNT_OF(layouts[_i].files) && layouts[_i].files[i][0]; i++) {
        plant(root, layouts[_i].files[i][0], layouts[_i].files[i][1]);
    }
    struct cgroup_limits limits = cgroup_read_limits(root);
    nftw(root, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
    ck_assert_double_eq(limits.n_cpus, layouts[_i].expected.n_cpus);
    ck_assert_double_eq(limits.memory_bytes, layouts[_i].expected.memory_bytes);
}
END_TEST

START_TEST(the_cpu_count_follows_the_affinity_mask) {
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    ck_assert_int_eq(sched_setaffinity(0, sizeof one, &one), 0);
    ck_assert_int_eq(system_cpu_count(), 1);
}
END_TEST

START_TEST(memory_is_at_most_what_is_installed) {
    ck_assert_uint_gt(system_memory_bytes(), 1 << 20);
    ck_assert_uint_le(system_memory_bytes(), sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
}
END_TEST

START_TEST(a_shared_gpu_gets_the_page_cache_but_not_the_hosts_share) {
    char root[] = "/tmp/gannet-meminfo-XXXXXX";
    ck_assert_ptr_nonnull(mkdtemp(root));
    plant(root, "proc/meminfo", "MemTotal:  8000 kB\nMemFree:  10 kB\nMemAvailable:  7000 kB\n");
    size_t spare = system_spare_bytes(root);
    plant(root, "proc/meminfo", "MemTotal:  8000 kB\nMemFree:  10 kB\nMemAvailable:  900 kB\n");
    size_t scarce = system_spare_bytes(root);
    nftw(root, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
    ck_assert_uint_eq(spare, 6000 * 1024);
    ck_assert_uint_eq(scarce, 0);
}
END_TEST

START_TEST(the_clock_advances_across_a_sleep) {
    double before = system_seconds();
    usleep(2000);
    ck_assert_double_ge(system_seconds() - before, 0.002);
}
END_TEST

Suite *test_suite(void) {
    Suite *suite = suite_create("system");
    TCase *cases = tcase_create("system");
    tcase_add_loop_test(cases, the_tightest_cgroup_limit_holds, 0, COUNT_OF(layouts));
    tcase_add_test(cases, the_cpu_count_follows_the_affinity_mask);
    tcase_add_test(cases, memory_is_at_most_what_is_installed);
    tcase_add_test(cases, a_shared_gpu_gets_the_page_cache_but_not_the_hosts_share);
    tcase_add_test(cases, the_clock_advances_across_a_sleep);
    suite_add_tcase(suite, cases);
    return suite;
}
