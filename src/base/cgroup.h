/* Reads the memory and CPU limits of this process's control groups, version 1 or 2. The limit of
 * every visible ancestor applies too. A file that is missing or malformed sets no limit. */
#ifndef SHOAL_BASE_CGROUP_H
#define SHOAL_BASE_CGROUP_H

#include <linux/limits.h>
#include <stddef.h>

/* The process's cgroup in the hierarchy of one controller. */
typedef struct shoal_cgroup {
    int version; /* 1 or 2, or 0 if the cgroup is not visible. */
    char directory[PATH_MAX];
    size_t mount_point_length; /* The prefix of `directory` that is the last visible ancestor. */
} shoal_cgroup;

/* Finds the cgroup for `controller` ("cpu" or "memory") from /proc/self. `root` is prepended to
 * every path, and is "" except in tests. */
void shoal_cgroup_find(const char *root, const char *controller, shoal_cgroup *out);

/* Returns the smallest CPU quota as a number of CPUs, or INFINITY if there is none. */
[[nodiscard]] double shoal_cgroup_read_cpu_quota(const shoal_cgroup *cgroup);

/* Returns the smallest memory limit in bytes, or SIZE_MAX if there is none. memory.high counts as a
 * limit, since the kernel stalls a process that stays above it. */
[[nodiscard]] size_t shoal_cgroup_read_memory_limit(const shoal_cgroup *cgroup);

/* Returns how many more bytes can be used before the cgroup or an ancestor reaches its limit, or
 * SIZE_MAX if there is none. The memory of all their processes counts as used, except for the
 * caches that the kernel can reclaim. */
[[nodiscard]] size_t shoal_cgroup_read_available_memory(const shoal_cgroup *cgroup);

#endif
